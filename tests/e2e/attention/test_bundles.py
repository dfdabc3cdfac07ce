"""Decode on a CPU, where a workgroup walks several key heads together."""

import numpy as np
import pytest
from support.arrays import assert_close, coin, guarded, normal, qkv
from support.executors import ARM, SCHEDULES, Rescheduled, executor, full
from support.forms import to_pages
from support.variants import everything

from rowmax.testing import reference_attention

LENGTHS = {
    "parts": (5, [1700]),
    "parts-and-splits": (2, [2300]),
    "whole": (7, [150, 0, 1, 64]),
    "uneven": (3, [1400, 20, 0]),
    "many-heads": (37, [900]),
}
"""Key heads, and the keys of each sequence."""


@pytest.fixture(params=["avx2", *full(*SCHEDULES)])
def one_core(request):
    """Bundles depend on the cores that a kernel is compiled for, and this does not on the machine's."""
    lanes, registers = {"avx2": (8, 16), **SCHEDULES}[request.param]
    return Rescheduled(lanes=lanes, registers=registers, cores=1)


def heads_last(x):
    return guarded(np.ascontiguousarray(x.swapaxes(1, 2))).swapaxes(1, 2)


def interleaved(k, v):
    both = heads_last(np.concatenate([k, v], axis=3))
    return both[..., : k.shape[3]], both[..., k.shape[3] :]


LAYOUTS = {
    "dense": lambda k, v: (k, v),
    "heads-last": lambda k, v: (heads_last(k), heads_last(v)),
    "only-k": lambda k, v: (heads_last(k), v),
    "interleaved": interleaved,
    "reversed": lambda k, v: (heads_last(k)[:, ::-1], heads_last(v)),
    "repeated": lambda k, v: [np.broadcast_to(x[:, :1], x.shape) for x in (k, v)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", LENGTHS)
def test_every_layout_of_a_cache(one_core, case, layout):
    heads, lengths = LENGTHS[case]
    for queries in (1, 3, 7):
        q, k, v = qkv(len(lengths), heads, queries, max(lengths))
        one_core.check(q, *LAYOUTS[layout](k, v), kv_lengths=lengths, causal="bottom_right", return_lse=True)


@pytest.mark.parametrize("case", ["parts", *full("whole", "uneven")])
def test_each_head_has_its_own_options(one_core, case):
    heads, lengths = LENGTHS[case]
    q, k, v = qkv(len(lengths), heads, 2, max(lengths), kv_dtype="int8")
    options = everything(*q.shape[:3], max(lengths))
    del options["mask_mod"]  # Its bounds depend on the head, which rules bundles out.
    # Whole blocks that some heads skip, and others do not.
    skipped = coin((*q.shape[:1], heads, 1, max(lengths) // 200 + 1), 0.4).repeat(2, 1).repeat(200, 3)
    options["mask"] = np.where(skipped[..., : max(lengths)], -np.inf, options["mask"])
    scales = {"k_scale": np.linspace(0.01, 0.02, heads), "v_scale": np.linspace(0.02, 0.01, heads)}
    one_core.check(q, heads_last(k), heads_last(v), kv_lengths=lengths, **options, **scales)


@pytest.mark.full
def test_heads_whose_keys_end_apart(one_core):
    q, k, v = qkv(1, 5, 1, 1700)
    one_core.check(q, heads_last(k), heads_last(v), mask_mod=lambda b, h, i, j: j < 300 * (h // 2) + 50)


def test_a_nan_stays_in_its_head(one_core):
    q, k, v = qkv(1, 5, 1, 1700)
    k[0, 1, 900], v[0, 3, 10], v[0, 4, 1650] = np.nan, np.inf, np.nan
    options = {"kv_lengths": [1600], "causal": "bottom_right", "return_lse": True}
    out, _ = one_core.check(q, heads_last(k), heads_last(v), **options)
    assert np.isfinite(out[0, ::2]).all(axis=(1, 2)).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize("page_size", [1, 7, 16, 64])
@pytest.mark.parametrize("queries", [[1, 1, 1, 1], [2, 300, 0, 1]])
def test_a_step_over_pages(one_core, page_size, queries):
    lengths = [30_000 if page_size == 16 else 900, 400, 50, 0]
    q, k, v = qkv(4, 3, max(queries), max(lengths))
    one_core.check_step(q, k, v, to_pages(k, v, lengths, page_size), queries, lengths, causal="bottom_right")


def test_a_step_in_which_some_sequences_share_a_prefix(one_core):
    lengths, shared = [*[1100] * 12, 13_000], 1024
    q, k, v = qkv(len(lengths), 3, 1, max(lengths))
    k[:12, :, :shared], v[:12, :, :shared] = k[0, :, :shared], v[0, :, :shared]
    *pages, table = to_pages(k, v, lengths, 16)
    table[:12, : shared // 16] = table[0, : shared // 16]
    one_core.check_step(q, k, v, (*pages, table), [1] * len(lengths), lengths, causal="bottom_right")


@pytest.mark.full
def test_packed_sequences(one_core):
    queries, keys = [1, 40, 2, 1], [13_000, 70, 0, 300]
    one_core.check_varlen(*qkv(4, 3, max(queries), max(keys)), queries, keys, causal="bottom_right")


@pytest.mark.full
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (256, 256), (576, 512)])
def test_heads_that_fill_the_stack(one_core, depth, width):
    for queries in (1, 4, 7):
        one_core.check(*qkv(2, 33, queries, 100, depth=depth, width=width))


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", *ARM])
def test_a_large_batch_with_lengths_before_heads(target):
    q, k, v = (normal((40, length, 6, 32), seed=seed) for seed, length in enumerate((1, 130, 130)))
    assert_close(
        executor(target).attention(q, k, v, layout="bshd"), reference_attention(q, k, v, layout="bshd")
    )
