"""Paged caches, packed sequences and 8-bit inputs, with every other option."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, coin, normal, qkv
from support.forms import offsets, pack, to_pages, varlen_reference
from support.variants import everything, filled

import rowmax
from rowmax.testing import reference_attention

EIGHT_BITS = ("float8_e4m3fn", "float8_e4m3fnuz", "int8")
RAGGED = {
    "mixed": ([70, 1, 0, 3, 33, 5], [70, 150, 9, 0, 20, 64]),
    "decode": ([1, 1, 1], [150, 1, 65]),
    "split": ([1], [1100]),
    "split-mixed": ([9, 1], [30, 1100]),
    "no-queries": ([0, 0], [5, 3]),
    "no-keys": ([9, 1], [0, 0]),
}


def scales(kv_heads):
    return {"k_scale": np.linspace(0.5, 1.0, kv_heads), "v_scale": 0.75}


@pytest.mark.quick("cpu", "gfx942", "gpu")
def test_paged_f8_with_every_option(on, sizes):
    q, k, v = qkv(*sizes, on.dtype, kv_dtype="float8_e4m3fn")
    options = everything(*q.shape[:3], sizes[3]) | scales(sizes[1])
    on.check_paged(q, k, v, 5, filled(len(q), sizes[3]), **options)


@pytest.mark.quick("cpu-mixed", "gpu")
@pytest.mark.parametrize("lengths", RAGGED)
def test_varlen_with_every_option(on, lengths):
    queries, keys = RAGGED[lengths]
    q, k, v = qkv(len(keys), 1, max(queries), max(keys), on.dtype)
    options = everything(*q.shape[:3], max(keys)) | scales(1)
    on.check_varlen(q, k, v, queries, keys, kv_lengths=[max(n - 2, 0) for n in keys], **options)


@pytest.mark.parametrize("page_size", [1, 16, pytest.param(256, marks=pytest.mark.full)])
def test_page_sizes(cpu, sizes, page_size):
    cpu.check_paged(*qkv(*sizes), page_size, filled(sizes[0], sizes[3]))


@pytest.mark.parametrize("page_size", [11, pytest.param(16, marks=pytest.mark.full)])
def test_a_decoded_window_may_start_and_end_anywhere_in_a_page(cpu, page_size):
    lengths = list(range(150, 174))
    q, k, v = qkv(len(lengths), 1, 2, max(lengths), group=4)
    cpu.check_paged(q, k, v, page_size, lengths, causal="bottom_right", window=(117, None))


def test_sequences_may_share_pages_or_have_none():
    q, k, v = qkv(3, 2, 1, 32)
    k_pages, v_pages, table = to_pages(k[:1], v[:1], [32], 16)
    out = rowmax.paged_attention(q, k_pages, v_pages, table[[0, 0, 0]].astype(np.int64), [32, 0, 17])
    assert_close(out, reference_attention(q, k[[0, 0, 0]], v[[0, 0, 0]], kv_lengths=[32, 0, 17]))
    assert not rowmax.paged_attention(q, k_pages[:0], v_pages[:0], np.zeros((3, 2), int), [0, 0, 0]).any()
    assert not rowmax.paged_attention(q, k_pages, v_pages, np.zeros((3, 0), int), [0, 0, 0]).any()


def test_paged_with_bshd_a_boolean_mask_and_out(sizes):
    q, k, v = qkv(*sizes, "bfloat16")
    lengths, mask = filled(len(q), sizes[3]), coin(sizes[2:])
    options = {"causal": "top_left", "mask": mask}
    out = np.empty((len(q), sizes[2], q.shape[1], 24), q.dtype)
    pages = to_pages(k, v, lengths, 16)
    assert rowmax.paged_attention(q.swapaxes(1, 2), *pages, lengths, layout="bshd", out=out, **options) is out
    assert_close(out.swapaxes(1, 2), reference_attention(q, k, v, kv_lengths=lengths, **options))


@pytest.mark.parametrize("lengths", RAGGED)
def test_varlen_f16_queries_on_an_int8_cache(cpu, lengths):
    queries, keys = RAGGED[lengths]
    q, k, v = qkv(len(keys), 2, max(queries), max(keys), "float16", kv_dtype="int8", group=3)
    options = {"k_scale": 1 / 32, "v_scale": [1 / 32, 1 / 64], "causal": "top_left"}
    cpu.check_varlen(q, k, v, queries, keys, mask=coin((max(queries), max(keys))), **options)


def test_varlen_causal_with_many_short_sequences(cpu):
    lengths = np.random.default_rng(0).integers(0, 12, 40).tolist()
    q, k, v = qkv(40, 1, 12, 12)
    tokens = [pack(x, lengths) for x in (q, k, v)]
    out = rowmax.varlen_attention(*tokens, offsets(lengths), offsets(lengths).tolist(), causal=True)
    assert_close(out, varlen_reference(q, k, v, lengths, lengths, causal=True))
    assert rowmax.varlen_attention(*(x[:0] for x in tokens), [0], [0], causal=True).shape == (0, 2, 24)


@pytest.mark.parametrize("dtype", EIGHT_BITS)
@pytest.mark.parametrize("queries", [1, 20])
def test_every_8_bit_pattern_is_widened_exactly(dtype, queries):
    """With one key, the output is V and the log-sum-exp is the score."""
    patterns = np.arange(256, dtype=np.uint8).view(dtype)
    k = np.zeros((256, 1, 1, 32), dtype)
    k[:, 0, 0, 5] = patterns
    v = np.repeat(patterns, 24).reshape(256, 1, 1, 24)
    options = {"scale": 1, "k_scale": 0.5, "v_scale": 2, "return_lse": True}
    q, exact = np.ones((256, 2, queries, 32), np.float32), patterns.astype(np.float32)
    assert_same(rowmax.attention(q, k, v, **options)[1][:, 1, -1], exact * 0.5)
    assert_same(rowmax.attention(q, np.zeros_like(k), v, **options)[0][:, 1, -1, -1], exact * 2)


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_8_bit_caches(cpu, sizes, dtype):
    q, k, v = qkv(*sizes, kv_dtype=dtype)
    unit = 1 / 32 if dtype == "int8" else 1
    v_scale = unit * normal((1, sizes[1], 1, 1))
    options = {"scale": 1, "k_scale": unit / 6, "return_lse": True}
    expected = reference_attention(q, k, v, v_scale=v_scale.ravel(), **options)
    assert_close(cpu.attention(q, k, v, v_scale=v_scale, **options), expected)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("float8_e4m3fn", np.float16), pytest.param("float8_e4m3fnuz", "float32", marks=pytest.mark.full)],
)
def test_f8_queries(cpu, sizes, dtype, out_dtype):
    assert cpu.check(*qkv(*sizes, dtype), out_dtype=out_dtype, causal="bottom_right").dtype == out_dtype
