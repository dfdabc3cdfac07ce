import ml_dtypes
import numpy as np
import pytest
import torch
from support import ops
from support.arrays import assert_close, guarded, normal
from support.ops import CUDA, ROCM, TARGETS, full

import rowmax

TABLE = np.array([[7, 2, -1, 99], [0, 5, 3, 8]], np.int32)


def inputs(tokens=4, dtype="float32", paged=False, layout="bhsd"):
    def axes(length):
        return (2, 3, length) if layout == "bhsd" else (2, length, 3)

    slots = (9, 3, 5) if paged else axes(20)
    shapes = {
        "k_cache": (*slots, 70),
        "v_cache": (*slots, 9),
        "k": (*axes(tokens), 70),
        "v": (*axes(tokens), 9),
    }
    arrays = {name: guarded(normal(shape, dtype, seed)) for seed, (name, shape) in enumerate(shapes.items())}
    return arrays | {"kv_lengths": np.array([3, 20 - tokens]), "page_table": TABLE if paged else None}


def appended(cache, rows, kv_lengths, page_table, layout="bhsd"):
    cache = cache.copy()
    slots = cache.swapaxes(1, 2) if layout == "bhsd" or page_table is not None else cache
    for b, sequence in enumerate(rows.swapaxes(1, 2) if layout == "bhsd" else rows):
        for at, row in enumerate(sequence, kv_lengths[b]):
            slots[(b, at) if page_table is None else (page_table[b, at // 5], at % 5)] = row
    return cache


def check(target, arrays, layout="bhsd", stored=None):
    place, lengths = (arrays["kv_lengths"], arrays["page_table"], layout), arrays["kv_lengths"].copy()
    expected = {n: appended(arrays[f"{n}_cache"], (stored or arrays)[n], *place) for n in "kv"}
    assert ops.run(target, rowmax.append_kv, arrays, layout=layout) is None
    for name, cache in expected.items():
        assert arrays[f"{name}_cache"].tobytes() == cache.tobytes()
    np.testing.assert_array_equal(arrays["kv_lengths"], lengths)


@pytest.mark.parametrize(
    ("target", "dtype", "paged", "layout"),
    [
        ("cpu", "float32", False, "bhsd"),
        ("cpu", "float32", True, "bhsd"),
        ("cpu", "bfloat16", False, "bshd"),
        ("cpu", "float8_e4m3fnuz", True, "bshd"),
        (CUDA, "float16", True, "bshd"),
        full(ROCM, "int8", False, "bhsd"),
    ],
)
def test_writes_the_new_rows_and_nothing_else(target, dtype, paged, layout):
    for tokens in (0, 1, 7):
        check(target, inputs(tokens, dtype, paged, layout), layout)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e4m3fnuz"])
@pytest.mark.parametrize("target", [TARGETS[0], *map(full, TARGETS[1:])])
def test_quantizes_as_numpy_rounds(target, dtype):
    limits = np.iinfo(dtype) if dtype == "int8" else ml_dtypes.finfo(dtype)
    levels = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
    ties = (levels[1:] + levels[:-1]) / 2
    values = [levels, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), [np.inf, -1e9, -1e-9, np.nan]]
    arrays = inputs(4, dtype) | {"k_scale": 0.5, "v_scale": np.array([0.01, 0.3, 7], np.float32)}
    k, v = np.resize(np.concatenate(values), (2, 3, 4, 70)).astype(np.float32), normal((2, 3, 4, 9))

    def rounded(x):
        x = np.where(np.isnan(x), np.float32(np.nan), np.clip(x, float(limits.min), float(limits.max)))
        return (np.rint(np.nan_to_num(x)) if dtype == "int8" else x).astype(dtype)

    stored = {"k": rounded(k), "v": rounded(v / arrays["v_scale"][:, None, None])}
    check(target, arrays | {"k": np.where(np.isnan(k), np.float32(np.nan), k / 2), "v": v}, stored=stored)


def test_writes_through_views():
    arrays = inputs()
    both = normal((2, 20, 3, 80))
    check(
        "cpu", arrays | {"k_cache": both.swapaxes(1, 2)[..., :70], "v_cache": both.swapaxes(1, 2)[..., 71:]}
    )
    check("cpu", arrays | {"v_cache": normal((2, 3, 20, 18))[..., ::2]})
    check("cpu", arrays | {"k": arrays["k_cache"][:, :, 1:5]})


def test_writes_into_torch_tensors():
    arrays = inputs()
    expected = appended(arrays["k_cache"], arrays["k"], arrays["kv_lengths"], None)
    tensors = [torch.tensor(array) for array in list(arrays.values())[:5]]
    rowmax.append_kv(*tensors)
    np.testing.assert_array_equal(tensors[0].numpy(), expected)


def test_decoding_from_a_cache_matches_prefill():
    q, k, v = (normal((2, 3, 6, width), seed=seed) for seed, width in enumerate((70, 70, 9)))
    caches = [np.full((2, 3, 20, width), np.nan, np.float32) for width in (70, 9)]
    for token in range(6):
        rowmax.append_kv(*caches, k[:, :, token, None], v[:, :, token, None], [token] * 2)
    expected = rowmax.testing.reference_attention(q, k, v)
    assert_close(rowmax.attention(q, *caches, kv_lengths=[6, 6]), expected)


@pytest.mark.parametrize(
    ("paged", "change", "message"),
    [
        (False, {"kv_lengths": [3, 17]}, r"kv_lengths\[1\] is 17; adding 4 would pass the capacity of 20"),
        (False, {"kv_lengths": [-1, 0]}, r"kv_lengths\[0\] is -1"),
        (False, {"kv_lengths": [0]}, "kv_lengths has 1"),
        (True, {"kv_lengths": None}, "kv_lengths is None"),
        (True, {"kv_lengths": [3, 17]}, "capacity of 20"),
        (True, {"kv_lengths": [7, 0]}, r"page_table\[0, 2\] is -1"),
        (True, {"page_table": TABLE + 1}, r"page_table\[1, 3\] is 9"),
        (False, {"v": normal((2, 3, 5, 9))}, "k has 4 tokens but v has 5"),
        (False, {"k": normal((2, 3, 4, 70), "float16")}, "k is float16 but k_cache is float32"),
        (False, {"v_cache": np.broadcast_to(np.float32(0), (2, 3, 20, 9))}, "v_cache is read-only"),
        (False, {"k_scale": 2.0}, "only for float k and v with an 8-bit cache"),
        (False, {"k_cache": np.zeros((2, 3, 20, 70), np.int8)}, "k_scale and v_scale are needed"),
        (False, {"k_cache": np.zeros((2, 3, 20, 70), np.int8), "k_scale": 0, "v_scale": 1}, "k_scale is 0"),
    ],
)
def test_a_refused_call_writes_nothing(paged, change, message):
    arrays = inputs(paged=paged) | change
    before = [arrays[name].tobytes() for name in ("k_cache", "v_cache")]
    with pytest.raises(rowmax.RowmaxError, match=message):
        rowmax.append_kv(**arrays)
    assert [arrays[name].tobytes() for name in ("k_cache", "v_cache")] == before
