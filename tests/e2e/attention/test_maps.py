"""Masks that are decided by a map: the results, what is skipped, and what is kept between calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.arrays import assert_close, coin, forbid, guarded, qkv
from support.executors import EMULATED, SCHEDULES, call_of, executor, full
from support.gpus import on_stand_in
from support.masks import morton, same_id, shuffled_ids
from support.training import check_gradients, check_tangents

import rowmax
import rowmax_runtime
from rowmax import lowering, mods
from rowmax.errors import ArgumentError
from rowmax.ir.launch import LAUNCH
from rowmax.ir.value import as_value
from rowmax.passes import recall, survey
from rowmax.target import Target
from rowmax.testing import reference_attention

SMALL = {"depth": 16, "width": 16}
CUDA = EMULATED[0]


@pytest.fixture(params=["cpu", "gpu", *full(*EMULATED, "cuda:sm_90", "cpu:x86-64-v2", *SCHEDULES)])
def on(request):
    return executor(request.param)


def length_for(on):
    """Just long enough to have a map, and no multiple of a cell."""
    return 333 if on.target.startswith("cpu") else 1090


def launches(**options):
    q, k, v = qkv(1, 1, 8, 8)
    with lowering.opened(
        call_of("dense", q, k, v, **options).description, Target.parse("cpu"), "tiled"
    ) as module:
        return [op.get("name") for op in module.find(LAUNCH)]


FLAGS, IDS = rowmax.table(coin(8)), shuffled_ids((8,), 2)


@pytest.mark.parametrize(
    ("options", "has_map"),
    [
        ({"causal": True, "window": (3, 0), "kv_lengths": [8]}, False),
        ({"mask": coin((8, 8))}, False),
        ({"mask": np.zeros((8, 8), np.float32), "causal": True}, False),
        ({"mask_mod": mods.prefix_lm([3])}, False),
        ({"mask_mod": lambda b, h, i, j: (i // 4 == j // 4) | (abs(i - j) < h)}, False),
        ({"mask_mod": lambda b, h, i, j: FLAGS[i] | FLAGS[j]}, False),
        ({"score_mod": lambda score, b, h, i, j: score + (i ^ j)}, False),
        ({"mask_mod": morton}, True),
        ({"mask_mod": lambda b, h, i, j: rowmax.table(coin((2, 2)))[i // 4, j // 4]}, True),
        ({"mask_mod": same_id(IDS)}, True),
        ({"mask_mod": lambda b, h, i, j: i * (i - j) > 9}, True),
        ({"score_mod": lambda score, b, h, i, j: np.where(np.sin(i - j) > 0, score, -np.inf)}, True),
    ],
)
def test_only_masks_that_intervals_leave_in_doubt_have_a_map(options, has_map):
    assert ("survey" in launches(**options)) == has_map


def test_a_morton_order(on):
    n = length_for(on)
    for queries, keys in ((n, n), (n + 70, n - 50), (1, n), (20, 20)):
        on.check(*qkv(1, 1, queries, keys, on.dtype, **SMALL), mask_mod=morton)


def test_tables_that_differ_by_sequence_or_by_head(on):
    n = length_for(on)
    q, k, v = qkv(2, 2, n, n, on.dtype, **SMALL)
    for outer in ((2, q.shape[1]), (1, 1), (2, 1), (1, q.shape[1])):
        on.check(q, k, v, mask_mod=same_id(shuffled_ids((*outer, n), n // 9)))


@pytest.mark.quick("cpu")
def test_packed_and_paged_sequences(on):
    n = length_for(on)
    q, k, v = qkv(4, 1, n, n, on.dtype, **SMALL)
    options = {"causal": "bottom_right", "mask_mod": mods.aligned(morton)}
    for q_lengths, k_lengths in (
        ([n, 0, 1, 77], [n, 9, 200, 300]),
        ([77, 1, 0, n], [n, 9, 200, 300]),
        ([77, 1, 0, n], [300, 200, 0, n]),
    ):
        on.check_varlen(q, k, v, q_lengths, k_lengths, **options)


@pytest.mark.full
def test_lengths_of_a_cache_that_change(on):
    n = length_for(on)
    q, k, v = qkv(2, 1, n, n + 99, on.dtype, **SMALL)
    for lengths in ([n + 99, 0], [n, n + 40], [n + 40, n]):
        on.check_paged(q, k, v, 16, lengths, causal="bottom_right", mask_mod=mods.aligned(morton))


def test_keys_that_no_query_keeps_are_not_read(cpu):
    q, k, v = qkv(1, 1, 200, 1024, **SMALL)
    ids = np.arange(1024).reshape(1, 1, -1) % 2 * 2
    ids[..., 256:896] = 1  # Between the lowest and the highest id of any queries.
    expected = reference_attention(q, k, v, mask_mod=same_id(ids))
    k, v = guarded(k), guarded(v)
    forbid(k[0, 0, 384:768])
    forbid(v[0, 0, 384:768])
    for _ in range(2):
        assert_close(cpu.attention(q, k, v, mask_mod=same_id(ids)), expected)


@pytest.mark.full
def test_a_later_call_takes_the_kept_map(monkeypatch):
    """A kernel that is blind to changes in its table shows it, by a stale result."""
    monkeypatch.setattr(recall, "_copy_table", lambda *_: as_value(False))
    q, k, v = qkv(1, 1, 333, 333, **SMALL)
    ids = np.arange(333) // 64
    call = call_of("dense", q, k, v, mask_mod=same_id(ids))
    kernel = rowmax_runtime.load(lowering.compiled(call.description, Target.parse("cpu")))
    kernel(*call.values)
    ids[:] = 0
    assert not np.allclose(kernel(*call.values), reference_attention(q, k, v), atol=0.01)
    shorter = q[:, :, 1:]
    assert_close(kernel(shorter, *call.values[1:]), reference_attention(shorter, k, v))


def test_a_map_is_never_stale(cpu):
    q, k, v = qkv(2, 2, 333, 333, **SMALL)
    tensor = torch.from_numpy(shuffled_ids((2, 1, 400), 40))
    ids, mask_mod = tensor.numpy(), same_id(tensor)
    cpu.check(q, k, v, mask_mod=mask_mod)
    # A single id makes blocks live that were empty. The last is past the vectors that are compared.
    for place, source in (((0, 0, 0), (0, 0, 300)), ((1, 0, 332), (1, 0, 0)), ((1, 0, 170), (1, 0, 10))):
        ids[place] = ids[source]
        for _ in range(2):
            cpu.check(q, k, v, mask_mod=mask_mod)
    cpu.check(q[:, :, :1], k, v, mask_mod=mask_mod)
    for queries, keys in ((330, 325), (333, 333)):
        cpu.check(q[:, :, :queries], k[:, :, :keys], v[:, :, :keys], mask_mod=mask_mod)
    for view in (
        ids[::-1],
        ids[:, :, :333],
        ids[:, :, 67:],
        ids.reshape(1, 2, 400).repeat(q.shape[1] // 2, 1),
    ):
        cpu.check(q, k, v, mask_mod=same_id(view))


def test_tables_too_large_to_keep(cpu):
    q, k, v = qkv(2, 2, 333, 333, **SMALL)
    ids = np.zeros((1, 1, recall.MOST_TABLE_BYTES // 8 + 1), np.int64)
    for seed in range(2):
        ids[..., :333] = shuffled_ids((333,), 40, seed)
        cpu.check(q, k, v, mask_mod=same_id(ids))


def test_threads_with_masks_of_their_own(cpu):
    q, k, v = qkv(2, 2, 333, 333, **SMALL)
    masks = [same_id(shuffled_ids((1, 1, 333), 40, seed)) for seed in range(3)]
    expected = [cpu.check(q, k, v, mask_mod=mask_mod) for mask_mod in masks]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda mask_mod: cpu.attention(q, k, v, mask_mod=mask_mod), masks * 20))
    np.testing.assert_array_equal(results, expected * 20)


def test_numbers_that_change_and_a_lookup_that_comes_to_count(cpu):
    q, k, v = qkv(1, 1, 333, 333, **SMALL)
    shift, ids = np.array(0.0), rowmax.table(shuffled_ids((400,), 40))

    def score_mod(score, b, h, i, j):
        return np.where(ids[i] == ids[j + rowmax.table(shift)[()].astype(int)], score, -np.inf)

    for shift[()] in (0.0, 60.0, 0.0):
        cpu.check(q, k, v, score_mod=score_mod)
    shift[()] = 70.0
    for _ in range(2):
        with pytest.raises(ArgumentError, match="outside table"):
            cpu.attention(q, k, v, score_mod=score_mod)


@pytest.mark.full
def test_cells_grow_in_a_long_sequence(cpu):
    q, k, v = qkv(1, 1, 70_001, 70_001, **SMALL)
    ids = shuffled_ids((70_001,), 50)
    for _ in range(2):
        out = cpu.attention(q, k, v, mask_mod=same_id(ids))
    rows = np.r_[:40, 35_000:35_040, -40:0]
    assert_close(out[:, :, rows], reference_attention(q[:, :, rows], k, v, mask=ids[rows, None] == ids))


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_a_map_leaves_room_for_many_tables(target):
    on = executor(target)
    n = length_for(on)
    biases = [rowmax.table(np.array([x, 1]) % 2) for x in range(survey._MOST_TABLE_AXES - 1)]
    options = {"score_mod": lambda score, b, h, i, j: score * sum(x[h] for x in biases) / 20}
    check_gradients(
        target, *qkv(1, 1, n, n, on.dtype, **SMALL), mask_mod=same_id(shuffled_ids((n,), n // 3)), **options
    )


@pytest.mark.full
def test_two_attentions_of_static_sizes_in_a_users_module():
    def attention(result, ids):
        return f"""
        {result} = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #scale, #out]>
            ins(%q, %k, %v, %scale : !matrix, !matrix, !matrix, f32) outs(%empty : !matrix) {{
        ^bb0(%score: f32):
          %i = iree_linalg_ext.index 0 : index
          %j = iree_linalg_ext.index 2 : index
          %mine = tensor.extract {ids}[%i] : !ids
          %theirs = tensor.extract {ids}[%j] : !ids
          %is_kept = arith.cmpi eq, %mine, %theirs : i64
          %masked = arith.select %is_kept, %score, %excluded : f32
          iree_linalg_ext.yield %masked : f32
        }} -> !matrix"""

    maps = {"q": "m, d", "k": "j, d", "v": "j, n", "scale": "", "out": "m, n"}
    kernel = rowmax.compile(f"""
    {" ".join(f"#{name} = affine_map<(m, d, j, n) -> ({loops})>" for name, loops in maps.items())}
    !matrix = tensor<300x16xf32>
    !ids = tensor<300xi64>
    func.func @main(%q: !matrix, %k: !matrix, %v: !matrix, %a: !ids, %b: !ids) -> !matrix {{
      %scale = arith.constant 0.25 : f32
      %excluded = arith.constant 0xFF800000 : f32
      %empty = tensor.empty() : !matrix
      {attention("%first", "%a")}
      {attention("%second", "%b")}
      %sum = arith.addf %first, %second : !matrix
      return %sum : !matrix
    }}""")
    assert kernel.mlir("tiled").count('name = "survey"') == 2
    q, k, v = qkv(1, 1, 300, 300, group=1, **SMALL)
    for seeds in ((0, 1), (0, 1), (1, 0), (1, 2)):
        ids = [shuffled_ids((300,), 40, seed) for seed in seeds]
        expected = sum(reference_attention(q, k, v, mask_mod=same_id(x)) for x in ids)
        assert_close(kernel(q[0, 0], k[0, 0], v[0, 0], *ids), expected[0, 0])


@pytest.mark.parametrize("target", ["cpu", *full(CUDA, "rocm:gfx942", "cuda:sm_90")])
def test_gradients(target):
    on = executor(target)
    n = length_for(on)
    check_gradients(target, *qkv(1, 1, n, n + 30, on.dtype, **SMALL), mask_mod=morton)


@pytest.mark.full
def test_tangents():
    check_tangents("cpu", *qkv(1, 1, 333, 300, **SMALL), mask_mod=morton)


@on_stand_in(*full(CUDA, "rocm:gfx942"))
def test_a_queued_call_neither_waits_nor_reads_back(machine):
    arrays, ids = qkv(1, 1, 1030, 1030, "float16", **SMALL), torch.from_numpy(shuffled_ids((1030,), 130))
    operands = list(map(torch.tensor, arrays))
    with machine.torch_tensors():
        rowmax.attention(*operands, mask_mod=same_id(ids))
        before = [machine.variable(name).value for name in ("waits", "host_copies")]
        ids[:130] = ids[-1]
        machine.launches.clear()
        out = rowmax.attention(*operands, mask_mod=same_id(ids))
        assert [machine.variable(name).value for name in ("waits", "host_copies")] == before
        assert "rowmax_survey" in {launch.name for launch in machine.launches}
        machine.launches.clear()
        rowmax.attention(operands[0][:, :, :1], *operands[1:], mask_mod=same_id(ids))
        assert "rowmax_survey" not in {launch.name for launch in machine.launches}
    assert_close(out.numpy(), reference_attention(*arrays, mask_mod=same_id(ids)))
