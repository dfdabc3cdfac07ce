"""The right side of a matrix product, packed into panels on the stack one block at a time."""

from __future__ import annotations

from dataclasses import dataclass

from rowmax.codegen.cpu.elements import Elements
from rowmax.codegen.cpu.products import RegisterTile
from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.codegen.cpu.vectors import splat, transpose
from rowmax.ir.control import each, when
from rowmax.ir.memory import Pointer
from rowmax.ir.types import itemsize
from rowmax.ir.value import Integer, Value
from rowmax.trace.expr import Expr


@dataclass(frozen=True)
class Span:
    start: Value
    count: Value


class Panels:
    """A block of up to `depth` rows, as f32 from `start` on."""

    def __init__(self, tile: RegisterTile, start: Pointer, depth: int) -> None:
        self.tile = tile
        # The extra line keeps the panels out of each other's cache sets.
        self._stride = depth * tile.columns + CACHE_LINE // 4
        self._start = start

    def at(self, row: Integer, column: Value) -> Pointer:
        width = self.tile.columns
        return self._start + (column // width * self._stride + column % width + row * width)


class Right:
    """A matrix whose element is a load at the indices `down`, which is summed over, and `across`."""

    def __init__(self, elements: Elements, element: Expr, down: Expr, across: Expr, panels: Panels) -> None:
        self._elements, self._panels, self._down, self._across = elements, panels, down, across
        self._by_rows, self._by_columns = (elements.formula(element, along) for along in (across, down))

    def pack(self, rows: Span, columns: Span) -> None:
        tile, panels = self._panels.tile, self._panels
        whole = columns.count - columns.count % tile.columns
        with when(whole < columns.count):
            for row in each(0, rows.count):
                for offset in range(0, tile.columns, tile.lanes):
                    (panels.at(row, whole) + offset).store(splat(0.0, tile.lanes))
        if self._by_columns.is_dense:
            self._pack_transposed(rows, columns)
            return
        for row in each(0, rows.count):
            if not self._by_rows.is_dense:
                self._copy(rows, columns, row, 0)
                continue
            for column in each(0, whole, tile.columns):
                for offset in range(0, tile.columns, tile.lanes):
                    vector = self._read(rows.start + row, columns.start + column + offset, tile.lanes)
                    (panels.at(row, column) + offset).store(vector)
            self._copy(rows, columns, row, whole)

    def _pack_transposed(self, rows: Span, columns: Span) -> None:
        elements, lanes = self._elements, self._elements.lanes
        high, wide = (span.count - span.count % lanes for span in (rows, columns))
        for column in each(0, wide, lanes):
            for row in each(0, high, lanes):
                places = [{self._across: columns.start + column + lane} for lane in range(lanes)]
                points = [elements.at(place, self._down, rows.start + row, lanes) for place in places]
                for lane, vector in enumerate(transpose([point.value(self._by_columns) for point in points])):
                    self._panels.at(row + lane, column).store(vector)
        for row in each(0, rows.count):
            self._copy(rows, columns, row, wide * (row < high).to("int64"))

    def _copy(self, rows: Span, columns: Span, row: Value, first: Integer) -> None:
        """The rest of a row, an element at a time."""
        for column in each(first, columns.count):
            self._panels.at(row, column).store(self._read(rows.start + row, columns.start + column, 0))

    def _read(self, row: Value, column: Value, lanes: int) -> Value:
        return self._elements.at({self._down: row}, self._across, column, lanes).value(self._by_rows)

    def prefetch(self, rows: Span, columns: Span, part: Value, parts: Value) -> None:
        """Ask for one of `parts` parts of a block."""
        formula, outer = self._by_rows, self._down
        if self._by_columns.is_dense:
            formula, outer, rows, columns = self._by_columns, self._across, columns, rows
        if formula.is_dense:
            for row in each(part, rows.count, parts):
                point = self._elements.at({outer: rows.start + row}, formula.along, columns.start)
                start = point.pointer(formula)
                for column in each(0, columns.count, CACHE_LINE // itemsize(start.dtype)):
                    (start + column).prefetch(2)
