"""One row times packed panels, as when a model decodes. The time goes to reading the panels.

Memory delivers several long streams faster than one, so the panels are divided into equal runs, and a step
takes a row of one panel from each run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rowmax.codegen.cpu.matmul.products import RegisterTile
from rowmax.codegen.cpu.microkernel import add_outer, as_rows
from rowmax.codegen.cpu.rows import CACHE_LINE, fold_unrolled
from rowmax.ir.control import each
from rowmax.ir.memory import Pointer
from rowmax.ir.types import itemsize
from rowmax.ir.value import Integer, Value, as_value, select

_STREAMS = 4
_BYTES_AHEAD = 512


def streamed_panels(height: Value, whole_panels: Value) -> Value:
    """How many of the first panels `multiply_row` can take. A register tile takes the others."""
    return select(height.eq(1), whole_panels - whole_panels % _STREAMS, 0)


def multiply_row(
    tile: RegisterTile,
    row: Pointer,
    panel_at: Callable[[Value], Pointer],
    panels: Value,
    depth: Integer,
    sums: Pointer,
    is_fresh: Value | None,
) -> None:
    """`sums = row @ panels`, or `+=` where `is_fresh` is false. `panel_at` takes a panel's number."""
    run = panels // _STREAMS
    for place in each(0, run):
        numbers = [place + stream * run for stream in range(_STREAMS)]
        totals = _sums(tile, row, list(map(panel_at, numbers)), depth)
        tile.store(totals, [sums + number * tile.columns for number in numbers], is_fresh)


def _sums(tile: RegisterTile, row: Pointer, panels: Sequence[Pointer], depth: Integer) -> list[Value]:
    dtype = panels[0].dtype
    step = tile.columns * itemsize(dtype)

    def add(start: Value, count: int, totals: list[Value]) -> list[Value]:
        factors = [(row + start + k).load().splat(tile.lanes) for k in range(count)]
        added: list[Value] = []
        for panel, part in zip(panels, as_rows(totals, tile.vectors), strict=True):
            first = panel + start * tile.columns
            for line in range(0, count * step, CACHE_LINE):
                (first.as_type("int8") + (_BYTES_AHEAD + line)).prefetch()
            for k, factor in enumerate(factors):
                part = add_outer(part, [factor], tile.load(first + k * tile.columns), tile.multiply_add)
            added += part
        return added

    zeros = [tile.zero(dtype)] * (len(panels) * tile.vectors)
    return tile.in_order(fold_unrolled(0, as_value(depth), max(CACHE_LINE // step, 1), zeros, add), dtype)
