import numpy as np
import pytest
from support import ops
from support.arrays import assert_close, assert_same, guarded, normal
from support.ops import CUDA, ROCM, TARGETS, assert_all_close, full

import rowmax
from rowmax.ops import causal_conv


def inputs(batch, channels, length, taps=4, dtype="float32", dilation=1):
    shapes = {
        "x": (batch, channels, length),
        "weight": (channels, 1, taps),
        "bias": (channels,),
        "state": (batch, channels, (taps - 1) * dilation),
    }
    return {name: guarded(normal(shape, dtype, seed)) for seed, (name, shape) in enumerate(shapes.items())}


def check(target, arrays, **options):
    actual, expected = ops.run(target, causal_conv, arrays, **options), ops.causal_conv(**arrays, **options)
    assert_all_close(actual, expected, arrays["x"].dtype.name)
    np.testing.assert_array_equal(ops.wide(actual[1]), expected[1])


@pytest.mark.parametrize("target", TARGETS)
def test_every_length(target):
    for length in [*range(70), 1000] if target == "cpu" else [0, 1, 2, 40]:
        check(target, inputs(2, 37 if target == "cpu" else 3, length), activation="silu")
    for batch, channels in [(0, 3), (2, 0), (1, 1)] + [(3, 2051)] * (target == "cpu"):
        check(target, inputs(batch, channels, 1), activation="swish")


@pytest.mark.parametrize(
    ("target", "dtype", "taps", "dilation", "left_out"),
    [
        ("cpu", "float32", 1, 1, ()),
        ("cpu", "float16", 3, 5, ("bias",)),
        ("cpu", "bfloat16", 4, 1, ("state",)),
        ("cpu", "float32", 31, 1, ("bias", "state")),
        (CUDA, "bfloat16", 3, 2, ("bias", "state")),
        full(ROCM, "float16", 1, 1, ()),
        full(CUDA, "float32", 1, 1, ("state",)),
    ],
)
def test_forms(target, dtype, taps, dilation, left_out):
    for length in (0, 1, 7, 83):
        arrays = inputs(2, 19, length, taps, dtype, dilation)
        check(target, arrays | dict.fromkeys(left_out), dilation=dilation)


def test_a_sequence_may_be_split_anywhere():
    arrays = inputs(2, 21, 45)
    whole = causal_conv(**arrays, activation="silu")
    for cut in range(46):
        first, state = causal_conv(**arrays | {"x": arrays["x"][..., :cut]}, activation="silu")
        rest, state = causal_conv(**arrays | {"x": arrays["x"][..., cut:], "state": state}, activation="silu")
        assert_same((np.concatenate([first, rest], 2), state), whole)


@pytest.mark.parametrize("target", TARGETS)
def test_silu_of_extremes_and_nan(target):
    arrays = inputs(1, 3, 40)
    arrays["x"][0, 0] *= 1e4
    arrays["x"][0, 1, 20] = np.nan
    actual = ops.run(target, causal_conv, arrays, activation="silu")[0]
    np.testing.assert_allclose(actual, ops.causal_conv(**arrays, activation="silu")[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [1, 5, 32, 51])
def test_x_may_be_a_transposed_view(length):
    for channels in (1, 5, 37, 64):
        arrays = inputs(2, channels, length)
        x = guarded(normal((2, length, channels))).swapaxes(1, 2)
        check("cpu", arrays | {"x": x}, activation="silu")


def test_matches_onnxruntime():
    arrays = inputs(2, 5, 33)
    theirs = ops.onnxruntime_op(
        "CausalConvWithState", arrays.values(), ["y", "state"], 21, "com.microsoft", activation="silu"
    )
    for pair in zip(causal_conv(**arrays, activation="silu"), theirs, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal((5, 9))}, r"must be \[batch, channels, length\]"),
        ({"weight": normal((5, 4))}, r"must be \[channels, 1, K\]"),
        ({"weight": normal((5, 2, 4))}, r"weight has shape \(5, 2, 4\)"),
        ({"weight": normal((5, 1, 0))}, "K at least 1"),
        ({"weight": normal((6, 1, 4))}, "x has 5 channels but weight has 6"),
        ({"bias": normal((4,))}, "x has 5 channels but bias has 4"),
        ({"state": normal((2, 5, 4))}, r"state has shape \(2, 5, 4\)"),
        ({"state": normal((2, 5, 3), "float16")}, "state has dtype float16"),
        ({"activation": "relu"}, "activation is 'relu'"),
        ({"dilation": 0}, "dilation is 0"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        causal_conv(**inputs(2, 5, 9) | {"activation": "silu"} | change)
