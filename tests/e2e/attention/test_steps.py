"""An engine's step: packed queries of any lengths over a paged cache."""

import numpy as np
import pytest
from support.arrays import assert_close, coin, qkv
from support.forms import offsets, pack, to_pages, varlen_reference
from support.variants import everything

import rowmax
import rowmax_runtime
from rowmax.errors import ArgumentError

STEPS = {
    "mixed": ([70, 1, 0, 3, 33, 5], [70, 150, 9, 0, 20, 64]),
    "decode": ([1, 1, 1], [150, 1, 65]),
    "split-mixed": ([9, 1], [30, 1100]),
    "no-queries": ([0, 0], [5, 3]),
    "no-keys": ([9, 1], [0, 0]),
}


@pytest.mark.full
@pytest.mark.parametrize("step", STEPS)
def test_an_8_bit_step_with_every_option(on, step):
    queries, keys = STEPS[step]
    q, k, v = qkv(len(keys), 2, max(queries), max(keys), on.dtype, kv_dtype="float8_e4m3fn")
    options = everything(*q.shape[:3], max(keys)) | {"k_scale": [0.5, 1.0], "v_scale": 0.75}
    on.check_step(q, k, v, to_pages(k, v, keys, 5), queries, keys, "shd", **options)


@pytest.mark.full
def test_a_step_with_selected_keys(on):
    queries, keys = STEPS["mixed"]
    q, k, v = qkv(len(keys), 2, max(queries), max(keys), on.dtype)
    lists = np.random.default_rng(0).integers(-1, 19, (len(keys), 2, 18, 6))
    options = {"key_blocks": lists, "block_size": (4, 8), "causal": "bottom_right"}
    on.check_step(q, k, v, to_pages(k, v, keys, 16), queries, keys, **options)


@pytest.mark.full
def test_unpacked_queries_over_pages_with_heads_last(cpu, sizes):
    q, k, v = qkv(*sizes)
    lengths = [sizes[3]] * len(q)
    *caches, table = to_pages(k, v, lengths, 16)
    out = cpu.run("paged", q, *(x.swapaxes(1, 2) for x in caches), table, lengths, page_layout="shd")
    assert_close(out, rowmax.testing.reference_attention(q, k, v))


def test_a_saved_step_takes_trees_and_refuses_bad_offsets():
    queries, keys = [7, 1, 20], [40, 33, 20]
    q, k, v = qkv(3, 2, 20, 40)
    options = {"mask": coin((3, 1, 20, 40)), "causal": "bottom_right"}
    spec = rowmax.AttentionSpec(
        32, value_dim=24, group=2, form="paged", cu_seqlens_q=True, mask="bool", causal="bottom_right"
    )
    kernel = rowmax_runtime.load(rowmax.compile(spec).to_bytes())
    given = pack(q, queries), *to_pages(k, v, keys, 16), keys
    out = kernel(*given, cu_seqlens_q=offsets(queries), mask=options["mask"])
    assert_close(out, varlen_reference(q, k, v, queries, keys, **options))
    for wrong, message in (([0, 8, 7, 28], "never decrease"), ([0, 7, 8, 27], "must end at the number")):
        with pytest.raises(ArgumentError, match=message):
            kernel(*given, cu_seqlens_q=wrong, mask=options["mask"])


def test_mistakes_are_named():
    q, k, v = qkv(2, 2, 3, 8)
    tokens, cache = pack(q, [3, 1]), (*to_pages(k, v, [8, 8], 4), [8, 8])
    for queries, options, message in (
        (tokens, {}, "packed queries need cu_seqlens_q"),
        (q, {"cu_seqlens_q": [0, 3, 4]}, "must have 3 axes: tokens"),
        (tokens, {"cu_seqlens_q": [0, 4]}, "cu_seqlens_q"),
        (tokens, {"cu_seqlens_q": [0, 3, 4], "causal": True}, "ambiguous with 3 queries and 8 keys"),
        (q, {"page_layout": "bshd"}, "page_layout is 'bshd'"),
    ):
        with pytest.raises(ArgumentError, match=message):
            rowmax.paged_attention(queries, *cache, **options)
    with pytest.raises(ArgumentError, match='only for form="paged"'):
        rowmax.AttentionSpec(32, cu_seqlens_q=True)
