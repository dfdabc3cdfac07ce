"""Attention over selected keys. Each block size is one kernel, which serves all sizes."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, coin, forbid, guarded, normal, qkv
from support.executors import executor, full
from support.forms import offsets, pack
from support.training import Training, assert_gradient, check_gradients, check_tangents

import rowmax
from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.testing import reference_attention, reference_weights
from rowmax.testing.reference_training import reference_gradients

GPUS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx942", "rocm:gfx1100")
BLOCK = (40, 6)


def lists_for(q, k, block_size, count, outer=None, seed=0):
    """In any order, with repeats and padding anywhere."""
    lists, blocks = (-(-x.shape[2] // side) for x, side in zip((q, k), block_size, strict=True))
    rng = np.random.default_rng(seed)
    ids = rng.integers(-1, blocks, (*(outer or k.shape[:2]), lists, count), np.int32)
    return {"key_blocks": np.where(rng.random(ids.shape) < 0.1, np.int32(-1), ids), "block_size": block_size}


def by_distance(score, b, h, i, j):
    return score + (i - j) / 512


def causal(k, lengths=None):
    lengths = np.int32([k.shape[2]] * len(k) if lengths is None else lengths)
    return {"causal": "bottom_right", "kv_lengths": lengths, "score_mod": by_distance, "return_lse": True}


@pytest.fixture(params=["cpu", *full(*GPUS, "cpu:x86-64-v3")])
def on(request):
    return executor(request.param)


@pytest.mark.parametrize("count", [0, 1, 9, 200])
def test_blocks(on, sizes, count):
    q, k, v = qkv(*sizes, on.dtype)
    on.check(q, k, v, **lists_for(q, k, BLOCK, count), **causal(k))


@pytest.mark.parametrize("sizes", [(0, 1, 5, 5), (1, 1, 0, 5), (1, 1, 5, 0)])
def test_empty(on, sizes):
    q, k, v = qkv(*sizes, on.dtype)
    on.check(q, k, v, **lists_for(q, k, BLOCK, 3), **causal(k))


@pytest.mark.parametrize("outer", [(1, 1), (3, 1), (1, 2)])
def test_lists_broadcast_and_stop_at_the_filled_length(on, outer):
    q, k, v = qkv(3, 2, 90, 200, on.dtype)
    k[0, :, 101:], v[0, :, 101:] = np.nan, np.nan
    on.check(q, k, v, **lists_for(q, k, BLOCK, 20, outer), **causal(k, [101, 200, 0]))


def test_order_repeats_and_padding_change_no_bit(on):
    q, k, v = qkv(1, 1, 40, 200, on.dtype)
    tidy, messy = np.int32([[[[2, 7, 30, -1, -1, -1]]]]), np.int64([[[[30, -1, 7, 2, 7, 30]]]])
    assert_same(*(on.attention(q, k, v, key_blocks=x, block_size=BLOCK, **causal(k)) for x in (tidy, messy)))


@pytest.mark.parametrize("queries", [1, 40])
def test_other_keys_are_never_read(cpu, queries):
    q, k, v = qkv(1, 1, queries, 6000)
    options = {"key_blocks": [[[[999, 0, 3]]]], "block_size": BLOCK, **causal(k)}
    expected = reference_attention(q, k, v, **options)
    k, v = guarded(k), guarded(v)
    for x in (k, v):
        forbid(x[0, 0, 24:5994])
    assert_close(cpu.attention(q, k, v, **options), expected)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", *full("rocm:gfx942")])
@pytest.mark.parametrize(("queries", "keys"), [(1, 70_000), (19, 300)])
def test_single_keys_in_pages(target, queries, keys):
    on = executor(target)
    q, k, v = qkv(2, 1, queries, keys, on.dtype, depth=16, width=16)
    on.check_paged(q, k, v, 20, [keys, keys // 2], causal="bottom_right", **lists_for(q, k, (1, 1), 700))


@pytest.mark.full
def test_packed_sequences(on):
    q, k, v = qkv(4, 2, 90, 120, on.dtype)
    options = {"causal": "bottom_right", "return_max": True, **lists_for(q, k, BLOCK, 12)}
    on.check_varlen(q, k, v, [90, 1, 0, 45], [120, 77, 5, 30], **options)


def everything(q, k, block_size, outer=None):
    shape, table = (1, q.shape[1], q.shape[2], k.shape[2]), normal(5, seed=6)
    bias = rowmax.table(table)
    return {
        **lists_for(q, k, block_size, 40 // block_size[1] + 2, outer),
        "tables": [table],
        "score_mod": lambda score, b, h, i, j: score + bias[(i + j) % 5],
        "mask": np.where(coin(shape, 0.9), normal(shape, seed=4), -np.inf).astype(np.float32),
        "window": (70, 20),
        "sinks": normal(q.shape[1], seed=5),
        "dropout_p": 0.25,
        "seed": 3,
        "return_lse": True,
    }


@pytest.mark.parametrize("target", ["cpu", *full("cuda:sm_80", "cuda:sm_90", "rocm:gfx942")])
@pytest.mark.parametrize("block_size", [BLOCK, *full((1, 1), (24, 40), (64, 80))])
def test_gradients(target, block_size):
    q, k, v = qkv(2, 1, 90, 110, executor(target).dtype, depth=16, width=16)
    for outer in (None, (1, 1)):
        options = {**lists_for(q, k, block_size, 40 // block_size[1] + 2, outer), **causal(k, [110, 95])}
        check_gradients(target, q, k, v, **options)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_derivatives_with_every_other_option(target):
    q, k, v = qkv(2, 2, 90, 110, executor(target).dtype)
    check_gradients(target, q, k, v, **everything(q, k, (7, 3)))
    check_tangents(target, q, k, v, **everything(q, k, (7, 3)))


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_gradients_of_packed_sequences(target):
    (q, k, v), sides = qkv(3, 1, 90, 110, executor(target).dtype), ([90, 3, 50], [110, 40, 17])
    ids, grad = lists_for(q, k, BLOCK, 9, (1, 1))["key_blocks"], normal((*q.shape[:3], 24), q.dtype, 7)
    tokens = [pack(x, sides[n]) for x, n in ((q, 0), (k, 1), (v, 1))]
    training = Training(target, "varlen", *tokens, *map(offsets, sides), key_blocks=ids, block_size=BLOCK)
    training.forward()
    found, parts = training.backward(pack(grad, sides[0])), []
    for b, (m, n) in enumerate(zip(*sides, strict=True)):
        own = np.where(ids * BLOCK[1] < n, ids, -1)[:, :, : -(-m // BLOCK[0])]
        arrays = [x[b : b + 1, :, :length] for x, length in ((q, m), (k, n), (v, n), (grad, m))]
        parts.append(reference_gradients(*arrays, key_blocks=own, block_size=BLOCK))
    for name in "qkv":
        expected = np.concatenate([part[name][0].swapaxes(0, 1) for part in parts])
        assert_gradient(found[name], expected, q.dtype, name)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_weights_without_a_softmax(target):
    q, k, _ = qkv(2, 1, 50, 110, executor(target).dtype)
    options = {"normalize": False, **lists_for(q, k, (4, 20), 3)}
    assert_close(executor(target).run("weights", q, k, **options), reference_weights(q, k, **options))


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize(
    "sizes", [{}, {"batch": 2, "q_heads": 6, "kv_heads": 2, "q_length": 11, "kv_length": 90}]
)
def test_compiled_ahead_with_a_dynamic_group_or_static_sizes(target, sizes):
    on = executor(target)
    q, k, v = qkv(2, 2, 11, 90, on.dtype, group=3, width=32, kv_dtype="int8")
    options = {"layout": "bshd", "scale": 0.004, "out_dtype": "float32", **lists_for(q, k, (6, 4), 8)}
    spec = rowmax.AttentionSpec(
        32, on.dtype, kv_dtype="int8", v_scale=True, **options | {"key_blocks": True}, **sizes
    )
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    found = on.call(rowmax.compile(spec, target), q, k, v, np.float32([1 / 32]), options["key_blocks"])
    assert_close(found, reference_attention(q, k, v, v_scale=1 / 32, **options), on.dtype)


@pytest.mark.full
def test_only_a_selected_key_can_fault(cpu):
    q, k, v = qkv(1, 1, 50, 100)
    short = rowmax.table(normal(60))
    options = {"score_mod": lambda score, b, h, i, j: score + short[j], "block_size": BLOCK}
    cpu.check(q, k, v, key_blocks=[[[[9, 0], [3, -1]]]], **options)
    with pytest.raises(ArgumentError, match="outside"):
        cpu.attention(q, k, v, key_blocks=[[[[9, 0], [3, 10]]]], **options)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([[[[0, 4]]]], ArgumentError, r"key_blocks\[0, 0, 0, 1\] is 4, but 20 keys make 4 blocks of 6"),
        ([[[[-2]]]], ArgumentError, "or -1 for none"),
        ([[[[0], [1]]]], ArgumentError, "for 5 queries in blocks of 40, its axis 2 must have size 1"),
        ([[0]], ArgumentError, "key_blocks has shape .*; it must have 4 axes"),
        (np.zeros((3, 1, 1, 1), int), ArgumentError, "key_blocks has 3"),
        (
            np.zeros((1, 1, 1, 1)),
            ArgumentTypeError,
            "key_blocks has dtype float64; this kernel needs integers",
        ),
    ],
)
def test_bad_lists(ids, error, message):
    q, k, v = qkv(2, 1, 5, 20)
    with pytest.raises(error, match=message):
        rowmax.attention(q, k, v, key_blocks=ids, block_size=BLOCK, **causal(k))


@pytest.mark.parametrize("size", [(0, 4), (1, 2, 3), "64", (1.5, 2)])
def test_bad_block_sizes(size):
    with pytest.raises(rowmax.RowmaxError, match="block_size"):
        rowmax.attention(*qkv(1, 1, 5, 20), key_blocks=[[[[0]]]], block_size=size)
