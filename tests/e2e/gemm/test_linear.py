"""The matrix product with packed weights that whole models use."""

import math
import re

import numpy as np
import pytest
from support.arrays import assert_close, guarded, normal

from rowmax.builders.gemm_gemm import gemm_gemm, unpacked
from rowmax.builders.linear import linear, pack_weights
from rowmax.builders.signature import entry
from rowmax.codegen.cpu.matmul.products import RegisterTile
from rowmax.descriptions.base import Declaration, Operand
from rowmax.kernel import Kernel
from rowmax.lowering import built
from rowmax.target import Target
from rowmax.trace.functions import PLAIN

CPU = Target.parse("cpu")
erf = np.vectorize(math.erf, otypes=[np.float64])


def compile_linear(leading, weight, epilogue, operands=(), target=CPU):
    """A function of x and the operands, which are given here by their shapes."""
    (depth, width), dtype, packed = weight.shape, weight.dtype.name, pack_weights(weight, target)
    shapes = [[*leading, depth], packed.shape, *operands]
    arguments = [Operand(f"arg{number}", dtype, shape) for number, shape in enumerate(shapes)]

    def build():
        with entry(Declaration(arguments, [Operand("y", dtype, [*leading, width])])) as call:
            x, weights, *extras = call.arguments.values()
            call.results.append(linear(x, weights, width, target, epilogue, extras))

    kernel, packed = Kernel(built(build), target), guarded(packed)
    return lambda x, *extras: kernel(guarded(x), packed, *map(guarded, extras))


@pytest.mark.parametrize(
    ("depth", "width", "dtype"),
    [(384, 640, "float32"), (1603, 301, "float32"), (385, 77, "float16"), (301, 83, "bfloat16")],
)
def test_bias_gelu_and_residual(depth, width, dtype):
    weight, bias = (normal((depth, width)) / depth**0.5).astype(dtype), normal(width, dtype)
    shapes = [[width], ["batch", "length", width]]
    run = compile_linear(["batch", "length"], weight, lambda p, b, r: PLAIN["gelu"](p + b) + r, shapes)
    for leading in [(0, 3), *((1, m) for m in range(1, 9)), (3, 17), (2, 101)]:
        x, residual = normal((*leading, depth), dtype, seed=1), normal((*leading, width), dtype, seed=2)
        y = x.astype(np.float64) @ weight.astype(np.float64) + bias.astype(np.float64)
        assert_close(run(x, bias, residual), y / 2 * (1 + erf(y / 2**0.5)) + residual.astype(np.float64))


@pytest.mark.parametrize(
    ("depth", "dtype", "tile"),
    [
        (14001, "bfloat16", RegisterTile(6, 4, 16)),
        pytest.param(14001, "float16", RegisterTile(6, 2, 8), marks=pytest.mark.full),
        pytest.param(1603, "float32", RegisterTile(5, 4, 4, by_lane=True), marks=pytest.mark.full),
        pytest.param(1, "bfloat16", RegisterTile(6, 2, 4), marks=pytest.mark.full),
    ],
)
def test_a_lone_row_streams_most_panels_and_leaves_the_rest_to_a_tile(depth, dtype, tile, monkeypatch):
    """A copy of the longest rows does not fit the stack, so they take two passes."""
    monkeypatch.setattr(RegisterTile, "of", lambda target: tile)
    monkeypatch.setattr("rowmax.codegen.cpu.matmul.linear.cores_of", lambda target: 1)
    weight, bias = (normal((depth, 477)) / depth**0.5).astype(dtype), normal(477, dtype)
    run, x = compile_linear(["rows"], weight, lambda p, b: p + b, [[477]]), normal((1, depth), dtype, seed=1)
    assert_close(run(x, bias), x.astype(np.float64) @ weight.astype(np.float64) + bias.astype(np.float64))


def test_a_vector_times_a_transposed_weight():
    weight, x = normal((1000, 24)).T, normal(24)
    assert_close(compile_linear([], weight, None)(x), x.astype(np.float64) @ weight)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("erf", erf), ("exp", np.exp), ("tanh", np.tanh), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))],
)
def test_activations_are_accurate_everywhere(name, reference):
    magnitudes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 90, 20000), [np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)[:, None]
    actual = compile_linear(["rows"], np.ones((1, 9), np.float32), PLAIN[name])(x)
    with np.errstate(over="ignore"):
        expected = reference(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=6e-7, atol=3e-38)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not fit the product"):
        compile_linear(["rows"], normal((4, 6)), lambda p, b: p + b, [[5]])


@pytest.mark.parametrize(
    "tile",
    [
        RegisterTile(6, 4, 16),
        pytest.param(RegisterTile(5, 4, 4, by_lane=True), marks=pytest.mark.full),
        pytest.param(RegisterTile(6, 2, 4), marks=pytest.mark.full),
    ],
)
def test_the_register_tiles_of_other_cpus(tile, monkeypatch):
    """LLVM splits or widens the vectors for this machine, so their blocking runs anywhere."""
    monkeypatch.setattr(RegisterTile, "of", lambda target: tile)
    weight, up = normal((801, 333)) / 32, normal((333, 270), seed=1) / 16
    packed = compile_linear(["rows"], weight, None)
    shapes = [["rows", 801], weight.shape, up.shape]

    def build():
        arguments = [Operand(name, "float32", shape) for name, shape in zip("abc", shapes, strict=True)]
        with entry(Declaration(arguments, [Operand("y", "float32", ["rows", 270])])) as call:
            call.results += gemm_gemm(*call.arguments.values())

    panels = [guarded(pack_weights(x, CPU)) for x in (weight, up)]

    def build_packed():
        arguments = [Operand(name, "float32", x.shape) for name, x in zip("bc", panels, strict=True)]
        arguments.append(Operand("a", "float32", shapes[0]))
        with entry(Declaration(arguments, [Operand("y", "float32", ["rows", 270])])) as call:
            call.results += gemm_gemm(call["a"], *map(unpacked, (call["b"], call["c"]), shapes[1:]))

    chained, chained_packed = Kernel(built(build), CPU), Kernel(built(build_packed), CPU)
    for rows in (1, 3, 4, 14, 192, 200):
        x = normal((rows, 801), seed=2)
        assert_close(packed(x), x.astype(np.float64) @ weight)
        assert_close(chained(*map(guarded, (x, weight, up))), x.astype(np.float64) @ weight @ up)
        assert_close(chained_packed(*panels, guarded(x)), x.astype(np.float64) @ weight @ up)


def test_f32_rows_with_bf16_weights_lose_nothing():
    weight = (normal((67, 83)) / 8).astype("bfloat16")
    packed = pack_weights(weight, CPU)

    def build():
        arguments = [Operand("x", "float32", ["rows", 67]), Operand("w", "bfloat16", packed.shape)]
        with entry(Declaration(arguments, [Operand("y", "float32", ["rows", 83])])) as call:
            call.results.append(linear(call["x"], call["w"], 83, CPU))

    kernel = Kernel(built(build), CPU)
    for rows in (1, 3, 11):
        x = normal((rows, 67))
        assert_close(kernel(x, guarded(packed)), x.astype(np.float64) @ weight.astype(np.float64))


@pytest.mark.full
def test_neons_inner_loop_multiplies_by_lane_and_does_not_spill():
    target = Target.parse("cpu:neoverse-v1")

    def build():
        arguments = [Operand("x", "float32", ["rows", 384]), Operand("w", "float32", [4, 384, 16])]
        with entry(Declaration(arguments, [Operand("y", "float32", ["rows", 64])])) as call:
            call.results.append(linear(call["x"], call["w"], 64, target))

    blocks = re.split(r"(?m)^\.LBB\w+:", Kernel(built(build), target).assembly())
    busiest = max(blocks, key=lambda block: block.count("fmla"))
    assert len(re.findall(r"fmla.*\.s\[\d\]", busiest)) == 5 * 4 * 4
    assert not re.search(r"\[sp\b", busiest)
