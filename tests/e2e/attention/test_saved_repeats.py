"""A loaded kernel that is called again skips the checks of its layout. All else must be as in the first."""

import numpy as np
import pytest
import torch
from support.arrays import assert_close, assert_same, normal, qkv

import rowmax
import rowmax_runtime
from rowmax import AttentionSpec
from rowmax.errors import ArgumentError
from rowmax.testing import reference_attention


@pytest.fixture
def kernel():
    spec = AttentionSpec(head_dim=32, value_dim=24, group=2, kv_lengths=True, return_lse=True)
    return rowmax_runtime.load(rowmax.compile(spec).to_bytes())


def check(kernel, kind=np.array, lengths=np.int32, seed=0, **named):
    arrays, filled = qkv(2, 1, 3, 40, seed=seed), [40 - seed, 3 * seed]
    results = kernel(*map(kind, arrays), kv_lengths=lengths(filled), **named)
    assert type(results[1]) is type(kind(0))
    expected = reference_attention(*arrays, kv_lengths=filled, return_lse=True)
    assert_close(tuple(map(np.asarray, results)), expected)
    return results


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
@pytest.mark.parametrize("lengths", [np.int32, np.int64, list])
def test_a_repeat_reads_and_checks_its_own_arrays(kernel, monkeypatch, kind, lengths):
    for seed in range(5):
        check(kernel, kind, lengths, seed)
        if seed == 1:
            monkeypatch.setattr(kernel, "run", None)
    with pytest.raises(ArgumentError, match="kv_lengths"):
        kernel(*map(kind, qkv(2, 1, 3, 40)), lengths([41, 0]))


def test_a_call_that_is_only_like_the_last_is_told_apart(kernel):
    def negated(x):
        return torch.tensor(-np.array(x))._neg_view()

    def strided(x):
        return np.repeat(x, 2, -1)[..., ::2] if np.ndim(x) else np.array(x)

    def swapped(x):
        return np.array(x, ">f4")

    for kind in (negated, torch.tensor, negated, strided, np.array, strided, swapped):
        for seed in range(34):
            check(kernel, kind, seed=seed % 3)
    q, k, v = qkv(2, 1, 3, 40)
    with pytest.raises(rowmax.RowmaxError, match="float64"):
        kernel(q, k, np.float64(v), np.int32([1, 1]))


def test_out_is_repeated_unless_it_overlaps_an_input_or_is_read_only(kernel):
    for seed in range(4):
        out = np.empty((2, 2, 3, 24), np.float32)
        assert check(kernel, seed=seed, out=out)[0] is out
    q, k, v = qkv(2, 1, 3, 40)
    expected, inside = reference_attention(q, k, v), v.reshape(-1)[: out.size].reshape(out.shape)
    assert_close(kernel(q, k, v, np.int32([40, 40]), out=inside)[0], expected)
    out.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        check(kernel, out=out)


def test_a_kernel_that_writes_in_place_is_repeated(monkeypatch):
    caches, new = np.zeros((2, 1, 2, 9, 8), np.float32), normal((2, 1, 2, 6, 8))
    compiled = rowmax.ops.compile(rowmax.append_kv, *caches, *new[:, :, :, :1], [0])
    append = rowmax_runtime.load(compiled.to_bytes())
    for token in range(6):
        assert append(*caches, *new[:, :, :, token : token + 1], [token]) is None
        if token == 1:
            monkeypatch.setattr(append, "run", None)
    assert_same(caches[:, :, :, :6], new)
    with pytest.raises(ArgumentError):
        append(*caches, *new[:, :, :, :1], [9])
