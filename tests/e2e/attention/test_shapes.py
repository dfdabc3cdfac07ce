"""Element types, head counts and head dims, and random lengths and masks on a few kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import coin, guarded, normal, qkv
from support.executors import Executor, executor, full
from support.variants import everything

PATHS = [(2, 2, 37, 101), (2, 1, 1, 70), (1, 1, 1, 700), (1, 1, 2, 5)]
"""Batch, key heads, queries and keys."""

QUICK = [("float32", 1, 1, 1), ("float16", 3, 7, 33), ("bfloat16", 8, 80, 80), ("float32", 1, 576, 576)]
SWEEP = [
    (dtype, group, depth, width)
    for dtype, group in (("float32", 4), ("float16", 1), ("bfloat16", 7))
    for depth, width in (
        (3, 2),
        (17, 129),
        (64, 64),
        (128, 128),
        (192, 128),
        (256, 256),
        (576, 512),
        (1, 575),
    )
]


def check_every_path(on, dtype, group, depth, width):
    for sizes in PATHS:
        arrays = qkv(*sizes, dtype, group=group, depth=depth, width=width)
        for side in ("after", "before"):
            on.check(*(guarded(x, side) for x in arrays), causal="bottom_right", return_lse=True)


@pytest.mark.parametrize("kind", [*QUICK, *full(*SWEEP)], ids=str)
def test_types_groups_and_head_dims(cpu, kind):
    check_every_path(cpu, *kind)


@pytest.mark.quick("schedule")
@pytest.mark.parametrize("kind", [("float16", 3, 7, 33), *full(QUICK[0], *QUICK[2:])], ids=str)
@pytest.mark.parametrize("name", ["cpu:x86-64-v2", "cpu:x86-64-v3", "avx512-schedule", "neon-schedule"])
def test_other_vector_widths(name, kind):
    check_every_path(executor(name), *kind)


@pytest.mark.parametrize("kind", [QUICK[2], *full(*QUICK[:2], QUICK[3])], ids=str)
@pytest.mark.parametrize("name", ["gpu", *full("cuda:sm_80", "rocm:gfx942", "rocm:gfx1100")])
def test_head_dims_on_gpus(name, kind):
    check_every_path(executor(name), *kind)


@pytest.mark.quick("avx512")
@pytest.mark.parametrize("name", ["cpu:x86-64-v2", "avx512-schedule", *full("neon-schedule")])
def test_every_option_at_other_vector_widths(name, sizes):
    q, k, v = qkv(*sizes)
    executor(name).check(q, k, v, kv_lengths=[sizes[3] - 3] * len(q), **everything(*q.shape[:3], sizes[3]))


@pytest.mark.parametrize(
    ("group", "dim"),
    [(1, 64), (4, 128), *[pytest.param(3, d, marks=pytest.mark.full) for d in (80, 96, 256)]],
)
@pytest.mark.parametrize("name", ["cpu", *full("cpu:x86-64-v3", "avx512-schedule", "neon-schedule")])
def test_every_tail_of_rows_and_of_keys(name, group, dim):
    """A tail has a register tile of its own, and a short last block changes what is prefetched."""
    on = executor(name)
    for length in range(17, 270, 5):
        for queries in (length, 1 + length // 3):
            arrays = qkv(1, 2, queries, length, group=group, depth=dim, width=dim)
            on.check(*arrays, causal="bottom_right", return_lse=True)


def test_no_heads(cpu):
    cpu.check(*qkv(2, 0, 5, 9, depth=1, width=1), causal="bottom_right", return_lse=True)


def test_long_rows_stay_accurate(cpu):
    for queries in (1, 8):
        q, k, v = qkv(1, 1, queries, 200_000)
        cpu.check(q, k, v + 3, return_lse=True)


lengths = st.one_of(st.integers(0, 20), st.integers(0, 210))
key_lengths = st.one_of(lengths, st.integers(500, 1300))
seeds = st.integers(0, 2**16)


@settings(max_examples=80)
@given(st.integers(1, 3), st.integers(1, 3), lengths, key_lengths, seeds)
def test_random_sizes(batch, kv_heads, queries, keys, seed):
    Executor().check(*qkv(batch, kv_heads, queries, keys, seed=seed), return_lse=True)


@settings(max_examples=120)
@given(st.integers(1, 2), lengths, key_lengths, st.lists(st.booleans(), min_size=4, max_size=4), seeds)
def test_random_blocky_masks(batch, queries, keys, is_broadcast, seed):
    """Runs of equal entries make empty, full and partial blocks, with edges anywhere."""
    rng, (q, k, v) = np.random.default_rng(seed), qkv(batch, 1, queries, keys, seed=seed)
    shape = [1 if one else n for one, n in zip(is_broadcast, (*q.shape[:3], keys), strict=True)]
    rows, columns = (np.cumsum(rng.random(n) < rng.choice([0.005, 0.03, 0.5])) % 9 for n in shape[2:])
    kinds = rng.choice(np.float32([0, 0, -np.inf, -np.inf, 1.5]), (*shape[:2], 9, 9))
    mask = guarded(kinds[:, :, rows][:, :, :, columns])
    cpu, filled = Executor(), rng.integers(0, keys + 1, batch)
    cpu.check(q, k, v, mask=mask, kv_lengths=filled, return_lse=True)
    cpu.check(q, k, v, mask=guarded(mask == 0), causal="top_left", window=(20, 5), return_lse=True)


@settings(max_examples=40)
@given(st.lists(st.tuples(lengths, key_lengths), min_size=1, max_size=4), seeds)
def test_random_batches_in_every_form(sequences, seed):
    queries, keys = map(list, zip(*sequences, strict=True))
    cpu, batch = Executor(), len(keys)
    q, k, v = qkv(batch, 1, max(queries), max(keys), seed=seed)
    options = everything(batch, 2, max(queries), max(keys))
    options["mask"] = np.where(coin(max(keys), seed=seed), normal(max(keys)), -np.inf)
    cpu.check(q, k, v, kv_lengths=keys, **options)
    options |= {"k_scale": 0.5, "v_scale": 2.0}
    cpu.check_varlen(q, k, v, queries, keys, kv_lengths=keys, **options)
    cpu.check_paged(q, *(x.astype("float8_e4m3fn") for x in (k, v)), 5, keys, **options)
