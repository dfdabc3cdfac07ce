import itertools

import numpy as np
import pytest
from support import ops
from support.arrays import guarded, normal
from support.ops import CUDA, ROCM, assert_all_close, full

import rowmax
from rowmax.ops import packed_multi_head_attention


def inputs(lengths, dtype="float32"):
    widths = {"q": 3 * 32, "k": 3 * 32, "v": 3 * 16}
    arrays = {
        name: guarded(normal((sum(lengths), n), dtype, i)) for i, (name, n) in enumerate(widths.items())
    }
    return arrays | {"cu_seqlens": np.cumsum([0, *lengths])}


def reference(q, k, v, cu_seqlens, scale=None):
    out = np.empty(v.shape)
    for start, end in itertools.pairwise(cu_seqlens):
        heads = [x[start:end].reshape(1, end - start, 3, x.shape[1] // 3) for x in (q, k, v)]
        result = rowmax.testing.reference_attention(*heads, layout="bshd", scale=scale)
        out[start:end] = result.reshape(end - start, v.shape[1])
    return out


@pytest.mark.parametrize(
    ("target", "dtype", "scale"),
    [
        ("cpu", "float32", None),
        (CUDA, "float16", 0.3),
        full("cpu", "bfloat16", -0.1),
        full(ROCM, "bfloat16", None),
    ],
)
def test_each_sequence_attends_to_itself(target, dtype, scale):
    for lengths in ([5, 0, 70, 1], [1], [0, 0], []):
        arrays = inputs(lengths, dtype)
        actual = ops.run(target, packed_multi_head_attention, arrays, num_heads=3, scale=scale)
        assert_all_close([actual], [reference(**arrays, scale=scale)], dtype)


def test_slices_of_one_projection():
    q, k, v = np.split(normal((40, 240)), [96, 192], axis=1)
    actual = packed_multi_head_attention(q, k, v, [0, 13, 40], num_heads=3)
    assert_all_close([actual], [reference(q, k, v, [0, 13, 40])], "float32")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": [0, 6, 4, 9]}, "never decrease"),
        ({"cu_seqlens": [0, 4, 10]}, "ends at 10"),
        ({"cu_seqlens": [1, 9]}, "start at 0"),
        ({"cu_seqlens": None}, "cu_seqlens"),
        ({"num_heads": 5}, "num_heads, 5"),
        ({"num_heads": 0}, "num_heads is 0"),
        ({"k": normal((8, 96))}, "q has 9 tokens but k has 8"),
        ({"q": normal((9, 3, 32))}, r"must be \[tokens, hidden\]"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        packed_multi_head_attention(**inputs([4, 5]) | {"num_heads": 3} | change)
