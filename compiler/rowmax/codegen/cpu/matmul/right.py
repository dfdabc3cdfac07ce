"""The right side of a matrix product, in panels: packed beforehand, or on the stack a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rowmax.codegen.cpu.matmul.elements import Elements
from rowmax.codegen.cpu.matmul.lone_row import multiply_row, streamed_panels
from rowmax.codegen.cpu.matmul.products import Ahead, RegisterTile, RowPointers, Span, shifted
from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.codegen.cpu.transposes import transpose
from rowmax.codegen.vectors import splat
from rowmax.expr.nodes import Expr
from rowmax.ir.control import each, when
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import Pointer
from rowmax.ir.types import itemsize
from rowmax.ir.value import Integer, Value, as_value, ceil_div, select

_ROWS_AHEAD = 8
"""Packing asks for a row this early. A block's rows are too short for the hardware to see a stream."""


class Panels:
    """A block of up to `depth` rows, as f32 from `start` on."""

    def __init__(self, tile: RegisterTile, start: Pointer, depth: int) -> None:
        self.tile = tile
        self._start, self._stride = start, self.size(tile, depth, tile.columns)

    @staticmethod
    def size(tile: RegisterTile, depth: int, columns: int) -> int:
        """In elements. An extra line after each panel keeps them out of each other's cache sets."""
        return (depth * tile.columns + CACHE_LINE // 4) * (columns // tile.columns)

    def at(self, row: Integer, column: Value) -> Pointer:
        width = self.tile.columns
        return self._start + (column // width * self._stride + column % width + row * width)


class Right:
    """A matrix whose element is a load at the indices `down`, which is summed over, and `across`."""

    def __init__(self, elements: Elements, element: Expr, down: Expr, across: Expr, panels: Panels) -> None:
        self.elements, self.panels, self._down, self._across = elements, panels, down, across
        self.tile = panels.tile
        self._by_rows, self._by_columns = (elements.formula(element, along) for along in (across, down))
        self.is_transposed = self._by_columns.is_dense
        self.is_dense = self.is_transposed or self._by_rows.is_dense
        self._per_line = CACHE_LINE // itemsize(element.value.dtype)

    def along_row(self, row: Value, column: Value, lanes: int) -> Value:
        return self.elements.at({self._down: row}, self._across, column, lanes).value(self._by_rows)

    def along_column(self, row: Value, column: Value, lanes: int) -> Value:
        return self.elements.at({self._across: column}, self._down, row, lanes).value(self._by_columns)

    def prefetch_at(self, row: Value, column: Value, level: int = 2) -> None:
        self.elements.at({self._down: row}, self._across, column).place_of(self._by_rows).prefetch(level)

    def pack(self, rows: Span, columns: Span) -> None:
        tile, panels = self.panels.tile, self.panels
        whole = columns.count - columns.count % tile.columns
        with when(whole < columns.count):
            for row in each(0, rows.count):
                for offset in range(0, tile.columns, tile.lanes):
                    (panels.at(row, whole) + offset).store(splat(0.0, tile.lanes))
        if self.is_transposed:
            self._pack_transposed(rows, columns)
            return
        for row in each(0, rows.count):
            if not self._by_rows.is_dense:
                self._copy(rows, columns, row, 0)
                continue
            for column in each(0, whole, tile.columns):
                for line in range(0, tile.columns, self._per_line):
                    self.prefetch_at(rows.start + row + _ROWS_AHEAD, columns.start + column + line, 1)
                for offset in range(0, tile.columns, tile.lanes):
                    vector = self.along_row(rows.start + row, columns.start + column + offset, tile.lanes)
                    (panels.at(row, column) + offset).store(vector)
            self._copy(rows, columns, row, whole)

    def _pack_transposed(self, rows: Span, columns: Span) -> None:
        lanes = self.elements.lanes
        high, wide = (span.count - span.count % lanes for span in (rows, columns))
        for column in each(0, wide, lanes):
            for row in each(0, high, lanes):
                square = [
                    self.along_column(rows.start + row, columns.start + column + n, lanes)
                    for n in range(lanes)
                ]
                for n, vector in enumerate(transpose(square)):
                    self.panels.at(row + n, column).store(vector)
        for row in each(0, rows.count):
            self._copy(rows, columns, row, wide * (row < high).to("int64"))

    def _copy(self, rows: Span, columns: Span, row: Value, first: Integer) -> None:
        """The rest of a row, an element at a time."""
        for column in each(first, columns.count):
            self.panels.at(row, column).store(self.along_row(rows.start + row, columns.start + column, 0))

    def prefetch(self, rows: Span, columns: Span, part: Value, parts: Value) -> None:
        """Ask for one of `parts` parts of a block."""
        if not self.is_dense:
            return
        outer, inner = (columns, rows) if self.is_transposed else (rows, columns)
        for line in each(outer.start + part, outer.start + outer.count, parts):
            for offset in each(inner.start, inner.start + inner.count, self._per_line):
                self.prefetch_at(*((offset, line) if self.is_transposed else (line, offset)))


@dataclass(frozen=True)
class Packed:
    """A matrix that comes as [panels, rows, columns], and is read where it lies."""

    tile: RegisterTile
    buffer: Buffer

    def address(self, row: Value, column: Value) -> Value:
        return self.buffer.address_of(column // self.tile.columns, row)


Following = Sequence[tuple[Value, "Block"]]
"""The blocks that may come next, each with its condition."""
_Visit = Callable[[Value, Value], tuple[Pointer, Ahead | None]]
"""For the numbers of a tile of rows and of a panel: where that panel is, and what to ask for meanwhile."""


@dataclass(frozen=True)
class Block:
    """Part of a right side. Unless that comes packed, it is no more than the panels on the stack hold."""

    matrix: Right | Packed
    rows: Span
    columns: Span

    def multiply(
        self,
        height: Value,
        left: RowPointers,
        sums: RowPointers,
        is_fresh: Value | None,
        following: Following,
        done: Callable[[Span], None] | None = None,
    ) -> None:
        """Multiply `height` rows by the block, as `RegisterTile.multiply` does.

        Meanwhile, ask for the block that follows. `done` gets each tile of rows.
        """
        matrix, tile = self.matrix, self.matrix.tile
        count, tiles = ceil_div(self.columns.count, tile.columns), ceil_div(height, tile.rows)
        first: Integer = 0
        if isinstance(matrix, Packed):
            visit = self._in_place(matrix, following, tiles, count)
            first = self._stream(matrix, height, count, left, sums, is_fresh)
        else:
            visit = self._on_stack(matrix, following, tiles, count)
        for number, rows in tile.cover(height):
            for panel in each(first, count):
                at, ahead = visit(number, panel)
                totals = shifted(sums, panel * tile.columns)
                tile.multiply(left, at, self.rows.count, totals, rows, is_fresh=is_fresh, ahead=ahead)
            if done:
                done(rows)

    def _stream(
        self,
        matrix: Packed,
        height: Value,
        count: Value,
        left: RowPointers,
        sums: RowPointers,
        is_fresh: Value | None,
    ) -> Value:
        """Multiply what a lone row can stream, and give the number of the first panel that is left."""

        def panel_at(number: Value) -> Pointer:
            column = self.columns.start + number * matrix.tile.columns
            return Pointer.at(matrix.address(self.rows.start, column), matrix.buffer.dtype)

        panels, zero = streamed_panels(height, count), as_value(0)
        multiply_row(matrix.tile, left(zero), panel_at, panels, self.rows.count, sums(zero), is_fresh)
        return panels

    def _on_stack(self, matrix: Right, following: Following, tiles: Value, count: Value) -> _Visit:
        matrix.pack(self.rows, self.columns)

        def visit(number: Value, panel: Value) -> tuple[Pointer, None]:
            for condition, block in following:
                assert isinstance(block.matrix, Right)
                with when(condition):
                    block.matrix.prefetch(block.rows, block.columns, number * count + panel, tiles * count)
            return matrix.panels.at(0, panel * matrix.tile.columns), None

        return visit

    def _in_place(self, matrix: Packed, following: Following, tiles: Value, count: Value) -> _Visit:
        """Each visit asks for a share of the next block. A lone tile of rows asks for its next panel."""
        dtype, stride = matrix.buffer.dtype, matrix.buffer.strides[0]
        start = matrix.address(self.rows.start, self.columns.start)
        pace = ceil_div(as_value(matrix.tile.columns * itemsize(dtype)), tiles)
        wanted, apart = start + stride, stride
        for condition, block in following:
            assert isinstance(block.matrix, Packed)
            is_next = condition & (tiles > 1)
            wanted = select(is_next, block.matrix.address(block.rows.start, block.columns.start), wanted)
            apart = select(is_next, block.matrix.buffer.strides[0], apart)

        def visit(number: Value, panel: Value) -> tuple[Pointer, Ahead]:
            # The shares go through a panel from end to end, since memory is faster in long runs.
            turn = number * count + panel
            share = wanted + turn // tiles * apart + turn % tiles * pace * self.rows.count
            return Pointer.at(start + panel * stride, dtype), Ahead(share, pace)

        return visit
