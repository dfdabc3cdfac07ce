"""Numbers are inputs of a kernel, so a sweep of values does not compile again."""

import numpy as np
import pytest
from support.arrays import normal, qkv

import rowmax
from rowmax.api import call, operation
from rowmax.api.mods import trace_mods
from rowmax.expr.evaluate import evaluate
from rowmax.trace.numbers import NUMBERS, OF_OPTIONS


@pytest.fixture
def kernels(monkeypatch):
    made, make = [], call.Kernel
    call._compiled.cache_clear()
    operation.forget_calls()
    monkeypatch.setattr(call, "Kernel", lambda *arguments: made.append(arguments) or make(*arguments))
    return made


@pytest.mark.quick("cpu", "sm_80", "gpu")
def test_scales_caps_and_windows_share_a_kernel(on, kernels):
    arrays = qkv(1, 1, 70, 150, on.dtype)
    for scale, softcap, left in ((0.3, 5.0, 9), (-0.1, 50, 0), (None, 1e-3, 100), (0.0, 2.5, 2**30 - 1)):
        on.check(*arrays, scale=scale, softcap=softcap, window=(left, left // 2))
    assert len(kernels) <= 1


def test_numbers_of_a_mod_cost_one_more_kernel(cpu, kernels):
    arrays = qkv(1, 1, 3, 300)
    for gain in (0.5, -2.0):
        for position in (0, 1, 2, -1, 130, 297):
            cpu.check(
                *arrays,
                score_mod=lambda score, b, h, i, j, gain=gain: score * gain - j // 3,
                mask_mod=lambda b, h, i, j, position=position: j <= i + position,
            )
    assert len(kernels) == 2


def test_numbers_of_gemm_gemm_cost_one_more_kernel(kernels):
    a, b, c = normal((5, 8)), normal((8, 9)), normal((9, 4))
    for slope in (0.1, 0.2, 0.3):
        out = rowmax.ops.gemm_gemm(a, b, c, lambda x, slope=slope: np.maximum(x, x * slope))
        np.testing.assert_allclose(out, np.maximum(a @ b, a @ b * slope) @ c, atol=2e-5)
    assert len(kernels) == 2


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda j, n: j // n + j % n, [3, 4, -7, 100]),
        (lambda j, n: (j + 0.5) ** n, [2.0, 0.5, 3.0, -1.5]),
        (lambda j, n: j**n, [2, 3, 0, 5]),
        (lambda j, n: (j * n) % 1009, [2**40, 5, -(2**61), 1]),
        (lambda j, n: np.where(j > 3, n, -np.inf), [1.0, 0.1, -0.0, 1e30]),
        (lambda j, n: j << n, [1, 2, 70, 9]),
    ],
)
def test_every_use_of_a_number_keeps_its_meaning_as_an_input(function, values):
    j, seen = np.arange(20), set()
    for n in values:
        mods, _, words = trace_mods(lambda s, b, h, i, j, n=n: function(j, n), None, numbers_are_inputs=True)
        seen.add(mods)
        result = evaluate(mods.score, {"kv_idx": j, NUMBERS: np.array([0] * OF_OPTIONS + list(words))})
        np.testing.assert_allclose(result, function(j, n), rtol=1e-6)
    assert len(seen) == 2


def test_a_spec_fixes_its_numbers():
    spec = rowmax.AttentionSpec(8, scale=0.3, softcap=4.0, mask_mod=lambda b, h, i, j: j < 5)
    assert "(q, k, v)" in repr(rowmax.compile(spec))
