"""Tile sizes for a CPU, from its vector registers and the size of a worker's stack."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from rowmax.codegen.cpu.attention import decode, neon, pointwise, prefill
from rowmax.codegen.cpu.attention.decode_schedule import decode_tilings
from rowmax.codegen.cpu.attention.panels import KEY_STEP
from rowmax.codegen.cpu.attention.strips import FEW_ROWS
from rowmax.codegen.cpu.attention.workgroup import Arrays
from rowmax.codegen.cpu.limits import SPILL_BYTES, STACK_BYTES
from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.ir.types import itemsize, round_up
from rowmax.schedule import Schedule, ScheduleInputs, Tiling, WalkInputs


def default_schedule(
    shape: ScheduleInputs, lanes: int, registers: int, cores: int | None, has_bf16_dot: bool = False
) -> Schedule:
    """`cores` is None for a machine that we know nothing more of."""
    best_prefill = next(prefill_tilings(shape, lanes, registers, has_bf16_dot and _may_pair(shape)))
    return Schedule(best_prefill, _decodes(shape, lanes, registers)[0], busy_workgroups(cores), 256)


def busy_workgroups(cores: int | None) -> int:
    return 4 * (cores or 16)


def alternatives(shape: ScheduleInputs, default: Schedule, registers: int) -> list[Schedule]:
    """For each register tile and number of rows the most keys that fit, and the default with fewer."""
    options = default.prefill.options
    lanes, pairs = options["lanes"], bool(options["pairs"])
    ranked = prefill_tilings(shape, lanes, registers, pairs)
    deepest: dict[tuple[int, int], Tiling] = {}
    for tiling in ranked:
        deepest.setdefault((tiling.options["panel"], tiling.rows), tiling)
    smaller = replace(default.prefill, keys=round_up(default.prefill.keys // 2, KEY_STEP))
    unpaired = [next(prefill_tilings(shape, lanes, registers, pairs=False))] if pairs else []
    first, *others = deepest.values()
    prefills, decodes = [first, smaller, *unpaired, *others], _decodes(shape, lanes, registers)
    tried = itertools.zip_longest(prefills, decodes)
    return [replace(default, prefill=a or default.prefill, decode=b or default.decode) for a, b in tried]


def _is_neon(lanes: int, registers: int) -> bool:
    return (lanes, registers) == (neon.LANES, 32)


def _is_bf16(shape: ScheduleInputs) -> bool:
    return shape.q_dtype == shape.k_dtype == shape.v_dtype == "bfloat16"


def _may_pair(shape: ScheduleInputs) -> bool:
    """Pairs round the weights to bf16, and only a softmax keeps the sum of those errors small."""
    return _is_bf16(shape) and shape.normalizes


def prefill_tilings(shape: ScheduleInputs, lanes: int, registers: int, pairs: bool) -> Iterator[Tiling]:
    """Those that fit the stack, best first."""
    tilings = _panel_tilings(lanes, registers, shape.most_rows, pairs, _is_neon(lanes, registers))
    return _fitting(tilings, lambda t: _prefill_arrays(shape, t), CACHE_LINE * shape.loads)


def pointwise_tiling(inputs: WalkInputs, lanes: int, registers: int) -> Tiling:
    """Where the head dims are so long that one vector of rows overflows the stack, vectors are shorter."""
    tilings = [
        t
        for n in (16, 8, 4)
        if n <= lanes
        for t in _panel_tilings(n, registers, inputs.most_rows, False, _is_neon(lanes, registers))
    ]
    spilled = CACHE_LINE * (3 * inputs.loads + inputs.dot)
    return next(_fitting(tilings, lambda t: pointwise.arrays(t, inputs), spilled))


def _fitting(tilings: list[Tiling], arrays: Callable[[Tiling], Arrays], spilled: int) -> Iterator[Tiling]:
    """They leave room for the registers that a mod spills, unless none can."""
    reserved = max(spilled - SPILL_BYTES, 0)
    is_possible = any(_fits(arrays(tiling), reserved) for tiling in tilings)
    return (tiling for tiling in tilings if _fits(arrays(tiling), reserved * is_possible))


def _panel_tilings(
    lanes: int, registers: int, most_rows: int | None, pairs: bool, is_neon: bool
) -> list[Tiling]:
    """By their overhead per multiply-add, least first."""
    tiles = [(3, 4), (2, 4), (1, 8)] if registers <= 16 else [(4, 4), (3, 8), (2, 8), (1, 8)]
    options = {"lanes": lanes, "pairs": int(pairs)}
    if is_neon:  # A key holds a register, and two do so together for the matrix instruction.
        tiles, options["neon"] = [(3, 8) if pairs else (6, 4), (4, 4), (2, 8), (1, 8)], 1
    if most_rows is not None:
        tiles = [tile for tile in tiles if tile[0] * lanes <= round_up(most_rows, lanes)]
    # So few rows wait for memory, and then a short block is fetched closer to its use.
    most_keys = 64 if most_rows is not None and most_rows <= FEW_ROWS else 128
    candidates = [
        Tiling(rows, keys, panel * lanes, options={**options, "panel": panel, "broadcasts": broadcasts})
        for panel, broadcasts in tiles
        for rows in range(panel * lanes, 193, panel * lanes)
        for keys in range(KEY_STEP, most_keys + 1, KEY_STEP)
    ]

    def overhead(tiling: Tiling) -> float:
        # K and V are fetched once per tile of rows, the accumulator once per block of keys, and a
        # register tile loads its sides for each of its area's multiply-adds.
        panel, broadcasts = tiling.options["panel"], tiling.options["broadcasts"]
        loads = (panel + broadcasts) / (panel * broadcasts)
        # NEON's four pipes need 16 sums in flight, so a tile with no more stalls at every delay.
        stalls = 0.03 * (is_neon and panel * broadcasts <= 16)
        return 5 / tiling.filled_rows(most_rows) + 2.5 / tiling.keys + max(loads - 0.6, 0) / 2 + stalls

    return sorted(candidates, key=overhead)


def _decodes(shape: ScheduleInputs, lanes: int, registers: int) -> list[Tiling]:
    """Those that fit the stack, best first."""
    tilings = decode_tilings(shape, lanes, registers)
    return [tiling for tiling in tilings if _fits(decode.arrays(tiling, shape.depth, shape.width))]


def check_schedule(shape: ScheduleInputs, schedule: Schedule) -> None:
    first, second = schedule.prefill, schedule.decode
    sizes = [n for t in (first, second) for n in (t.rows, t.keys, t.row_step, t.options["panel"])]
    sizes += [
        first.options["broadcasts"],
        second.options["streams"],
        schedule.workgroups,
        schedule.split_keys,
    ]
    rules = {
        "all sizes are positive integers": all(type(n) is int and n > 0 for n in sizes),
        "pairs are 0, or 1 for bf16": first.options.get("pairs", 0) in (0, int(_is_bf16(shape))),
        "neon is 0, or 1 with 4 lanes and even broadcasts": first.options.get("neon", 0)
        in (0, int(first.options["lanes"] == neon.LANES and first.options["broadcasts"] in (2, 4, 8))),
        "a workgroup has one thread": first.threads == second.threads == 1,
    }
    if all(rules.values()):
        rules |= {
            "lanes are 4, 8 or 16": {t.options["lanes"] for t in (first, second)} <= {4, 8, 16},
            "prefill rows are whole steps of whole vectors": first.rows % first.row_step == 0
            and first.row_step % first.options["lanes"] == 0,
            f"prefill keys are a multiple of {KEY_STEP}": first.keys % KEY_STEP == 0,
            f"broadcasts divide {KEY_STEP}": KEY_STEP % first.options["broadcasts"] == 0,
            "decode keys are a multiple of 16": second.keys % 16 == 0,
            "streams divide 16": 16 % second.options["streams"] == 0,
            f"the tiles fit {STACK_BYTES} bytes of stack": _fits(_prefill_arrays(shape, first))
            and _fits(decode.arrays(second, shape.depth, shape.width)),
        }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"a CPU schedule needs that {rule}")


def _prefill_arrays(shape: ScheduleInputs, tiling: Tiling) -> Arrays:
    return prefill.arrays(tiling, shape.depth, shape.width, copies_keys=shape.k_dtype != "float32")


def _fits(arrays: Arrays, reserved: int = 0) -> bool:
    sizes = (round_up(itemsize(dtype) * length, CACHE_LINE) for dtype, length in arrays.values())
    return sum(sizes) + reserved <= STACK_BYTES
