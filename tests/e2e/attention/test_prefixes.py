"""Sequences whose page tables start alike."""

import numpy as np
import pytest
from support.arrays import assert_close, normal, qkv
from support.forms import to_pages
from support.variants import everything

import rowmax
from rowmax.testing import reference_attention

PAGE = 16
# Each sequence has its queries, its keys, the sequence whose pages it starts with, and the keys in those.
BATCHES = {
    "one-group": [(1, 330 + b, 0, 320) for b in range(6)],
    "mixed": [
        (150, 400, 1, 304),
        (1, 600, 1, 0),
        (3, 300, 2, 0),
        (0, 400, 1, 400),
        (9, 530, 1, 512),
        (1, 40, 1, 32),
        (2, 290, 2, 288),
        (1, 270, 1, 256),
        (1, 500, 8, 0),
        (1, 600, 1, 600),
        (1, 280, 2, 272),
    ],
    "many-tiles": [(7, 300 + b, 0, 288) for b in range(17)],
    "beside-a-long-chunk": [(700, 700, 0, 0), *[(1, 300 + b, 0, 288) for b in range(5)]],
    "split": [(2, 620, 0, 608), (3, 630, 0, 608)],
    "two-go-further": [(1, 600, 0, 592 if b < 2 else 272) for b in range(7)],
    "many-sequences": [(1, 290 + b % 7, 0 if b % 3 < 2 else 2, 288) for b in range(70)],
    "too-few": [(1, 300, 0, 0), (1, 300, 0, 288), (1, 300, 2, 0)],
}


def sharing(batch, on, kv_heads=2, **types):
    """q, k, v, their pages, and the lengths. The table has room enough for the target to search it."""
    queries, keys, *_ = map(list, zip(*batch, strict=True))
    q, k, v = qkv(len(batch), kv_heads, max(queries), max(keys), on.dtype, **types)
    for b, (_, _, source, shared) in enumerate(batch):
        k[b, :, :shared], v[b, :, :shared] = k[source, :, :shared], v[source, :, :shared]
    *caches, table = to_pages(k, v, keys, PAGE)
    for b, (_, _, source, shared) in enumerate(batch):
        table[b, : -(-shared // PAGE)] = table[source, : -(-shared // PAGE)]
    room = (2**13 if on.target.startswith("cpu") else 2**20) // (len(batch) * kv_heads * PAGE) + 40
    return q, k, v, (*caches, np.pad(table, [(0, 0), (0, room)])), queries, keys


def is_shared(on, q, pages, queries, keys, **options):
    """Whether other ids for the same contents change the order of the sums, and so some bits."""
    *caches, table = pages
    own = [x[table.clip(0, len(x) - 1)[:, :44].ravel()] for x in caches]
    ids = table.copy()
    ids[:, :44] = np.arange(len(table) * 44).reshape(-1, 44)
    packed = np.concatenate([q[b, :, :n].swapaxes(0, 1) for b, n in enumerate(queries)])
    options["cu_seqlens_q"] = np.cumsum([0, *queries])
    first, second = (on.run("paged", packed, *x, keys, **options) for x in (pages, (*own, ids)))
    return not np.array_equal(first, second)


@pytest.mark.quick("cpu", "gpu")
@pytest.mark.parametrize("batch", BATCHES)
def test_groups_of_sharers_in_a_step(on, batch):
    q, k, v, pages, queries, keys = sharing(BATCHES[batch], on, kv_heads=1 if batch == "split" else 2)
    on.check_step(q, k, v, pages, queries, keys, causal="bottom_right")
    assert is_shared(on, q, pages, queries, keys, causal="bottom_right") == (batch != "too-few")


@pytest.mark.full
@pytest.mark.parametrize("window", [None, 520])
def test_every_option_applies_to_the_shared_keys(on, window):
    q, k, v, pages, queries, keys = sharing(BATCHES["mixed"], on, kv_dtype="float8_e4m3fn")
    options = everything(*q.shape[:3], max(keys)) | {"k_scale": [0.5, 1.0], "v_scale": 0.75}
    options["mask"][:, :, :, :400] = 0
    options["mask"][4, 3, 8, 300] = -np.inf
    options["mask"][9, 1, 0, 290] = 1.5
    options["mask_mod"] = lambda b, h, q_idx, kv_idx: (kv_idx < 270 + 20 * b) | ((kv_idx + h) % 3 == 0)
    options |= {"window": (window or 900, None), "dropout_p": 0.25, "seed": 5}
    on.check_step(q, k, v, pages, queries, keys, "shd", **options)


def test_a_nan_in_a_page_reaches_only_the_sequences_that_hold_it(cpu):
    q, k, v, pages, queries, keys = sharing(BATCHES["mixed"], cpu)
    pages[1][pages[2][1, 400 // PAGE], :, 0] = v[[1, 4, 9], :, 400] = np.nan
    cpu.check_step(q, k, v, pages, queries, keys, causal="bottom_right")


@pytest.mark.parametrize("options", [{}, pytest.param({"normalize": False}, marks=pytest.mark.full)])
def test_unpacked_queries_share_too(cpu, options):
    q, k, v, pages, _, keys = sharing(BATCHES["one-group"], cpu)
    q = q * 0.05
    out = cpu.run("paged", q, *pages, keys, **options)
    assert_close(out, reference_attention(q, k, v, kv_lengths=keys, **options))


@pytest.mark.full
def test_v_may_be_a_part_of_k(cpu):
    q, k, keys = normal((3, 16, 1, 576)), normal((3, 1, 300, 576), seed=1), [300, 290, 5]
    k[1, :, :288] = k[0, :, :288]
    pages, _, table = to_pages(k, k, keys, PAGE)
    table[1, :18] = table[0, :18]
    out = rowmax.paged_attention(q, pages, pages[..., :512], np.pad(table, [(0, 0), (0, 200)]), keys)
    assert_close(out, reference_attention(q, k, k[..., :512], kv_lengths=keys))
