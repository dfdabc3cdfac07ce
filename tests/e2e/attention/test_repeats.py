"""A call that comes again skips the checks of its layout. All else must be as in the first."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.arrays import assert_close, assert_same, coin, normal, qkv
from support.forms import pack, to_pages, varlen_reference

import rowmax
from rowmax.api import attention, operation
from rowmax.testing import reference_attention
from rowmax_runtime import devices, invocation
from rowmax_runtime.repeats import shortcuts

LSE = {"return_lse": True}


def learn(*arrays, **options):
    for _ in range(4):
        rowmax.attention(*arrays, **options)


def test_a_repeat_is_not_prepared_again_and_reads_its_own_arrays(monkeypatch):
    learn(*qkv(2, 1, 3, 41), **LSE)
    monkeypatch.delattr(attention, "_described")
    arrays = qkv(2, 1, 3, 41, seed=9)
    first, second = (rowmax.attention(*arrays, **LSE) for _ in range(2))
    assert_close(first, reference_attention(*arrays, **LSE))
    assert not np.shares_memory(first[0], second[0])


def test_arrays_that_were_one_may_differ_later():
    x, arrays = normal((1, 1, 9, 1)), qkv(1, 1, 9, 9, group=1, depth=1, width=1)
    learn(x, x, x, causal=True, **LSE)
    assert_close(
        rowmax.attention(*arrays, causal=True, **LSE), reference_attention(*arrays, causal=True, **LSE)
    )


def test_names_in_any_order():
    for seed in range(4):
        q, k, v = qkv(2, 1, 3, 42, seed=seed)
        assert_close(rowmax.attention(v=v, return_lse=True, q=q, k=k), reference_attention(q, k, v, **LSE))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("mask_type", ["float32", "float64"])
def test_lengths_and_masks_are_read_and_checked_each_time(dtype, mask_type):
    arrays = qkv(2, 1, 3, 43)
    for seed in range(5):
        mask = np.where(coin(43, seed=seed), 0.5, -np.inf).astype(mask_type)
        options = {"mask": mask, "kv_lengths": np.array([43 - seed, 7 * seed], dtype), **LSE}
        assert_close(rowmax.attention(*arrays, **options), reference_attention(*arrays, **options))
    with pytest.raises(rowmax.RowmaxError, match="kv_lengths"):
        rowmax.attention(*arrays, **options | {"kv_lengths": np.array([44, 1], dtype)})


def test_a_view_that_must_be_copied_is_copied_each_time():
    for seed in range(4):
        q, k, v = qkv(2, 1, 3, 44, depth=64, seed=seed)
        q, k = q[..., ::2], k[..., ::-2]
        assert_close(rowmax.attention(q, k, v, **LSE), reference_attention(q, k, v, **LSE))


def test_out_is_filled_each_time():
    for seed in range(4):
        arrays, out = qkv(2, 1, 3, 45, seed=seed), np.empty((2, 2, 3, 24), np.float32)
        assert rowmax.attention(*arrays, out=out, **LSE)[0] is out
        assert_close(out, reference_attention(*arrays))


def test_an_option_that_only_equals_a_right_one_is_refused():
    arrays = qkv(2, 1, 46, 46)
    learn(*arrays, causal="top_left", window=(20, 5), **LSE)
    with pytest.raises(rowmax.RowmaxError, match="window"):
        rowmax.attention(*arrays, causal="top_left", window=(20.0, 5), **LSE)


def test_page_tables_are_read_and_checked_each_time(monkeypatch):
    for seed in range(4):
        (q, k, v), lengths = qkv(2, 1, 1, 300, seed=seed), np.array([300, 290 - seed], np.int32)
        *pages, table = to_pages(k, v, [300, 300], 5)
        result = rowmax.paged_attention(q, *pages, table, lengths, **LSE)
        assert_close(result, reference_attention(q, k, v, kv_lengths=lengths, **LSE))
    monkeypatch.delattr(attention, "_described")
    table[1, 3] = len(pages[0])
    with pytest.raises(rowmax.RowmaxError, match="page_table"):
        rowmax.paged_attention(q, *pages, table, lengths, **LSE)


def test_torch_tensors():
    for seed in range(4):
        arrays = qkv(2, 1, 3, 47, seed=seed)
        q, k, v = map(torch.from_numpy, arrays)
        assert_same(
            tuple(x.numpy() for x in rowmax.attention(q, k, v, **LSE)), rowmax.attention(*arrays, **LSE)
        )
    assert rowmax.attention(q.requires_grad_(), k, v, **LSE)[0].requires_grad


def test_a_call_with_a_mod_is_repeated_on_the_tables_of_each_call(monkeypatch):
    arrays = qkv(2, 1, 3, 48)
    for seed in range(5):
        bias = rowmax.table(normal((48,), seed=seed))
        options = {"score_mod": lambda score, b, h, i, j, bias=bias: score + bias[j], **LSE}
        assert_close(rowmax.attention(*arrays, **options), reference_attention(*arrays, **options))
        if seed == 2:
            monkeypatch.delattr(attention, "_described")


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_recent_call_with_a_mod_is_not_looked_up_and_is_told_from_others(monkeypatch, kind):
    arrays = qkv(2, 1, 3, 48)

    def check(values, sign=1):
        bias = rowmax.table(kind(values))

        def mod(score, b, h, i, j):
            return score + bias[j] if sign > 0 else score - bias[j]

        results = rowmax.attention(*map(kind, arrays), score_mod=mod, **LSE)
        assert_close(tuple(map(np.asarray, results)), reference_attention(*arrays, score_mod=mod, **LSE))

    operation.forget_calls()
    for seed in range(4):
        check(normal((48,), seed=seed))
    with monkeypatch.context() as patch:
        patch.delattr(operation, "_fingerprint")
        check(normal((48,), seed=5))
    check(normal((48,)), sign=-1)
    check(normal((60,)))
    with pytest.raises(rowmax.RowmaxError, match=r"table0 \(`bias`, of shape \(40,\)\)"):
        check(normal((40,)))


def test_a_recent_call_names_the_table_that_it_reads_outside_of():
    arrays, places, bias = qkv(2, 1, 3, 48), np.arange(48), rowmax.table(normal((48,)))
    order = rowmax.table(places)
    options = {"score_mod": lambda score, b, h, i, j: score + bias[order[j]], **LSE}
    learn(*arrays, **options)
    places[7] = 48
    with pytest.raises(rowmax.RowmaxError, match=r"table1 \(`bias`, of shape \(48,\)\)"):
        rowmax.attention(*arrays, **options)


def test_a_table_that_comes_to_need_a_gradient_gets_one():
    (q, k, v), bias = tensors(48), torch.zeros(48)
    options = {"score_mod": lambda score, b, h, i, j: score + bias[j], **LSE}
    learn(q, k, v, **options)
    bias.requires_grad_()
    assert rowmax.attention(q, k, v, **options)[0].requires_grad


def test_out_is_repeated_unless_it_overlaps_an_input_or_is_read_only(monkeypatch):
    q, k, v = qkv(2, 1, 49, 49, group=1, depth=8, width=8)
    expected, out = reference_attention(q, k, v), np.empty_like(q)
    learn(q, k, v, out=out, **LSE)
    overwritten = v.copy()
    rowmax.attention(q, k, overwritten, out=overwritten, **LSE)
    assert_close(overwritten, expected)
    out.flags.writeable = False
    with pytest.raises(rowmax.RowmaxError, match="read-only"):
        rowmax.attention(q, k, v, out=out, **LSE)
    monkeypatch.delattr(attention, "_described")
    assert_close(rowmax.attention(q, k, v, out=np.empty_like(q), **LSE)[0], expected)


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_packed_batch_is_repeated_with_the_offsets_of_each_call(monkeypatch, kind):
    q, k, v = qkv(2, 1, 50, 50)
    for first in range(10, 15):
        lengths, offsets = [first, 50 - first], kind([0, first, 50])
        result = rowmax.varlen_attention(*(pack(x, lengths) for x in (q, k, v)), offsets, offsets)
        assert_close(result, varlen_reference(q, k, v, lengths, lengths))
        if first == 12:
            monkeypatch.delattr(attention, "_described")


def tensors(keys, seed=0):
    return [torch.tensor(x) for x in qkv(2, 1, 3, keys, seed=seed)]


def assert_attends(q, k, v):
    results = rowmax.attention(q, k, v, **LSE)
    expected = reference_attention(*(x.detach().resolve_neg().numpy() for x in (q, k, v)), **LSE)
    assert_close(tuple(x.numpy() for x in results), expected)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_recent_calls_are_not_looked_up(monkeypatch, kind):
    for keys in (51, 52):
        learn(*map(kind, qkv(2, 1, 3, keys)), **LSE)
    monkeypatch.delattr(operation, "_fingerprint")
    for keys in (51, 52, 51):
        arrays = qkv(2, 1, 3, keys, seed=keys)
        results = rowmax.attention(*map(kind, arrays), **LSE)
        assert_close(tuple(map(np.asarray, results)), reference_attention(*arrays, **LSE))


@pytest.mark.parametrize("has_guards", [True, False])
def test_a_tensor_that_is_only_like_the_last_is_told_apart(monkeypatch, has_guards):
    monkeypatch.setattr(shortcuts, "_has_guards", lambda: has_guards)
    operation.forget_calls()
    q, k, v = tensors(53)
    learn(q, k, v, **LSE)
    assert_attends(q._neg_view(), k, v)
    assert_attends(q, k.transpose(0, 2).contiguous().transpose(0, 2), v)
    assert_attends(q, k[:, :, :50], v[:, :, :50])
    with pytest.raises(rowmax.RowmaxError, match="int32"):
        rowmax.attention(q, k, v.int(), **LSE)
    freed = torch.stack([k, k])[1]
    freed.untyped_storage().resize_(0)
    with pytest.raises(rowmax.RowmaxError, match="freed"):
        rowmax.attention(q, freed, v, **LSE)


def test_a_repeat_notices_each_of_torchs_modes(monkeypatch):
    q, k, v = tensors(54)
    parameter = torch.nn.Parameter(q)
    learn(q, k, v, **LSE)
    with torch.no_grad():
        learn(parameter, k, v, **LSE)

    def refuse(*arguments):
        raise LookupError

    monkeypatch.setattr(attention, "_described", refuse)
    with pytest.raises(LookupError):
        rowmax.attention(parameter, k, v, **LSE)
    for mode in (torch.autocast("cpu"), torch.autograd.forward_ad.dual_level()):
        with mode, pytest.raises(LookupError):
            rowmax.attention(q, k, v, **LSE)
    with pytest.raises(LookupError):
        torch.vmap(lambda x: rowmax.attention(q, k, v, **LSE))(q)
    with torch.inference_mode():
        assert rowmax.attention(q, k, v, **LSE)[0].is_inference()
    with torch.profiler.profile() as profile:
        rowmax.attention(q, k, v, **LSE)
    assert "rowmax::attention" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "kind", [list, np.array, torch.tensor, lambda x: np.int32(x[::-1])[::-1], lambda x: _far_apart(x)]
)
def test_lengths_that_change_in_place_are_checked_again(kind):
    arrays, lengths = qkv(2, 1, 3, 55), kind([55, 9])
    learn(*arrays, kv_lengths=lengths, **LSE)
    lengths[1] = 56
    for _ in range(2):
        with pytest.raises(rowmax.RowmaxError, match=r"kv_lengths\[1\] is 56"):
            rowmax.attention(*arrays, kv_lengths=lengths, **LSE)
    lengths[1] = 20
    expected = reference_attention(*arrays, kv_lengths=[55, 20], **LSE)
    assert_close(rowmax.attention(*arrays, kv_lengths=lengths, **LSE), expected)


def _far_apart(values):
    return np.repeat(values, 1 << 15)[:: 1 << 15]


@pytest.mark.parametrize("axis", [0, 3])
def test_appends_are_repeated_unless_their_arrays_overlap(monkeypatch, axis):
    """Along axis 3 the two caches interleave."""
    both = torch.stack([torch.zeros(1, 2, 9, 8)] * 2, axis)
    caches, new = both.unbind(axis), torch.tensor(normal((2, 1, 2, 7, 8)))
    for token in range(7):
        version = both._version
        rowmax.append_kv(*caches, *new[:, :, :, token : token + 1], [token])
        assert both._version > version
        if token == 3:
            with pytest.raises(rowmax.RowmaxError, match="share memory"):
                rowmax.append_kv(caches[0], caches[0], *new[:, :, :, :1], [0])
            monkeypatch.delattr(operation, "run")
    with pytest.raises(rowmax.RowmaxError, match="capacity"):
        rowmax.append_kv(*caches, *new[:, :, :, :1], [9])
    assert torch.equal(torch.stack(caches)[:, :, :, :7], new)
    assert not torch.stack(caches)[:, :, :, 7:].any()


def test_lists_of_arrays_are_repeated(monkeypatch):
    for seed in range(5):
        q, k, v = qkv(2, 1, 3, 56, seed=seed)
        parts = [rowmax.attention(q, k[:, :, n : n + 28], v[:, :, n : n + 28], **LSE) for n in (0, 28)]
        assert_close(rowmax.merge_attention(*zip(*parts, strict=True)), reference_attention(q, k, v, **LSE))
        if seed == 2:
            monkeypatch.delattr(operation, "run")
        if seed == 3:
            monkeypatch.delattr(operation, "_fingerprint")


def test_a_brief_call_takes_its_turn_while_another_is_running(monkeypatch):
    arrays, invoked, invoke = qkv(2, 1, 3, 57), [], invocation.invoke
    learn(*arrays, **LSE)
    monkeypatch.setattr(invocation, "invoke", lambda *given: invoked.append(given) or invoke(*given))
    monkeypatch.setitem(invocation.running, "a session", 0)
    monkeypatch.setattr(devices, "is_capped", False)
    assert_close(rowmax.attention(*arrays, **LSE), reference_attention(*arrays, **LSE))
    assert len(invoked) == 1


def test_threads_may_repeat_one_call_on_different_arrays():
    def work(seed):
        arrays, lengths = qkv(2, 1, 3, 58, seed=seed), [58 - seed, seed]
        expected = rowmax.attention(*arrays, kv_lengths=lengths, **LSE)
        for _ in range(100):
            assert_same(rowmax.attention(*arrays, kv_lengths=lengths, **LSE), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_call_that_is_described_each_time_still_repeats_its_launch(monkeypatch):
    """Its scale becomes an array, which is none of the caller's."""
    caches, new = np.zeros((2, 1, 2, 9, 8), np.int8), np.float32(np.arange(2 * 2 * 6 * 8) % 50)
    new = new.reshape(2, 1, 2, 6, 8)
    for token in range(6):
        scale = 0.5 if token % 2 else 1.0
        options = {"k_scale": np.array(scale), "v_scale": np.array(scale)}
        rowmax.append_kv(*caches, *new[:, :, :, token : token + 1], [token], **options)
        assert_same(caches[:, :, :, token], np.int8(new[:, :, :, token] / scale))
        if token == 4:
            monkeypatch.delattr(operation, "run")


def test_a_brief_call_ends_a_daemon_thread_at_exit(monkeypatch):
    arrays = qkv(2, 1, 3, 57)
    learn(*arrays, **LSE)
    monkeypatch.setattr(invocation, "exiting_thread", 0)
    with pytest.raises(SystemExit):
        rowmax.attention(*arrays, **LSE)
