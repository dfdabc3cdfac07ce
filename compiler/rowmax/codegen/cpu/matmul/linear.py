"""The kernel of a matrix product with packed weights.

A workgroup has a block of rows, which stays in L2, and some panels of the weights, which stream past it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rowmax.codegen.cpu.matmul.elements import PLACE, Elements
from rowmax.codegen.cpu.matmul.products import RegisterTile, Span, cores_of, share
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr, Kind
from rowmax.expr.variables import COLUMN, SCORE
from rowmax.ir.control import each, when
from rowmax.ir.launch import launch
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, ceil_div, maximum, minimum, select
from rowmax.target import Target

SUMS = {"float32": SCORE, "int32": ex.var("sum", Kind.I32)}
"""What the register tile has summed, by its type."""

MOST_COLUMNS = 256
"""Of a workgroup."""
_WORKGROUPS_PER_CORE = 2, 12
"""The least and the most. With more, a core that falls behind holds up the others less."""
_ROWS_PER_WORKGROUP = 16
"""A workgroup waits for its first panel, so a core gets another one only for this many more rows."""
_EVEN_PANELS = 16
"""With this many panels for each core, one more on some makes no difference."""


class Factors(Protocol):
    """Both sides of a product, with the loops that suit their types."""

    @property
    def most_rows(self) -> int:
        """Of a workgroup."""

    def product(self, elements: Elements) -> Expr:
        """An element of the product, from one of SUMS."""

    def multiply(self, elements: Elements, columns: Span, finish: Finish) -> None:
        """Hand the sums of the workgroup's rows and these columns to `finish`, a panel at a time."""


class Finish:
    """Turns sums into elements of the result."""

    def __init__(self, elements: Elements, value: Expr, out: Expr, width: int, panel_width: int) -> None:
        self._elements, self._width, self._panel_width = elements, width, panel_width
        self._value, self._destination = (elements.formula(expr, COLUMN) for expr in (value, out))

    def prefetch(self, rows: Span, column: Value) -> None:
        for place in each(rows.start, rows.start + rows.count):
            for line in range(0, self._panel_width, 16):
                point = self._elements.at({PLACE: place}, COLUMN, column + line)
                point.prefetch(self._value)
                point.prefetch(self._destination)

    def store(self, sums: Pointer, rows: Span, column: Value) -> None:
        """`sums` has a row as wide as a panel for each of the workgroup's rows."""
        is_whole = column + self._panel_width <= self._width
        with when(is_whole):
            self._store(sums, rows, column, self._panel_width)
        if rest := self._width % self._panel_width:
            with when(~is_whole):
                self._store(sums, rows, column, rest)

    def _store(self, sums: Pointer, rows: Span, column: Value, count: Integer) -> None:
        for place in each(rows.start, rows.start + rows.count):
            for offset, lanes in self._elements.spans(count):
                total = (sums + (place * self._panel_width + offset)).load(lanes)
                bindings = {PLACE: place, SUMS[sums.dtype]: total}
                point = self._elements.at(bindings, COLUMN, column + offset, lanes)
                point.place_of(self._destination).store(point.value(self._value))


@dataclass(frozen=True)
class Linear:
    target: Target
    factors: Factors
    width: int
    epilogue: Callable[[Expr], Expr]
    """From an element of the product, that of the result. It may use ROW and COLUMN."""

    def launch(self, rows: Value, out: Value, indices: Sequence[Expr]) -> Value:
        """Fill `out`, whose element for ROW and COLUMN is at `indices`."""
        tile, most_rows, cores = RegisterTile.of(self.target), self.factors.most_rows, cores_of(self.target)
        # A block is whole tiles of rows.
        blocks, panels = ceil_div(rows, most_rows - most_rows % tile.rows), -(-self.width // tile.columns)
        if panels % cores and panels < _EVEN_PANELS * cores:
            # Too few panels to share evenly, so the cores share the rows, if each gets a few tiles.
            blocks = select(rows >= 2 * tile.rows * cores, ceil_div(blocks, cores) * cores, blocks)
        # A multiple of the cores, so that none waits at the end of a short product.
        least, most = _WORKGROUPS_PER_CORE
        wanted = minimum(maximum(rows // _ROWS_PER_WORKGROUP, least), most) * cores
        groups = maximum(-(-self.width // MOST_COLUMNS), ceil_div(wanted, maximum(blocks, 1)))
        groups = select(blocks < 4 * cores, ceil_div(groups, cores) * cores, groups)
        groups = minimum(groups, panels)
        with launch("linear", blocks * groups, [out]) as kernel:
            # The larger of the two operands is read from memory once.
            number, is_tall = kernel.workgroup, rows > self.width
            block = select(is_tall, number // groups, number % blocks)
            group = select(is_tall, number % groups, number // blocks)
            elements = Elements(share(rows, blocks, block, tile.rows), most_rows, tile.lanes)
            value, place = self.epilogue(self.factors.product(elements)), ex.load(kernel.outputs[0], *indices)
            finish = Finish(elements, value, place, self.width, tile.columns)
            columns = share(self.width, groups, group, tile.columns)
            self.factors.multiply(elements, columns, finish)
        return kernel.results[0]
