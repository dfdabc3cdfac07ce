import numpy as np
import pytest
from support import ops
from support.arrays import assert_close, assert_same, guarded, normal, unaligned
from support.ops import CUDA, ROCM, TARGETS, assert_all_close, full

import rowmax
from rowmax.codegen.cpu import streaming
from rowmax.ops import skip_layer_norm

HIDDEN = 101


def inputs(*rows, hidden=HIDDEN, dtype="float32"):
    shapes = {"x": (*rows, hidden), "skip": (*rows, hidden), "weight": (hidden,), "bias": (hidden,)}
    return {name: normal(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}


def check(target, arrays, **options):
    actual = ops.run(target, skip_layer_norm, arrays, **options)
    assert_all_close(actual, ops.skip_layer_norm(**arrays, **options), arrays["x"].dtype.name)


@pytest.mark.parametrize("target", TARGETS)
def test_layer_norm(target):
    for rows in [(2, 5), (1, 1), (0, 3), (2, 0)] + [(3, 171), (5, 1999)] * (target == "cpu"):
        check(target, {name: guarded(array) for name, array in inputs(*rows).items()})


@pytest.mark.parametrize(
    ("target", "dtype", "rows", "hidden", "rms", "has_bias"),
    [
        ("cpu", "float16", (7,), 64, True, False),
        ("cpu", "bfloat16", (2, 3, 4), 776, False, False),
        ("cpu", "float32", (), 1, True, True),
        ("cpu", "float32", (3,), 20001, False, True),
        (CUDA, "bfloat16", (3,), 768, True, False),
        full(ROCM, "float16", (2, 2, 2), 4096, False, True),
        full(ROCM, "bfloat16", (), 7, True, True),
    ],
)
def test_forms(target, dtype, rows, hidden, rms, has_bias):
    arrays = inputs(*rows, hidden=hidden, dtype=dtype)
    arrays["bias"] = arrays["bias"].astype(np.float32) if has_bias else None
    check(target, arrays, rms=rms, epsilon=1e-3)


def test_results_that_go_past_the_caches():
    """Those are stored by whole lines, unless their rows do not start on one."""
    arrays = inputs(streaming.LEAST_BYTES // 256 + 3, hidden=64, dtype="float16")
    del arrays["bias"]
    few = {name: array[-9:] if array.ndim > 1 else array for name, array in arrays.items()}
    expected = skip_layer_norm(**few, rms=True, epsilon=1e-3)
    for out in (None, unaligned(arrays["x"]), np.empty((len(arrays["x"]), 72), "float16")[:, :64]):
        results = skip_layer_norm(**arrays, rms=True, epsilon=1e-3, out=out)
        assert_same(tuple(result[-9:] for result in results), expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("mean", [1e3, 1e5, -3e6])
def test_a_large_mean_costs_no_accuracy(target, mean):
    arrays = inputs(2, 3)
    arrays["x"] += np.float32(mean)
    arrays["skip"] = np.round(arrays["skip"])  # So that the sum is exact in f32.
    check(target, arrays)


@pytest.mark.parametrize("target", TARGETS)
def test_a_constant_row_gives_the_bias_and_nan_stays_in_its_row(target):
    arrays = inputs(1, 3)
    arrays["x"][0, 0], arrays["skip"][0, 0], arrays["x"][0, 1, 7] = 12345.678, 0.0, np.nan
    check(target, arrays)


@pytest.mark.parametrize("target", TARGETS)
def test_skip_is_shared_by_the_batch(target):
    arrays = inputs(3, 4)
    check(target, arrays | {"skip": arrays["skip"][:1]})
    if target == "cpu":
        check(target, arrays | {"skip": arrays["skip"][0]})


def test_views_and_out():
    arrays = inputs(4, 6)
    views = {"x": arrays["x"].swapaxes(0, 1)[::-1], "skip": unaligned(inputs(6, 4)["skip"])}
    check("cpu", arrays | views | {"weight": arrays["weight"][::-1]})
    expected = ops.skip_layer_norm(**arrays)
    actual = skip_layer_norm(**arrays, out=arrays["x"])
    assert actual[0] is arrays["x"]
    assert_all_close(actual, expected, "float32")


def test_matches_onnxruntime():
    arrays = inputs(2, 5)
    outputs = ["y", "", "", "sum"]
    theirs = ops.onnxruntime_op(
        "SkipLayerNormalization", arrays.values(), outputs, 21, "com.microsoft", epsilon=1e-5
    )
    for pair in zip(skip_layer_norm(**arrays), theirs, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal((2, 5, HIDDEN), "float64")}, "x has element type float64"),
        ({"x": normal((2, 5, 0))}, "hidden above 0"),
        ({"skip": normal((2, 4, HIDDEN))}, "x has length 5 but skip has 4"),
        ({"skip": normal((HIDDEN,))}, "skip has shape"),
        ({"skip": normal((2, 5, HIDDEN), "float16")}, "skip has dtype float16"),
        ({"skip": None}, "skip is None"),
        ({"weight": normal((7,))}, r"weight has shape \(7,\); it must be \[101\]"),
        ({"bias": normal((1, HIDDEN))}, "bias has shape"),
        ({"epsilon": -1e-5}, "must not be negative"),
        ({"epsilon": float("nan")}, "epsilon is nan"),
        ({"rms": "yes"}, "rms is 'yes'"),
        ({"target": "tpu"}, "unknown target"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        skip_layer_norm(**inputs(2, 5) | change)
