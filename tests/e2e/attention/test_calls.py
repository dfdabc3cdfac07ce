"""Kinds of arrays, layouts, compiling once, and threads."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from support.arrays import assert_close, assert_same, coin, qkv
from support.variants import everything

import rowmax
from rowmax.api import call
from rowmax.testing import reference_attention

LSE = {"return_lse": True}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_torch_in_and_out():
    q, k, v = qkv(2, 1, 20, 50)
    options = everything(2, 2, 20, 50) | {"kv_lengths": np.array([50, 9])}
    expected = rowmax.attention(q, k, v, **options)
    options = {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    options |= {"softcap": torch.tensor(2), "window": [np.int64(900), None]}
    result = rowmax.attention(*map(torch.from_numpy, (q, k, v)), **options)
    assert_same(tuple(x.numpy() for x in result), expected)


def test_torch_bfloat16_views_and_out():
    arrays = qkv(1, 2, 20, 50, group=8, depth=80, width=80)
    q, k, v = (torch.from_numpy(x).bfloat16().transpose(1, 2).contiguous().transpose(1, 2) for x in arrays)
    out, options = torch.empty_like(q), {"causal": "bottom_right", **LSE}
    assert rowmax.attention(q, k, v, out=out, **options)[0] is out
    assert_close(out.float().numpy(), reference_attention(q, k, v, **options)[0], "bfloat16")
    assert rowmax.attention(q, k, v, **options)[0].dtype == torch.bfloat16


def test_the_result_has_the_kind_of_q():
    q, k, v = qkv(1, 1, 5, 9)
    expected = rowmax.attention(q, k, v, **LSE)
    assert_same(rowmax.attention(*map(OnlyDLPack, (q, k, v)), **LSE), expected)
    assert_same(rowmax.attention(q, torch.from_numpy(k), OnlyDLPack(v), **LSE), expected)
    assert isinstance(rowmax.attention(torch.from_numpy(q), k, v, **LSE)[0], torch.Tensor)


@pytest.mark.full
def test_bshd_with_every_option(cpu, sizes):
    q, k, v = qkv(*sizes)
    options = everything(*q.shape[:3], sizes[3])
    out, lse = cpu.check(*(x.swapaxes(1, 2).copy() for x in (q, k, v)), layout="bshd", **options)
    assert out.flags.c_contiguous and lse.shape == q.shape[:3]


@pytest.mark.parametrize("dtype", ["float64", "float16", pytest.param("bfloat16", marks=pytest.mark.full)])
def test_additive_masks_of_other_types(cpu, sizes, dtype):
    q, k, v = qkv(*sizes)
    mask = np.where(coin(sizes[3]), 0.25, ml_dtypes.finfo(dtype).min).astype(dtype)
    mask[::5] = -np.inf
    cpu.check(q, k, v, mask=mask, kv_lengths=[sizes[3]] * len(q), **LSE)


def test_sinks_at_their_extremes(cpu, sizes):
    q, k, v = qkv(*sizes)
    options = everything(*q.shape[:3], sizes[3]) | {"kv_lengths": [sizes[3], 0][: len(q)]}
    for sink in (-np.inf, -3e38, -200, 200, 3e38):
        cpu.check(q, k, v, **options | {"sinks": [sink, 0.0] * sizes[1]})


def test_the_highest_softcap_changes_nothing():
    arrays = qkv(1, 1, 9, 9)
    assert_same(rowmax.attention(*arrays, softcap=3e38, **LSE), rowmax.attention(*arrays, **LSE))


def test_a_decoding_loop_compiles_once(monkeypatch):
    built, build = [], call.Kernel
    monkeypatch.setattr(call, "Kernel", lambda *args: built.append(args) or build(*args))
    q, k, v = qkv(2, 2, 600, 600, depth=16, width=16)
    expected = reference_attention(q, k, v, causal=True)
    assert_close(rowmax.attention(q[:, :, :9], k[:, :, :9], v[:, :, :9], causal=True), expected[:, :, :9])
    for n in range(10, 600, 7):
        some = np.s_[: 1 + n % 2, :]
        out = rowmax.attention(
            q[some][:, :, n - 1 : n], k[some][:, :, :n], v[some][:, :, :n], causal="bottom_right"
        )
        assert_close(out, expected[some][:, :, n - 1 : n])
    assert len(built) == 1


def test_calls_from_many_threads():
    cases = [qkv(1, 1 + n % 2, 1 + n % 3 * 40, 600 + n, seed=n) for n in range(6)]

    def call(n):
        q, k, v = cases[n % 6]
        return rowmax.attention(q, k, v, score_mod=lambda s, b, h, i, j: s - rowmax.table(k)[0, 0, j, 0])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(120)))
    for n, result in enumerate(results):
        assert_same(result, results[n % 6])
    for (q, k, v), result in zip(cases, results, strict=False):
        assert_close(result, reference_attention(q, k, v, mask=-k[0, 0, :, 0]))


def test_the_thread_count_does_not_change_the_result():
    arrays, before = qkv(2, 2, 300, 900), rowmax.get_num_threads()
    expected = rowmax.attention(*arrays, **LSE)
    try:
        for count in (1, 3):
            rowmax.set_num_threads(count)
            assert_same(rowmax.attention(*arrays, **LSE), expected)
    finally:
        rowmax.set_num_threads(before)
