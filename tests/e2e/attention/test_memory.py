"""What a call reads, writes and allocates. A stray read here ends in a page fault."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, coin, forbid, guarded, qkv, sparse, unaligned
from support.forms import offsets, pack, to_pages
from support.variants import everything

import rowmax
from rowmax import mods
from rowmax.api import operation
from rowmax.testing import reference_attention

LSE = {"return_lse": True}
VIEWS = {
    "unaligned": unaligned,
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "reversed-columns": lambda x: x[..., ::-1].copy()[..., ::-1],
    "bshd": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "sliced": lambda x: np.pad(x, 1, constant_values=np.nan)[1:-1, 1:-1, 1:-1, 1:-1],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder()),
    **{f"broadcast-{a}": lambda x, a=a: np.broadcast_to(x.take([0], a), x.shape) for a in range(4)},
}


def allocated(call):
    """The most bytes that a warm call holds beside its results."""
    call()
    tracemalloc.start()
    try:
        results = call()
        return tracemalloc.get_traced_memory()[1] - sum(result.nbytes for result in results)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("view", VIEWS)
def test_views(sizes, view):
    q, k, v = qkv(*sizes)
    mask = np.where(coin((*q.shape[:3], sizes[3])), np.float32(0.5), -np.inf)
    views = [VIEWS[view](x) for x in (q, k, v, mask)]
    copies = [np.array(x, np.float32, order="C") for x in views]
    lengths = unaligned(np.full(2 * len(q), sizes[3] - 1, np.int32))[::-2]
    result = rowmax.attention(*views[:3], mask=views[3], kv_lengths=lengths, **LSE)
    assert_same(result, rowmax.attention(*copies[:3], mask=copies[3], kv_lengths=lengths.copy(), **LSE))


@pytest.mark.parametrize("side", ["before", "after"])
def test_no_access_leaves_its_array(sizes, side):
    q, k, v = qkv(*sizes)
    lengths = np.full(len(q), sizes[3], np.int32)
    ids = rowmax.table(guarded(np.linspace(0.5, 1.5, q.shape[1], dtype=np.float32), side))
    options = everything(*q.shape[:3], sizes[3]) | {"kv_lengths": lengths}
    options["score_mod"] = lambda s, b, h, i, j: s * ids[h] + ((i - j) // 3 % 5 + b) * 0.25
    options |= {"k_scale": np.ones(sizes[1], np.float32), "v_scale": np.ones(1, np.float32)}
    options = {name: guarded(x, side) if isinstance(x, np.ndarray) else x for name, x in options.items()}

    counts = [sizes[2]] * len(q)
    packed = pack(q, counts), pack(k, lengths), pack(v, lengths), offsets(counts), offsets(lengths)
    out = guarded(np.empty((sum(counts), q.shape[1], 24), np.float32), side)
    rowmax.varlen_attention(*(guarded(x, side) for x in packed), out=out, **options)
    assert_close(out, pack(reference_attention(q, k, v, **options)[0], counts))

    k, v = (x.astype("float8_e4m3fn") for x in (k, v))
    result = rowmax.paged_attention(*(guarded(x, side) for x in (q, *to_pages(k, v, lengths, 5))), **options)
    assert_close(result, reference_attention(q, k, v, **options))


def test_out_may_be_a_view_or_an_input(sizes):
    q, k, v = qkv(*sizes)
    expected = rowmax.attention(q, k, v, **LSE)
    for view in ("unaligned", "fortran", "reversed", "bshd", "sliced"):
        out = VIEWS[view](np.zeros_like(expected[0]))
        result = rowmax.attention(q, k, v, out=out, **LSE)
        assert result[0] is out
        assert_same(result, expected)
    assert np.isnan(out.base).sum() == out.base.size - out.size
    assert_same(rowmax.attention(q, k, v, out=q[..., 8:], **LSE), expected)


def test_inputs_are_not_copied_and_masks_not_expanded():
    q, k, v = qkv(2, 2, 256, 2048)
    little = 32 * 1024

    def used(call):
        """Python compiles the code for a kind of repeat once. After that the call is met as a new one."""
        for _ in range(3):
            call()
        operation.forget_calls()
        return allocated(call)

    for view in ("unaligned", "reversed", "bshd", "sliced", "broadcast-0"):
        views = [VIEWS[view](x) for x in (q, k, v)]
        assert used(lambda views=views: rowmax.attention(*views, **LSE)) < little, view
    options = {"kv_lengths": [2048, 5], **LSE}
    for row in (np.zeros(2048, np.float32), np.zeros(512)[:1]):
        for mask in (row, np.broadcast_to(row, (2, 4, 256, 2048))):
            assert used(lambda mask=mask: rowmax.attention(q, k, v, mask=mask, **options)) < little
    pages = to_pages(k, v, [2048, 2048], 16)
    assert used(lambda: [rowmax.paged_attention(q, *pages, [2048, 2048])]) < little


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_the_scores_never_exist_in_memory():
    """They would take 2 GB. This sees what IREE allocates too."""
    script = """if True:
        import re, numpy as np, rowmax
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        q, k, v, out = (np.ones((1, h, 16384, d), "f") for h, d in ((2, 32), (1, 32), (1, 24), (2, 24)))
        rowmax.attention(q[:, :, :512], k, v, return_lse=True)
        before = peak()
        rowmax.attention(q, k, v, return_lse=True, out=out)
        print(peak() - before)"""
    grown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, timeout=300
    ).stdout
    assert int(grown) < 16 * 1024


@pytest.mark.parametrize("queries", [1, 20])
def test_offsets_past_32_bits(queries):
    q, k, v = qkv(2, 1, queries, 32)
    expected = reference_attention(q, k, v, kv_lengths=[32, 32], **LSE)
    k_cache, v_cache = (sparse((2, 1, 2**26, x.shape[3]), np.float32) for x in (k, v))
    k_cache[:, :, -32:], v_cache[:, :, -32:] = k, v
    assert_close(rowmax.attention(q, k_cache[:, :, -32:], v_cache[:, :, -32:], **LSE), expected)

    spread = np.s_[:, :, :: 2**21]
    k_cache[spread], v_cache[spread] = k, v
    out = sparse((2, 2, 2**25, 24), np.float32)[:, :, :: 2**20][:, :, :queries]
    assert_close(rowmax.attention(q, k_cache[spread], v_cache[spread], out=out, **LSE), expected)

    pages = [cache.reshape(-1, 1, 16, cache.shape[3]) for cache in (k_cache, v_cache)]
    table = np.array([[2**22 - 2, 2**22 - 1], [2**23 - 2, 2**23 - 1]])
    assert_close(rowmax.paged_attention(q, *pages, table, [32, 32]), expected[0])


KEYS = np.arange(4096)
MIDDLE = (KEYS < 1000) | (KEYS >= 3000)
SKIPPED = {
    "causal": {"causal": "top_left", "window": (20, 5), "mask": np.array(True), **LSE},
    "window": {"causal": "bottom_right", "window": (256, 0)},
    "kv_lengths": {"kv_lengths": [900], "mask": np.float32(0), **LSE},
    "additive mask": {"kv_lengths": [4096], "mask": np.where(MIDDLE, np.float32(0), -np.inf), **LSE},
    "boolean mask": {"mask": MIDDLE},
    "mask_mod": {"mask_mod": lambda b, h, i, j: (j < 4) | (abs(i + 3500 - j) // 100 < 2)},
    "documents": {"mask_mod": mods.document_mask(np.arange(200) // 100 + 3, KEYS // 1000)},
}


@pytest.mark.parametrize("variant", SKIPPED)
@pytest.mark.parametrize("queries", [1, 200])
def test_empty_blocks_are_never_read(variant, queries):
    q, k, v = qkv(1, 1, queries, 4096)
    expected = reference_attention(q, k, v, **SKIPPED[variant])
    k, v = guarded(k), guarded(v)
    forbid(k[0, 0, 1300:2700])
    forbid(v[0, 0, 1300:2700])
    assert_close(rowmax.attention(q, k, v, **SKIPPED[variant]), expected)
