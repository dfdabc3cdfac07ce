"""`gemm_gemm` with weights that were packed beforehand."""

import copy
import pickle
import sys

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, guarded, normal

import rowmax
from rowmax import toolchain
from rowmax.errors import ArgumentError
from rowmax.ops import PackedWeights, gemm_gemm
from rowmax.target import Target

full = pytest.mark.full


def weights(depth, keys, width, dtype="float32"):
    shapes = [(depth, keys), (keys, width)]
    return [(normal(s, seed=n) * max(s[0], 1) ** -0.5).astype(dtype) for n, s in enumerate(shapes)]


def relu(x, bias):
    return np.maximum(x + bias, 0)


B, C = weights(20, 37, 9)
A, PB, PC = normal((5, 20)), PackedWeights(B), PackedWeights(C)


@pytest.mark.parametrize(
    ("depth", "keys", "width", "dtype"),
    [
        (401, 1301, 263, "float32"),
        (203, 450, 5, "bfloat16"),
        pytest.param(192, 9001, 384, "float32", marks=full),
        pytest.param(768, 3072, 768, "float32", marks=full),
        pytest.param(512, 64, 512, "float32", marks=full),
        pytest.param(1, 1, 1, "float32", marks=full),
        pytest.param(385, 777, 401, "float16", marks=full),
    ],
)
def test_any_rows_share_a_kernel(depth, keys, width, dtype):
    (b, c), bias, before = weights(depth, keys, width, dtype), normal(keys, dtype), toolchain.compile_count()
    packed = PackedWeights(b), PackedWeights(c)
    for rows in (0, 1, 2, 3, 5, 6, 7, 13, 29, 150, 301):
        a = normal((rows, depth), dtype, seed=2)
        out, between = gemm_gemm(guarded(a), *packed, relu, True, operands=(guarded(bias),))
        expected = relu(a.astype(np.float64) @ b.astype(np.float64), bias.astype(np.float64))
        assert_close(between, expected)
        assert_close(out, expected @ c.astype(np.float64))
    assert toolchain.compile_count() <= before + 1


def test_a_repeat_is_not_described_again_and_has_its_own_weights_and_operands(monkeypatch):
    for seed in range(6):
        b, c, bias = normal(B.shape, seed=seed), normal(C.shape, seed=seed) / 8, normal(37, seed=seed)
        packed, expected = (PackedWeights(b), PackedWeights(c)), relu(np.float64(A) @ b, bias) @ c
        assert_close(gemm_gemm(A, *packed, relu, operands=(bias,)), expected)
        assert_close(gemm_gemm(A, *packed, pointwise=lambda x, bias=bias: relu(x, bias)), expected)
        if seed == 2:
            monkeypatch.delattr(sys.modules["rowmax.ops.gemm_gemm"], "_matrices")
    monkeypatch.undo()
    # These have panels of the same shape.
    assert_close(
        gemm_gemm(A, PB, PackedWeights(C[:, :8]), relu, operands=(bias,)), relu(A @ B, bias) @ C[:, :8]
    )


def test_a_repeat_follows_what_its_function_captures():
    def scaled(x):
        return x * factor

    for factor in (2.0, 3.0, 3.0, 3.0, 3.0, 5.0, 3.0):
        assert_close(gemm_gemm(A, PB, PC, scaled), factor * np.float64(A) @ B @ C)


def test_a_batch_and_a_function_that_is_infinite_on_the_padding():
    a, b = abs(normal((2, 3, 7, 20))) + 1, abs(B) + 1
    assert_close(gemm_gemm(a, PackedWeights(b), PC, lambda x: 1 / x), 1 / (a.astype(np.float64) @ b) @ C)


def test_they_are_a_copy_that_nothing_changes():
    b = B.copy()
    packed = PackedWeights(b)
    b[:] = packed.unpack()[:] = 0
    assert_close(gemm_gemm(A, packed, PC), A.astype(np.float64) @ B @ C)
    assert (packed.shape, packed.dtype, packed.target) == (B.shape, B.dtype, "cpu")
    with pytest.raises(AttributeError, match="cannot be changed"):
        packed.shape = (20, 48)


@pytest.mark.parametrize("shape", [(3, 16), (1, 64), (5, 1), (0, 3), (3, 0), (7, 129)])
def test_any_layout_comes_back(shape):
    matrix = normal(shape)
    for view in (matrix, np.asfortranarray(matrix), matrix[::-1, ::-1], matrix.astype(">f4")):
        packed = PackedWeights(view)
        assert not np.shares_memory(packed._panels, view)
        for same in (
            packed,
            PackedWeights(packed),
            copy.deepcopy(packed),
            pickle.loads(pickle.dumps(packed)),
        ):
            assert_same(same.unpack(), view.astype(np.float32))


@full
def test_empty_weights():
    for depth, keys, width in [(0, 7, 4), (4, 0, 4), (4, 7, 0)]:
        a, (b, c) = normal((3, depth)), weights(depth, keys, width)
        assert_close(gemm_gemm(a, PackedWeights(b), PackedWeights(c), np.cos), np.cos(a @ b) @ c)


def test_torch_tensors_and_no_gradients():
    torch = pytest.importorskip("torch")
    a, layer = torch.from_numpy(A).requires_grad_(), torch.nn.Parameter(torch.from_numpy(B.T.copy()))
    with pytest.raises(ArgumentError, match="weight requires grad"):
        PackedWeights(layer.T)
    with torch.no_grad():
        packed = PackedWeights(layer.T)
        layer.zero_()
        torch.testing.assert_close(gemm_gemm(a, packed, PC), a @ torch.from_numpy(B @ C))
    with pytest.raises(ArgumentError, match="no gradients with packed weights"):
        gemm_gemm(a, packed, PC)
    with pytest.raises(rowmax.RowmaxError):
        torch.func.jvp(lambda x: gemm_gemm(x, packed, PC), (a.detach(),), (a.detach(),))


@full
def test_under_torch_compile_and_vmap():
    torch = pytest.importorskip("torch")
    a, expected = torch.from_numpy(A), torch.from_numpy(A @ B @ C)
    compiled = torch.compile(lambda x: gemm_gemm(x * 2, PB, PC) / 2, backend="aot_eager")
    torch.testing.assert_close(compiled(a), expected)
    torch.testing.assert_close(torch.vmap(lambda x: gemm_gemm(x, PB, PC))(a[None])[0], expected)


OTHER = "cpu:x86-64-v3" if Target.parse("cpu").lanes == 16 else "cpu:x86-64-v4"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PackedWeights(B[0]), r"it must be \[rows, columns\]"),
        (lambda: PackedWeights(B.astype(float)), "float64"),
        (lambda: PackedWeights([[1.0]]), "it must be a NumPy array"),
        (lambda: PackedWeights(B, "cuda:sm_80"), "only for CPUs"),
        (lambda: gemm_gemm(PB, PC, PC), "a is packed"),
        (lambda: gemm_gemm(A, PB, C), "b is packed but c is not"),
        (lambda: gemm_gemm(A, B, PC), "c is packed but b is not"),
        (lambda: gemm_gemm(A, PC, PB), "a has 20 columns but b has 37 rows"),
        (lambda: gemm_gemm(A.astype("float16"), PB, PC), "b has dtype float32 but a has float16"),
        (lambda: gemm_gemm(A, PB, PC, target="cuda:sm_80"), "b is packed for a CPU"),
        (lambda: gemm_gemm(A, PB, PackedWeights(C, OTHER)), f"c was packed for {OTHER}"),
        (lambda: rowmax.vjp(gemm_gemm, A, PB, PC), "no gradients with packed weights"),
        (lambda: rowmax.ops.compile(gemm_gemm, A, PB, PC), "cannot take packed weights"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        call()
