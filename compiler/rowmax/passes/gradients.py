"""The derivatives of an attention as walks, derived from its expressions.

The results do not depend on the maximum that the softmax subtracts, so that counts as a constant. With
`w = exp(score - max)` the state is then `acc = sum(w * v)` and `total = sum(w)`, and the output is `acc`
times a factor that has no column. Where there is no softmax, `w` is the score itself.

The weights are the output where V is the identity, so their formulas are the same with no product by V.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rowmax.expr import dots
from rowmax.expr import nodes as ex
from rowmax.expr.derivative import NotDifferentiableError, derivative, gradients, plus, tangent, times
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import (
    ACC,
    ACCS,
    COLUMN,
    KEY,
    PEAK,
    PRODUCTS,
    ROW,
    SCORE,
    TOTAL,
    WEIGHT,
    other_axis,
)
from rowmax.ir.value import Value
from rowmax.passes.readers.problem import AttentionProblem, Output
from rowmax.passes.readers.views import Access
from rowmax.passes.walks import PointwiseWalk, Product, Sum, Write

_ZERO, _ONE = ex.const(0.0), ex.const(1.0)
_CHANGE = ex.var("change of total", ex.Kind.F32)

DOT = ex.var("dot", ex.Kind.F32)
"""A row of the output times that of its gradient."""


@dataclass(frozen=True)
class Forward:
    """An attention, and what its forward kernel saved."""

    problem: AttentionProblem
    out: Output
    lse: Output
    saved_out: Value
    peak: Value
    total: Value
    of_weights: bool = False
    """Whether the weights take the place of the output."""

    @property
    def out_shape(self) -> tuple[Expr, ...]:
        return (
            (*self.lse.destination.shape, self.problem.keys)
            if self.of_weights
            else self.out.destination.shape
        )

    def like_out(self, tensor: Value) -> Access:
        return Access(
            tensor, (*self.lse.destination.indices, KEY) if self.of_weights else self.out.destination.indices
        )

    def of_element(self, tensor: Value) -> Expr:
        return ex.load(tensor, *self.like_out(tensor).indices)

    def of_row(self, tensor: Value) -> Expr:
        return ex.load(tensor, *self.lse.destination.indices)

    @property
    def state(self) -> dict[Expr, Expr]:
        return {PEAK: self.of_row(self.peak), TOTAL: self.of_row(self.total)}

    @property
    def logit(self) -> Expr:
        return plus(self.problem.score, self.problem.bias)

    @property
    def factor(self) -> Expr:
        """Of PEAK and TOTAL: what the accumulator is multiplied by."""
        if not _is_multiple(self.out.value) or ex.depends(self.out.value, COLUMN):
            raise NotDifferentiableError(
                "an output that is not the accumulator times one factor for each row"
            )
        return ex.substitute(self.out.value, {ACC: _ONE})

    def relative_change(self, seeds: Mapping[Expr, Expr]) -> Expr:
        """That of the factor. Times the saved output, it is the change that the factor makes."""
        change = tangent(self.factor, seeds)
        return change if change.is_const(0) else ex.select(self.factor.eq(0.0), 0.0, change / self.factor)

    def peak_of(self, saved: Expr) -> Expr | None:
        """For a walk, whose step needs the maximum only to redo a softmax."""
        return saved if self.problem.shape.normalizes else None

    @property
    def weight(self) -> Expr:
        """`w`, from a step's WEIGHT."""
        return WEIGHT if self.problem.shape.normalizes else ex.select(WEIGHT.eq(-math.inf), 0.0, WEIGHT)

    @property
    def slope(self) -> Expr:
        """That of `w` along the score."""
        return WEIGHT if self.problem.shape.normalizes else ex.select(WEIGHT.eq(-math.inf), _ZERO, _ONE)

    def retained(self, weight: Expr) -> Expr:
        return ex.select(self.problem.retained, weight, 0.0)


def _is_multiple(value: Expr) -> bool:
    """Whether it is ACC times something else."""
    having = [arg for arg in value.args if ex.depends(arg, ACC)]
    is_linear = value.op == "mul" or (value.op == "div" and having == [value.args[0]])
    return value is ACC or (is_linear and len(having) == 1 and _is_multiple(having[0]))


def loads_of(tensors: Sequence[Value], *exprs: Expr) -> list[Expr]:
    return [expr for expr in ex.walk(*exprs) if expr.op == "load" and expr.value in tensors]


def place_of(load: Expr) -> Access:
    return Access(load.value, load.args)


class Backward:
    """`inputs` are the tensors whose gradients are wanted: Q, and any of K, V and those looked up."""

    def __init__(self, forward: Forward, cotangents: Sequence[Value], inputs: Sequence[Value]) -> None:
        self.forward, self._inputs = forward, inputs
        self.grad_out = forward.like_out(cotangents[0])
        grad_lse = forward.of_row(cotangents[1]) if len(cotangents) > 1 else _ZERO
        is_empty = TOTAL.eq(0.0)

        def gradient(leaf: Expr) -> Expr:
            through_out = times(ex.select(is_empty, 0.0, DOT), forward.relative_change({leaf: _ONE}))
            return plus(through_out, times(grad_lse, derivative(forward.lse.value, leaf)))

        self.row_loads = loads_of(inputs, forward.out.value, forward.lse.value)
        """What the results read after the walk, such as a sink."""
        values = [
            PEAK,
            forward.factor,
            ex.select(is_empty, 0.0, gradient(TOTAL)),
            *map(gradient, self.row_loads),
        ]
        self.statistics = [ex.substitute(value, forward.state) for value in values]
        """For each row, as functions of DOT: three that the walks need, then the gradients of `row_loads`."""

    def walks(self, statistics: Sequence[Expr], *, crosses: bool) -> list[PointwiseWalk]:
        """`statistics` load those of ROW. If the target `crosses`, the walk over keys is the only one."""
        forward, problem, (peak, factor, grad_total) = self.forward, self.forward.problem, statistics[:3]
        depth, width, scale = problem.shape.depth, problem.shape.width, problem.scale
        probability = forward.retained(forward.weight * factor)
        grad_weight = forward.of_element(self.grad_out.tensor) if forward.of_weights else PRODUCTS[1]
        grad_logit = forward.retained(forward.slope * factor) * grad_weight + forward.slope * grad_total
        grad_score = times(grad_logit, derivative(problem.score, SCORE))
        scatters, by_dot = self._lookups(grad_logit, _plain_dot(forward) if crosses else None)
        # Where sums end in a store, the scale is applied there, since a weight may be rounded to 16 bits.
        grad_score, late = (grad_score * scale, _ONE) if crosses else (grad_score, scale)
        by_key = [
            (Sum(grad_score, problem.q, depth), problem.k, late),
            (Sum(probability, self.grad_out, width), problem.v, _ONE),
        ]
        products = [
            Product(problem.q, problem.k, depth, scale),
            Product(self.grad_out, problem.v, width, _ONE),
        ]
        if forward.of_weights:
            del by_key[1], products[1]
        by_key = [entry for entry in by_key if entry[1].tensor in self._inputs]
        over_keys = PointwiseWalk(
            products=products,
            peak=forward.peak_of(peak),
            sums=[Sum(grad_score, problem.k, depth), *(part for part, _ in by_dot[ROW])],
            stores=[Write(ACC * late, problem.q, depth)],
            additions=[Write(ACCS[1], place, part.columns) for part, place in by_dot[ROW]],
            crossed=[*((part, place) for part, place, _ in by_key if crosses), *by_dot[KEY]],
            scatters=[write for write in scatters if not write.value.is_const(0)],
            adds=True,
        )
        over_rows = PointwiseWalk(
            outer=KEY,
            products=[Product(p.streamed, p.held, p.columns, p.scale) for p in products],
            peak=forward.peak_of(peak),
            sums=[part for part, _, _ in by_key],
            stores=[
                Write(acc * x, place, part.columns)
                for acc, (part, place, x) in zip(ACCS, by_key, strict=False)
            ],
        )
        return [over_keys, over_rows] if by_key and not crosses else [over_keys]

    def _lookups(
        self, grad_logit: Expr, dot: dots.Dot | None
    ) -> tuple[list[Write], dict[Expr, list[tuple[Sum, Access]]]]:
        """The gradient of each element that is looked up, and by its axis that of each row of the `dot`."""
        logit, roots = self.forward.logit, [dot.root] if dot else []
        loads = loads_of(self._inputs, dot.named(logit) if dot else logit)
        found = gradients(logit, [*loads, *roots], grad_logit)
        by_dot: dict[Expr, list[tuple[Sum, Access]]] = {ROW: [], KEY: []}
        if dot and not found[-1].is_const(0):
            rows = {axis: Access(dot.start(axis).value, dot.indices(axis)) for axis in by_dot}
            for axis, place in rows.items():
                if place.tensor in self._inputs:
                    by_dot[axis].append((Sum(found[-1], rows[other_axis(axis)], dot.length), place))
        return list(map(Write, found, map(place_of, loads))), by_dot


def _plain_dot(forward: Forward) -> dots.Dot | None:
    """The score's dot product, unless a select takes it: an arm that is not taken has no say, even if NaN."""
    if (dot := dots.find_dot(forward.problem.score)) is None:
        return None
    steps = ex.walk(dot.named(forward.logit))
    return None if any(x.op == "select" and ex.depends(x, dots.DOT) for x in steps) else dot


class Tangent:
    """`tangents` has that of each input. A walk's `results` stand for the tensors that it writes."""

    def __init__(self, forward: Forward, tangents: Mapping[Value, Value]) -> None:
        self._forward, problem = forward, forward.problem
        q, k, v = problem.q, problem.k, problem.v
        dq, dk, self._dv = (
            Access(tangents[x.tensor], x.indices) if x.tensor in tangents else None for x in (q, k, v)
        )
        pairs = ((q, k), (dq, k), (q, dk))
        self._products = [Product(a, b, problem.shape.depth, problem.scale) for a, b in pairs if a and b]
        loads = loads_of(list(tangents), forward.logit, forward.out.value, forward.lse.value)
        seeds = {load: ex.load(tangents[load.value], *load.args) for load in loads}
        of_score = functools.reduce(plus, PRODUCTS[1 : len(self._products)], _ZERO)
        self._change = times(forward.slope, tangent(forward.logit, {SCORE: of_score, **seeds}))
        self._seeds = {**seeds, TOTAL: _CHANGE}

    def walk(self, results: Sequence[Value]) -> PointwiseWalk:
        """Gives the tangents of the output and perhaps of the log-sum-exp.

        In place of that of the weights it gives each row's change of sum, which `weights_walk` needs.
        """
        forward, problem = self._forward, self._forward.problem
        sums = [Sum(forward.retained(self._change), problem.v, problem.shape.width)]
        if forward.of_weights:
            first = Write(TOTAL, Access(results[0], forward.lse.destination.indices))
        else:
            sums += [Sum(forward.retained(forward.weight), self._dv, problem.shape.width)] if self._dv else []
            out = self._of_out(ACCS[0] + ACCS[1] if self._dv else ACC, TOTAL)
            first = Write(out, forward.like_out(results[0]), forward.out.columns)
        lse = ex.substitute(tangent(forward.lse.value, self._seeds), {**forward.state, _CHANGE: TOTAL})
        return PointwiseWalk(
            products=self._products,
            peak=forward.peak_of(forward.state[PEAK]),
            sums=sums,
            total=self._change,
            stores=[first, *(Write(lse, Access(x, forward.lse.destination.indices)) for x in results[1:])],
        )

    def weights_walk(self, changes: Value, result: Value) -> PointwiseWalk:
        forward = self._forward
        value = self._of_out(forward.retained(self._change), forward.of_row(changes))
        return _storing_walk(forward, self._products, value, result)

    def _of_out(self, change_of_acc: Expr, change_of_total: Expr) -> Expr:
        forward = self._forward
        of_factor = times(forward.relative_change(self._seeds), forward.of_element(forward.saved_out))
        value = forward.factor * change_of_acc + of_factor
        return ex.substitute(value, {**forward.state, _CHANGE: change_of_total})


def weights_walk(forward: Forward, result: Value) -> PointwiseWalk:
    problem = forward.problem
    value = forward.retained(forward.weight * ex.substitute(forward.factor, forward.state))
    return _storing_walk(
        forward, [Product(problem.q, problem.k, problem.shape.depth, problem.scale)], value, result
    )


def _storing_walk(forward: Forward, products: Sequence[Product], value: Expr, result: Value) -> PointwiseWalk:
    """It leaves the elements of the blocks that it skips as they were."""
    return PointwiseWalk(
        products=products,
        peak=forward.peak_of(forward.state[PEAK]),
        sums=[],
        stores=[],
        scatters=[Write(value, forward.like_out(result))],
    )
