"""Finding the dot product of a query's row of one table and a key's row of another, as in MLA's rotary part.

A trace spells it out element by element. As a whole it is a matrix product, and so are its gradients.
"""

from __future__ import annotations

from dataclasses import dataclass

from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr, Kind
from rowmax.expr.variables import COLUMN, KEY, ROW

DOT = ex.var("dot of rows", Kind.F32)
"""What stands for one that is worked out as a whole."""

_SHORTEST = 8
"""Fewer terms cost less one by one."""

_Term = tuple[Expr, Expr]
"""The load that depends on ROW, and the one that depends on KEY."""


@dataclass(frozen=True)
class Dot:
    root: Expr
    """The sum."""
    first: _Term
    """Each further term has the next element of both rows."""
    length: int

    def named(self, expr: Expr) -> Expr:
        """With DOT in its place."""
        return ex.substitute(expr, {self.root: DOT})

    def start(self, axis: Expr) -> Expr:
        """The load of the first element of the row that depends on ROW, or on KEY."""
        return self.first[axis is KEY]

    def indices(self, axis: Expr) -> tuple[Expr, ...]:
        """Of the element COLUMN of that row."""
        *leading, first = self.start(axis).args
        return (*leading, COLUMN + first)


def find_dot(expr: Expr) -> Dot | None:
    """The longest one."""
    sums: dict[Expr, list[_Term]] = {}
    for node in ex.walk(expr):
        if term := _term(node):
            sums[node] = [term]
        elif node.op == "add" and all(x in sums for x in node.args):
            left, right = (sums[x] for x in node.args)
            if set(left).isdisjoint(right):
                sums[node] = left + right
    for root in sorted(sums, key=lambda node: -len(sums[node])):
        terms = sorted(sums[root], key=lambda term: term[0].args[-1].value)
        if len(terms) >= _SHORTEST and all(_follows(terms[0], term, n) for n, term in enumerate(terms)):
            return Dot(root, terms[0], len(terms))
    return None


def _term(node: Expr) -> _Term | None:
    if node.op != "mul" or node.kind is not Kind.F32:
        return None
    if not all(x.op == "load" and x.args and x.args[-1].op == "const" for x in node.args):
        return None
    by_axes = {(ex.depends(x, ROW), ex.depends(x, KEY)): x for x in node.args}
    is_term = by_axes.keys() == {(True, False), (False, True)}
    return (by_axes[True, False], by_axes[False, True]) if is_term else None


def _follows(first: _Term, term: _Term, distance: int) -> bool:
    return all(
        (x.value, x.args[:-1], x.args[-1].value) == (y.value, y.args[:-1], y.args[-1].value - distance)
        for x, y in zip(first, term, strict=True)
    )
