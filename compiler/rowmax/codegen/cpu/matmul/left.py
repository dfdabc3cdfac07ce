"""The left side of a matrix product, as the rows of f32 that a register tile reads."""

from __future__ import annotations

from collections.abc import Callable

from rowmax.codegen.cpu.matmul.elements import PLACE, Elements
from rowmax.codegen.cpu.matmul.products import RowPointers, strided
from rowmax.expr.nodes import Expr, depends
from rowmax.expr.variables import COLUMN
from rowmax.ir.control import each
from rowmax.ir.memory import stack
from rowmax.ir.value import Integer


def is_read_in_place(element: Expr) -> bool:
    """Whether an element, a load at ROW and COLUMN, lies in a dense row of f32."""
    others, last = element.args[:-1], element.args[-1:]
    return (
        element.value.dtype == "float32" and last == (COLUMN,) and not any(depends(i, COLUMN) for i in others)
    )


def in_place(elements: Elements, element: Expr) -> Callable[[Integer], RowPointers]:
    """The rows from any column on, where they lie."""
    formula = elements.formula(element, COLUMN)
    return lambda start: lambda place: elements.at({PLACE: place}, COLUMN, start).place_of(formula)


class Left:
    """Dense f32 is read where it lies. Anything else is copied to the stack, `span` columns at a time."""

    def __init__(self, elements: Elements, element: Expr, span: int) -> None:
        self._elements, self._formula, self._span = elements, elements.formula(element, COLUMN), span
        self._in_place = in_place(elements, element)
        self._copy = None if is_read_in_place(element) else stack("float32", elements.capacity * span)

    def rows(self, start: Integer, count: Integer) -> RowPointers:
        """The rows from the column `start` on, good for `count` columns.

        That is at most `span`, but a lone row may take the room of all.
        """
        elements, formula, copy = self._elements, self._formula, self._copy
        if copy is None:
            return self._in_place(start)
        for place in each(0, elements.count):
            for offset, lanes in elements.spans(count, vectors=formula.is_dense):
                point = elements.at({PLACE: place}, COLUMN, start + offset, lanes)
                (copy + (place * self._span + offset)).store(point.value(formula))
        return strided(copy, self._span)
