import numpy as np
import pytest
from support import ops
from support.arrays import assert_close, guarded, normal
from support.ops import CUDA, ROCM, TARGETS, assert_all_close, full

import rowmax
from rowmax.ops import rotary_embedding


def inputs(shape, angles, ids=None, dtype="float32", angle_dtype=None):
    theta = normal(angles, seed=1) * 3
    arrays = {"cos": np.cos(theta), "sin": np.sin(theta)}
    arrays = {name: array.astype(angle_dtype or dtype) for name, array in arrays.items()}
    if ids is not None:
        arrays["position_ids"] = np.random.default_rng(0).integers(0, angles[0], ids)
    return {name: guarded(array) for name, array in {"x": normal(shape, dtype), **arrays}.items()}


def check(target, arrays, **options):
    actual = ops.run(target, rotary_embedding, arrays, **options)
    assert_all_close([actual], [ops.rotary_embedding(**arrays, **options)], arrays["x"].dtype.name)


@pytest.mark.parametrize("target", TARGETS)
def test_partial_rotation_by_position(target):
    for batch, heads, length in [(2, 3, 5), (1, 1, 1), (2, 2, 0)] + [(2, 5, 1333)] * (target == "cpu"):
        for ids in ((batch, length), (1, length)):
            check(target, inputs((batch, heads, length, 45), (50, 19), ids))


@pytest.mark.parametrize(
    ("target", "shape", "angles", "ids", "dtypes", "options"),
    [
        ("cpu", (2, 3, 5, 64), (2, 5, 32), None, ("float32",), {"interleaved": True}),
        ("cpu", (2, 5, 3 * 30), (1, 5, 11), None, ("float16",), {"interleaved": True, "num_heads": 3}),
        ("cpu", (2, 5, 3, 64), (5, 32), None, ("bfloat16", "float32"), {"layout": "bshd"}),
        ("cpu", (2, 5, 4 * 2), (9, 1), (5,), ("float32",), {"num_heads": 4}),
        (ROCM, (2, 5, 3 * 30), (1, 5, 11), None, ("float16",), {"interleaved": True, "num_heads": 3}),
        full(CUDA, (2, 5, 3, 64), (5, 32), None, ("bfloat16", "float32"), {"layout": "bshd"}),
        full(CUDA, (2, 3, 5, 64), (2, 5, 32), None, ("float32",), {"interleaved": True}),
    ],
)
def test_forms(target, shape, angles, ids, dtypes, options):
    check(target, inputs(shape, angles, ids, *dtypes), **options)


def test_matches_onnxruntime():
    arrays = inputs((2, 3, 5, 45), (50, 19), (2, 5))
    (theirs,) = ops.onnxruntime_op("RotaryEmbedding", arrays.values(), ["y"], 23, rotary_embedding_dim=38)
    assert_close(rotary_embedding(**arrays), theirs)
    assert_close(rotary_embedding(**arrays | {"position_ids": arrays["position_ids"].tolist()}), theirs)
    arrays = inputs((2, 3, 5, 64), (2, 5, 32))
    (theirs,) = ops.onnxruntime_op("RotaryEmbedding", arrays.values(), ["y"], 23, interleaved=1)
    assert_close(rotary_embedding(**arrays, interleaved=True), theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_ids": np.full((2, 5), 50)}, r"position_ids\[0, 0\] is 50"),
        ({"position_ids": np.full((2, 5), -1)}, "at least 0"),
        ({"position_ids": np.zeros((2, 5))}, "position_ids has dtype float64"),
        ({"position_ids": np.zeros((2, 4), int)}, "x has length 5 but position_ids has 4"),
        ({"position_ids": None}, "x has length 5 but cos has 50"),
        ({"cos": normal((50, 23))}, "at most half"),
        ({"cos": normal((2, 5, 19))}, r"must be \[positions, pairs\]"),
        ({"sin": normal((49, 19))}, "cos has 50 positions but sin has 49"),
        ({"x": normal((2, 5, 90))}, "num_heads is needed"),
        ({"x": normal((2, 5, 90)), "num_heads": 4}, "multiple of num_heads"),
        ({"num_heads": 5}, "num_heads is 5"),
        ({"layout": "sbhd"}, "layout is 'sbhd'"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        rotary_embedding(**inputs((2, 3, 5, 45), (50, 19), (2, 5)) | change)
