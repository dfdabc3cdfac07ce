"""Weights that the register tile reads as they lie in their panels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rowmax.codegen.cpu.matmul.elements import Elements
from rowmax.codegen.cpu.matmul.left import Left, in_place, is_read_in_place
from rowmax.codegen.cpu.matmul.linear import MOST_COLUMNS, Finish
from rowmax.codegen.cpu.matmul.lone_row import multiply_row, streamed_panels
from rowmax.codegen.cpu.matmul.products import Ahead, RegisterTile, RowPointers, Span, strided, sum_type
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import SCORE
from rowmax.ir.control import each, when
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.types import itemsize, round_up
from rowmax.ir.value import Integer, Value, as_value, ceil_div, minimum, select

_BLOCKS = {True: (96, 768), False: (48, 288)}
"""Rows, and steps of a pass, by whether x is read in place. The sums and any copy of x fill the stack."""
_STREAM_AHEAD = 1024
"""How many bytes early a lone tile of rows asks for its weights."""

Pass = Callable[[Value, Value, Integer], RowPointers]
"""The rows of the left side for a run, a first step in it, and a number of steps."""


@dataclass(frozen=True)
class Dense:
    """Floats on both sides. A step of the product takes one row of a panel."""

    tile: RegisterTile
    x: Expr
    """A load at ROW and COLUMN."""
    packed: Value
    """[panels, steps, columns]."""
    runs: int | None = None
    """For the patches of a convolution: a row of x is this many equal runs, each of them dense."""

    @property
    def most_rows(self) -> int:
        return _BLOCKS[self._is_in_place][0]

    @property
    def _is_in_place(self) -> bool:
        return self.runs is not None or is_read_in_place(self.x)

    @property
    def _run_steps(self) -> int:
        return (self.packed.type.shape[1] or 0) // (self.runs or 1)

    def product(self, elements: Elements) -> Expr:
        return SCORE

    def _left(self, elements: Elements, span: int) -> Pass:
        if self._is_in_place:
            rows = in_place(elements, self.x)
            return lambda run, start, count: rows(run * self._run_steps + start)
        left = Left(elements, self.x, span)
        return lambda run, start, count: left.rows(start, count)

    def _stream(
        self, elements: Elements, columns: Span, finish: Finish, left: Pass, longest: int, sums: Pointer
    ) -> Span:
        """Finish what a lone row can stream, in passes of `longest` steps. Gives the other columns."""
        tile, steps, weights, zero = self.tile, self._run_steps, Buffer.of(self.packed), as_value(0)
        panels = streamed_panels(elements.count, columns.count // tile.columns)
        for start in each(0, select(panels > 0, steps, 0), longest):

            def panel_at(number: Value, start: Value = start) -> Pointer:
                return weights.at(columns.start // tile.columns + number, start)

            count = minimum(steps - start, longest) if steps % longest else longest
            is_fresh = start.eq(0) if longest < steps else None
            multiply_row(tile, left(zero, start, count)(zero), panel_at, panels, count, sums, is_fresh)
        taken = panels * tile.columns
        for offset in each(0, taken, tile.columns):
            finish.store(sums + offset, Span(zero, as_value(1)), columns.start + offset)
        return Span(columns.start + taken, columns.count - taken)

    def multiply(self, elements: Elements, columns: Span, finish: Finish) -> None:
        tile, steps, (most_rows, longest) = self.tile, self._run_steps, _BLOCKS[self._is_in_place]
        span = steps if steps <= longest else round_up(-(-steps // -(-steps // longest)), 16)
        per_run = -(-steps // span)
        passes = per_run * (self.runs or 1)
        left, weights = self._left(elements, span), Buffer.of(self.packed)
        sums = stack(sum_type(weights.dtype), most_rows * (MOST_COLUMNS if passes > 1 else tile.columns))
        if self.runs is None:
            lone_span = steps if self._is_in_place else min(steps, most_rows * span)
            columns = self._stream(elements, columns, finish, left, lone_span, sums)
        step = tile.columns * itemsize(weights.dtype)
        tiles = ceil_div(elements.count, tile.rows)
        pace = ceil_div(as_value(step), tiles)
        for turn in each(0, passes):
            run, start = turn // per_run, turn % per_run * span
            count = minimum(steps - start, span) if steps % span else span
            rows_of_x, first, is_last = left(run, start, count), run * steps + start, turn.eq(passes - 1)
            for offset in each(0, columns.count, tile.columns):
                column = columns.start + offset
                address = weights.address_of(column // tile.columns) + first * step
                is_end = offset + tile.columns >= columns.count
                again = weights.address_of(columns.start // tile.columns) + (first + count) * step
                following = select(is_end & ~is_last, again, address + weights.strides[0])
                block = sums + (offset * most_rows if passes > 1 else 0)
                for number, rows in tile.cover(elements.count):
                    with when(is_last):
                        finish.prefetch(rows, column)
                    # Each tile of rows asks for its share of the next panel.
                    ahead = select(tiles > 1, following + number * pace * count, address + _STREAM_AHEAD)
                    tile.multiply(
                        rows_of_x,
                        Pointer.at(address, weights.dtype),
                        count,
                        strided(block, tile.columns),
                        rows,
                        is_fresh=turn.eq(0) if passes > 1 else None,
                        ahead=Ahead(ahead, pace),
                    )
                    with when(is_last):
                        finish.store(block, rows, column)
