import itertools

import numpy as np
import pytest
import torch
from support import ops
from support.arrays import assert_close, normal, qkv
from support.ops import CUDA, ROCM, TARGETS, full

import rowmax
from rowmax.testing import reference_attention


def parts(cuts, dtype="float32", width=27, queries=5):
    """Attention over each range of keys, and over them all."""
    q, k, v = qkv(2, 2, queries, cuts[-1], width=width)
    results = [
        reference_attention(q, k[:, :, a:b], v[:, :, a:b], return_lse=True)
        for a, b in itertools.pairwise(cuts)
    ]
    outs, lses = zip(*results, strict=True)
    whole = reference_attention(q, k, v, return_lse=True)
    return np.stack(outs).astype(dtype), np.stack(lses).astype(np.float32), whole


def merge(target, outs, lses, **options):
    return ops.run(target, rowmax.merge_attention, {"outs": outs, "lses": lses}, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_stacked_parts(target):
    for cuts, queries in (([0, 9], 1), ([0, 3, 3, 20, 31], 5), ([0, 4, 8], 0)):
        outs, lses, whole = parts(cuts, queries=queries)
        assert_close(merge(target, outs, lses), whole)


@pytest.mark.parametrize("count", [2, 8, 40])
def test_a_sequence_of_parts(count):
    outs, lses, whole = parts(range(0, 3 * count + 1, 3))
    assert_close(rowmax.merge_attention(list(outs), tuple(lses)), whole)
    assert_close(rowmax.merge_attention(list(outs), lses), whole)
    out, lse = rowmax.merge_attention(*(list(torch.from_numpy(x)) for x in (outs, lses)))
    assert_close((out.numpy(), lse.numpy()), whole)


def test_a_sequence_on_a_gpu():
    outs, lses, whole = parts([0, 4, 9], "float16")
    kernel = rowmax.ops.compile(rowmax.merge_attention, list(outs), list(lses), target=CUDA)
    assert_close(rowmax.testing.emulate(kernel, *outs, *lses), whole)


@pytest.mark.parametrize("target", ["cpu", full(ROCM)])
def test_other_layouts(target):
    outs, lses, (out, lse) = parts([0, 4, 9], "bfloat16", width=300)
    assert_close(merge(target, outs.swapaxes(2, 3), lses, layout="bshd"), (out.swapaxes(1, 2), lse))
    outs, lses, (out, lse) = parts([0, 4, 9], "float16", width=1)
    assert_close(merge(target, outs[:, 0].swapaxes(1, 2), lses[:, 0]), (out[0].swapaxes(0, 1), lse[0]))


@pytest.mark.parametrize("target", TARGETS)
def test_empty_parts_huge_logits_and_nan(target):
    outs, lses, (out, lse) = parts([0, 4, 4, 9])
    outs[1] = np.nan
    outs[:, 0, 0], lses[:, 0, 0], out[0, 0], lse[0, 0] = np.inf, -np.inf, 0, -np.inf
    for head, level in ((1, 3e38), (2, np.finfo(np.float32).min)):
        lses[::2, 0, head], out[0, head], lse[0, head] = level, outs[::2, 0, head].mean(0), level
    lses[0, 1, 0, 0] = out[1, 0, 0] = lse[1, 0, 0] = np.nan
    lses[2, 1, 0, 1] = out[1, 0, 1] = lse[1, 0, 1] = np.nan
    assert_close(merge(target, outs, lses), (out, lse))


OUT, LSE = normal((2, 4, 5, 27)), normal((2, 4, 5))


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "outs is empty"),
        (OUT[None][:0], LSE[None][:0], "at least one part"),
        ([OUT, OUT], [LSE], "outs has 2 parts but lses has 1"),
        ([OUT, OUT[:1]], [LSE, LSE], "outs_1 has 1"),
        ([OUT, None], [LSE, LSE], "None"),
        ([OUT] * 9 + [OUT[:1]], [LSE] * 10, r"outs\[9\] is float32 \(1, 4, 5, 27\)"),
        ([OUT, OUT], [LSE, LSE.astype(np.float16)], "lses_1 has dtype float16"),
        ([OUT, OUT], [LSE.swapaxes(1, 2)] * 2, "lses_0 has 5"),
        ([OUT[0, 0]] * 2, [LSE[0, 0]] * 2, r"outs\[0\] has shape \(5, 27\)"),
    ],
)
def test_bad_arguments(outs, lses, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        rowmax.merge_attention(outs, lses)
