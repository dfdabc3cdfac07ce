import math

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, guarded, normal, unaligned

import rowmax
import rowmax_runtime
from rowmax import toolchain
from rowmax.api.call import kernel_for
from rowmax.ops import gemm_gemm
from rowmax.target import Target

# Around a register tile, the few-row path, a workgroup's rows, a block of keys and a split of the keys.
SIZES = [(1, 1), (1, 1300), (5, 97), (7, 15), (12, 300), (13, 200), (203, 96), (400, 37), (0, 9), (9, 0)]


def relu(x, bias):
    return np.maximum(x + bias, 0)


def matrices(m, n, depth=64, width=48, dtype="float32", batches=((), (), ())):
    """Scaled so that both products are about 1."""
    shapes = [(*batch, *s) for batch, s in zip(batches, [(m, depth), (depth, n), (n, width)], strict=True)]
    scales = [1, max(depth, 1) ** -0.5, max(n, 1) ** -0.5]
    return [(normal(shapes[i], seed=i) * scales[i]).astype(dtype) for i in range(3)]


def check(a, b, c, pointwise=None, operands=(), *, run=gemm_gemm, return_intermediate=False):
    results = run(a, b, c, pointwise, return_intermediate, operands=operands)
    between = a.astype(np.float64) @ b.astype(np.float64)
    if pointwise:
        between = pointwise(between, *(x if x.dtype == bool else x.astype(np.float64) for x in operands))
    out = results[0] if return_intermediate else results
    assert out.dtype == a.dtype
    assert_close(out, between @ c.astype(np.float64))
    if return_intermediate:
        assert results[1].dtype == a.dtype
        assert_close(results[1], between)


@pytest.mark.parametrize(
    ("depth", "width", "dtype", "return_intermediate"),
    [
        (64, 48, "float32", False),
        (768, 768, "float32", False),
        (3, 1, "bfloat16", True),
        (301, 263, "float16", True),
    ],
)
def test_sizes_share_a_kernel_and_stay_in_bounds(depth, width, dtype, return_intermediate):
    before = toolchain.compile_count()
    for m, n in SIZES:
        a, b, c, bias = map(guarded, (*matrices(m, n, depth, width, dtype), normal(n, dtype)))
        check(a, b, c, relu, (bias,), return_intermediate=return_intermediate)
    assert toolchain.compile_count() <= before + 1


def test_transposed_weights():
    for m, n in [(1, 1300), (3, 43), (40, 211)]:
        a, b, c = matrices(m, n, 301, 263)
        check(a, guarded(b.T).T, guarded(c.T).T)
    assert kernel_for(gemm_gemm.__wrapped__(a, b.T.copy().T, c.T.copy().T), None).loaded.direct


@pytest.mark.full
def test_no_depth_or_no_width():
    check(*matrices(5, 7, 0, 0), np.cos, return_intermediate=True)
    check(*matrices(5, 7, 0, 4), np.cos)


def test_batches_broadcast():
    for outer, inner, m in [(2, 3, 9), (4, 2, 150)]:
        a, b, c = matrices(m, 50, batches=((outer, inner), (outer, 1), (inner,)))
        operands = normal((outer, 1, m, 1)), normal((m, 50)) > 0
        check(a, b, c, lambda x, gate, keep: np.where(keep, x * gate, 0), operands, return_intermediate=True)


def test_weights_are_shared_by_a_batch():
    for batch, m in [(1, 1), (70, 3), (2, 131)]:
        check(*matrices(m, 50, batches=((batch,), (), ())), np.tanh)


def test_only_c_has_a_batch():
    check(*matrices(9, 50, batches=((), (), (3,))))


def test_captured_arrays_are_operands_read_at_each_call():
    a, b, c = matrices(9, 50)
    bias = np.zeros(50)
    for _ in range(2):
        check(a, b, c, lambda x: np.maximum(x + bias, 0))
        bias[:] = normal(50)


def test_a_table():
    levels = normal(4)
    table = rowmax.table(levels)
    a, b, c = (np.round(x * 8) for x in matrices(9, 50))
    out = gemm_gemm(a, b, c, lambda x: table[x.astype(int) % 4])
    np.testing.assert_allclose(out, levels[(a @ b).astype(int) % 4].astype(np.float64) @ c, atol=2e-5)


def test_views_give_the_same_result():
    a, b, c, bias = (*matrices(23, 111), normal(111))
    expected = gemm_gemm(a, b, c, relu, operands=(bias,))
    for view in (unaligned, lambda x: np.repeat(x, 2, axis=0)[::2], lambda x: x[::-1].copy()[::-1]):
        assert_same(gemm_gemm(view(a), view(b), view(c), relu, operands=(view(bias),)), expected)


def test_out_may_be_an_input():
    a, b, c, bias = (*matrices(23, 300, 768, 768), normal(300))
    expected = gemm_gemm(a, b, c, relu, operands=(bias,))
    assert_same(gemm_gemm(a, b, c, relu, operands=(bias,), out=a), expected)


def test_a_broadcast_view_as_an_operand():
    check(*matrices(23, 111), relu, (np.broadcast_to(np.float32(0.5), 111),))


def test_nan_stays_in_its_row():
    a, b, c = matrices(23, 111)
    a[4, 5] = math.nan
    check(a, b, c, relu, (normal(111),))


def test_split_keys_add_up_in_one_order():
    a, b, c, bias = (*matrices(2, 3072, 768, 768), normal(3072))
    first = gemm_gemm(a, b, c, relu, operands=(bias,))
    for _ in range(20):
        assert_same(gemm_gemm(a, b, c, relu, operands=(bias,)), first)


def test_torch_tensors_and_out():
    torch = pytest.importorskip("torch")
    a, b, c, bias = map(torch.from_numpy, (*matrices(23, 111), normal(111)))
    out = torch.empty(23, 48)
    assert gemm_gemm(a, b, c, lambda x: torch.relu(x + bias), out=out) is out
    torch.testing.assert_close(out, torch.relu(a @ b + bias) @ c, rtol=2e-5, atol=2e-5)


def test_a_saved_kernel_is_one_dispatch_with_no_memory_of_its_own(tmp_path):
    a, b, c, bias = (*matrices(23, 111, width=64), normal(111))
    kernel = rowmax.ops.compile(gemm_gemm, a, b, c, relu, operands=(bias,))
    kernel.save(tmp_path / "kernel.vmfb")
    assert_close(rowmax_runtime.load(tmp_path / "kernel.vmfb")(a, b, c, bias), relu(a @ b, bias) @ c)
    assert kernel.mlir().count("linalg.generic") == 3
    stream = toolchain.dump_module(kernel.mlir("decomposed"), Target.parse("cpu"))["stream.mlir"]
    main = next(part for part in stream.split("util.func") if "@main(" in part)
    assert main.count("stream.cmd.dispatch") == 1
    assert "transient" not in main


@pytest.mark.parametrize("target", ["cpu:x86-64-v2", "cpu:x86-64-v4", "cpu:neoverse-n1"])
@pytest.mark.full
def test_compiles_for_other_cpus(target):
    a, b, c = matrices(5, 7, 301, 263, "float16")
    assert rowmax.ops.compile(gemm_gemm, a, b, c, np.exp, target=target).to_bytes()


def emulated(target, instruction):
    def run(a, b, c, pointwise, return_intermediate, operands):
        arguments = (a, b, c, pointwise, return_intermediate)
        kernel = rowmax.ops.compile(gemm_gemm, *arguments, operands=operands, target=target)
        assert instruction in kernel.assembly()
        return rowmax.testing.emulate(kernel, a, b, c, *operands)

    return run


@pytest.mark.parametrize(
    ("target", "instruction", "dtype", "return_intermediate"),
    [
        ("cuda:sm_80", "mma.sync", "float16", True),
        ("rocm:gfx942", "v_mfma", "bfloat16", False),
        pytest.param("rocm:gfx1100", "v_wmma", "float16", True, marks=pytest.mark.full),
        pytest.param("cuda:sm_90", "wgmma", "float16", True, marks=pytest.mark.full),
    ],
)
def test_emulated_on_matrix_instructions(target, instruction, dtype, return_intermediate):
    for m, n in [(70, 75), (1, 3)]:
        a, b, c = matrices(m, n, 40, 24, dtype, batches=((2,), (), (2,)))
        options = {"run": emulated(target, instruction), "return_intermediate": return_intermediate}
        check(a, b, c, relu, (normal(n, dtype),), **options)


@pytest.mark.parametrize("target", ["cuda:sm_80", pytest.param("rocm:gfx942", marks=pytest.mark.full)])
def test_emulated_portable_form_when_too_wide(target):
    check(*matrices(5, 9, 260, 8, "float16"), relu, (normal(9),), run=emulated(target, ""))


A, B, C = matrices(5, 7)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A[0], B, C), {}, r"a has shape \(64,\); it must be \[..., M, K\]"),
        ((A, B[1:], C), {}, "a has 64 columns but b has 63 rows"),
        ((A, B, C[1:]), {}, "b has 7 columns but c has 6 rows"),
        ((A, B, C.astype("float16")), {}, "c has dtype float16 but a has float32"),
        ((A.astype(float), B, C), {}, "float64"),
        ((np.stack([A] * 2), np.stack([B] * 3), C), {}, "leading axes must broadcast"),
        ((A, B, C, relu), {"operands": (normal(5),)}, r"operands\[0\] has shape \(5,\); it must broadcast"),
        ((A, B, C, relu), {"operands": normal(7)}, "it must be a tuple"),
        ((A, B, C, relu), {"operands": (np.arange(7),)}, "must hold floats or booleans"),
        ((A, B, C, lambda x: x + A), {}, "an array that pointwise captures has shape"),
        ((A, B, C), {"operands": (normal(7),)}, "without a pointwise function"),
        ((A, B, C, relu), {}, "called with 1 positional argument"),
        ((A, B, C, "relu"), {}, "it must be a function"),
        ((A, B, C, None, "yes"), {}, "True or False"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        gemm_gemm(*arguments, **options)
