"""Tile sizes for decoding on a CPU."""

from __future__ import annotations

from rowmax.codegen.matrix import key_bytes
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.ir.memory import F8_FACTORS
from rowmax.ir.types import itemsize, round_up
from rowmax.schedule import ScheduleInputs, Tiling

_STATE_FLOATS, _STATE_ROWS = 16 * 1024, 64
"""Limits to the queries and the sums that a workgroup keeps on the stack for several heads."""


def decode_tilings(shape: ScheduleInputs, lanes: int, registers: int) -> list[Tiling]:
    """The default, and then its neighbours."""
    # With more rows, the prefill schedule wins. On AVX2 its register tile needs a third vector of them.
    rows = 16 if lanes == 8 else 15
    group, streams = shape.group or 2, _streams(shape, lanes, registers)
    panel = group if group in streams else 3 if group % 3 == 0 else 4
    keys = _keys(shape, panel, in_threes=lanes == 8 and panel > 2 and streams[panel] == 4)
    choices = [(keys, panel, streams[panel]), (keys, panel, streams[panel] // 2)]
    choices += [(other, panel, streams[panel]) for other in (16, 32, 64, 128)]
    choices += [(keys, other, streams[other]) for other in streams if 1 < other <= group]
    # For so few heads and so little widening, one query's arithmetic runs far ahead of memory.
    twice = int(group <= {4: 4, 2: 1}.get(itemsize(shape.k_dtype), 0))
    return [
        Tiling(rows, keys, rows, options={"lanes": lanes, "panel": panel, "streams": streams, "twice": twice})
        for keys, panel, streams in dict.fromkeys(choices)
    ]


def state_rows(tiling: Tiling, depth: int, width: int) -> int:
    """The rows that a workgroup has room for, of all its heads together."""
    floats = sum(round_up(size, tiling.options["lanes"]) for size in (depth, width))
    return max(round_up(tiling.rows, tiling.options["panel"]), min(_STATE_FLOATS // floats, _STATE_ROWS))


def most_heads(shape: ScheduleInputs, tiling: Tiling, rows: Expr) -> Expr:
    panel, room = tiling.options["panel"], state_rows(tiling, shape.depth, shape.width)
    return ex.const(room // panel) // ((rows + (panel - 1)) // panel)


def _streams(shape: ScheduleInputs, lanes: int, registers: int) -> dict[int, int]:
    """For each height of a register tile, its most keys. Many rows of K at once slow the prefetchers."""
    if registers > 16 and lanes == 4:  # NEON's four pipes need 16 sums in flight.
        return {1: 8, 2: 8, 3: 4, 4: 4, 5: 4, 7: 2}
    if registers > 16:
        return {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 7: 2}
    # Widening f8 takes registers of its own.
    return {
        1: 8 if itemsize(shape.k_dtype) == 1 else 4,
        2: 4,
        3: 4,
        4: 2 if shape.k_dtype in F8_FACTORS else 4,
    }


def _keys(shape: ScheduleInputs, panel: int, *, in_threes: bool) -> int:
    """A longer block spreads the cost of its softmax, but the next is then fetched from further ahead."""
    row_bytes = sum(key_bytes(shape))
    if in_threes and row_bytes < 2048:
        return 96 if row_bytes <= 512 and panel == 4 else 48
    block_bytes = {1: 16384, 2: 32768, 3: 32768}.get(panel, 65536)
    return min(max(block_bytes // row_bytes // 32 * 32, 32 if row_bytes <= 1024 or panel > 3 else 16), 64)
