"""The arithmetic on a block of scores, for every target. A back end only multiplies matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from rowmax.codegen import vectors
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import WEIGHT
from rowmax.ir.value import Value, maximum, select

Decay = Callable[[Value], Value]
"""A back end's e**-x, for x from 0 up."""


@dataclass(frozen=True)
class Crossed:
    """Adds to each key's row of `target` the tile's rows of `held`, each times its `weight` for that key."""

    weight: Expr
    held: Matrix
    target: Matrix


@dataclass(frozen=True)
class Scatter:
    """Puts a `value` of each score at an `address`. If it `adds`, to an f32, several may share one."""

    value: Expr
    dtype: str
    address: Expr
    adds: bool


@dataclass(frozen=True, kw_only=True)
class Step:
    score: Expr
    """Of SCORE, ROW and KEY."""
    keep: Expr
    """Of ROW and KEY. A score that is not kept has no effect, even if an operand of it is NaN."""
    bias: Expr
    """Of ROW and KEY; added to `score`."""
    crossed: tuple[Crossed, ...] = ()
    scatters: tuple[Scatter, ...] = ()

    @property
    def has_mask(self) -> bool:
        return not (self.keep.is_const(True) and self.bias.is_const(0))

    @property
    def expressions(self) -> list[Expr]:
        return [self.score, self.keep, self.bias]

    def changed(self, change: Callable[[Expr], Expr]) -> Self:
        """With the score changed, and all that follows from it."""
        return replace(self, score=change(self.score))

    def _biased(self, at: KernelEmitter, score: Value) -> Value:
        return score if self.bias.is_const(0) else score + at(self.bias)

    def _kept(self, at: KernelEmitter, exists: Value | None) -> Value:
        if exists is None:
            return at(self.keep)
        return exists if self.keep.is_const(True) else exists & at(self.keep)


@dataclass(frozen=True, kw_only=True)
class SoftmaxStep(Step):
    """The scores, `masked` in a partial block, go through `softmax.attend`, and then through `dropped`."""

    retained: Expr
    """Of ROW and KEY: false for a weight that dropout removes, after it has counted in the row's sum."""
    normalizes: bool = True
    """If not, the weights are `softmax.as_weight` of the scores, and the state has `softmax.no_decay`."""

    @property
    def has_dropout(self) -> bool:
        return not self.retained.is_const(True)

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, self.retained]

    def masked(self, at: KernelEmitter, score: Value, exists: Value | None = None) -> Value:
        """A select, so that an excluded key's NaN is dropped."""
        return select(self._kept(at, exists), self._biased(at, score), -math.inf)

    def dropped(self, at: KernelEmitter, weight: Value) -> Value:
        return select(at(self.retained), weight, 0.0) if self.has_dropout else weight


@dataclass(frozen=True, kw_only=True)
class PointwiseStep(Step):
    """Each score gives terms by itself: functions of PRODUCTS, ROW, KEY and WEIGHT, which is the score."""

    weights: tuple[Expr, ...]
    """For each of the walk's values."""
    total: Expr | None = None
    """Its sum over a row is TOTAL."""

    @property
    def factors(self) -> list[Expr]:
        """The terms that matrices are multiplied by."""
        return list(dict.fromkeys([*self.weights, *(each.weight for each in self.crossed)]))

    @property
    def terms(self) -> list[Expr]:
        total = [] if self.total is None else [self.total]
        return list(dict.fromkeys([*self.factors, *(each.value for each in self.scatters), *total]))

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, *self.terms, *(each.address for each in self.scatters)]

    def changed(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(
            super().changed(change),
            weights=tuple(map(change, self.weights)),
            total=None if self.total is None else change(self.total),
            crossed=tuple(replace(x, weight=change(x.weight)) for x in self.crossed),
            scatters=tuple(replace(x, value=change(x.value)) for x in self.scatters),
        )

    def evaluate(
        self,
        points: Sequence[KernelEmitter],
        lanes: int,
        decay: Decay,
        *,
        is_partial: bool,
        exists: Value | None = None,
    ) -> list[dict[Expr, Value]]:
        """The terms at some vectors of scores, whose emitters know the products. 0 where none is kept."""
        scores = [self._biased(at, at(self.score)) if is_partial else at(self.score) for at in points]
        results = []
        for point, weight in zip(points, self._weigh(points, scores, lanes, decay), strict=True):
            at = point.child({WEIGHT: weight})
            terms = {term: at(term).splat(lanes) for term in self.terms}
            if is_partial:
                keep = self._kept(at, exists)
                terms = {term: select(keep, value, 0.0) for term, value in terms.items()}
            results.append(terms)
        return results

    def _weigh(
        self, points: Sequence[KernelEmitter], scores: list[Value], lanes: int, decay: Decay
    ) -> list[Value]:
        return scores


@dataclass(frozen=True, kw_only=True)
class GradientStep(PointwiseStep):
    """WEIGHT is the weight that the softmax ended with: e**(score - peak)."""

    peak: Expr
    """Of ROW: the maximum that the forward kernel saved."""

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, self.peak]

    def _weigh(
        self, points: Sequence[KernelEmitter], scores: list[Value], lanes: int, decay: Decay
    ) -> list[Value]:
        gaps = [(at(self.peak) - score).splat(lanes) for at, score in zip(points, scores, strict=True)]
        # A score that is summed in another order may round to above the maximum.
        # As one long vector, so that LLVM interleaves the dependent instructions of its parts.
        return vectors.parts(decay(maximum(0.0, vectors.join(gaps))), lanes)
