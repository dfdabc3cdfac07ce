"""Making a region that a user wrote safe to run: no read out of bounds, and no division that traps."""

from __future__ import annotations

from collections.abc import Iterable

from rowmax.ir.read import Reader
from rowmax.trace import expr as ex
from rowmax.trace.expr import Expr
from rowmax.trace.ranges import INDEX, StaticRanges


def guard(score: Expr, indices: Iterable[Expr], reader: Reader) -> tuple[Expr, list[Expr]]:
    """The score with the guards that it lacks, and the sizes that must not be 0 for those to work.

    As in a mod, an index out of range gives the nearest element. A division by zero divides by one.
    """
    static, sizes = StaticRanges(dict.fromkeys(indices, INDEX)), []

    def in_bounds(index: Expr, size: Expr) -> Expr:
        is_capped = index.op == "min" and index.args[1] is size - 1
        if static[index.args[0] if is_capped else index][0] < 0:
            index, is_capped = ex.maximum(index, 0), False
        if is_capped:
            return index
        sizes.append(size)
        return index if index.is_const(0) else ex.minimum(index, size - 1)

    def rule(expr: Expr) -> Expr:
        if expr.op == "load":
            safe = (in_bounds(i, reader.size(expr.value, axis)) for axis, i in enumerate(expr.args))
            return ex.load(expr.value, *safe)
        if expr.op in ("floordiv", "mod"):
            dividend, divisor = expr.args
            is_guarded = divisor.op == "select" and divisor.args[2].eq(0) in ex.walk(divisor.args[0])
            if static.may_be(divisor, 0) and not (is_guarded and divisor.args[1].is_const(1)):
                return ex.apply(expr.op, dividend, ex.select(divisor.eq(0), 1, divisor))
        return expr

    return ex.rewrite(score, rule), list(dict.fromkeys(sizes))
