"""The variables that the passes and the back ends name alike."""

from typing import NamedTuple

from rowmax.expr.nodes import Expr, Kind, var


class Array(NamedTuple):
    """An argument of the kernel, as the source of a load."""

    name: str
    dtype: str


SCORE = var("score", Kind.F32)
"""A scaled product of a query and a key."""

ACC, PEAK, TOTAL = (var(name, Kind.F32) for name in ("acc", "max", "sum"))
"""The state of the online softmax. PEAK is in the units of the scores."""

PRODUCTS = (SCORE, *(var(f"product{n}", Kind.F32) for n in (1, 2)))
"""A derivative has further products of a row and a key."""
ACCS = (ACC, var("acc1", Kind.F32))
WEIGHT = var("weight", Kind.F32)
"""What a pointwise step makes of a score."""

ROW = var("row")
"""A query row of one sequence and key head. The query heads of a group are consecutive rows."""

KEY = var("key")
COLUMN = var("column")
"""An index along a head dim."""

START = var("start")
"""The first index of a block, along the axis that a tile walks."""

HEAD = var("head")
"""A key head, in a walk that takes several together."""

OFFSET = var("offset")
"""In a traced mod, the position among the keys of the first query."""


def other_axis(axis: Expr) -> Expr:
    """KEY for ROW, and ROW for KEY."""
    return KEY if axis is ROW else ROW
