"""What the two schedules of a softmax share: its state, and the scores in memory."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention.accumulator import Accumulator
from rowmax.codegen.cpu.attention.workgroup import Arrays, Block, Workgroup, arrays_of
from rowmax.codegen.cpu.functions import decay
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.softmax import Scores, Softmax, as_weight, attend, fold, no_decay
from rowmax.codegen.steps import SoftmaxStep
from rowmax.codegen.walk import Walk
from rowmax.expr.dots import DOT, find_dot
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import KEY, PEAK, SCORE, TOTAL
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import loop, when
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, maximum
from rowmax.schedule import Tiling

Combine = Callable[[Value, Value], Value]
Modifier = Callable[[Pointer, Value], Value]
"""Changes a vector of scores in place, given their keys, and returns it."""


def with_common_arrays(floats: Mapping[str, int], tiling: Tiling, rows: int, units: int) -> Arrays:
    """A schedule's own f32 arrays, the state of `units` vectors, and the lists of addresses."""
    state = dict.fromkeys(("peak", "total", "rescale"), units * tiling.options["lanes"])
    return arrays_of({**floats, **state}, {"rows": rows, "k_rows": tiling.keys, "v_rows": tiling.keys})


@dataclass(frozen=True)
class StoredScores:
    """Vectors of scores on the stack, `pitch` floats apart. Each lane is reduced by itself."""

    memory: Pointer
    first: Integer
    end: Integer
    lanes: int
    pitch: int
    unroll: int

    def _fold(self, start: float, combine: Combine, read: Callable[[list[Pointer]], list[Value]]) -> Value:
        def step(index: Value, state: list[Value]) -> list[Value]:
            first = self.memory + index * self.pitch
            values = read([first + i * self.pitch for i in range(self.unroll)])
            return [combine(vectors.tree(combine, values), state[0])]

        return loop(self.first, self.end, self.unroll, [vectors.splat(start, self.lanes)], step)[0]

    def row_max(self) -> Value:
        # A NaN can hide a neighbour from the maximum, but its own weight makes the row NaN regardless.
        return self._fold(LOWEST, maximum, lambda places: [at.load(self.lanes) for at in places])

    def weigh(self, weight: Callable[[Value], Value]) -> Value:
        def replace(places: list[Pointer]) -> list[Value]:
            # As one long vector, so that LLVM interleaves the dependent instructions of its parts.
            scores = vectors.join([at.load(self.lanes) for at in places])
            weights = vectors.parts(weight(scores), self.lanes)
            for at, value in zip(places, weights, strict=True):
                at.store(value)
            return weights

        return self._fold(0.0, operator.add, replace)


class Online(Workgroup):
    """The softmax's state is one vector per `unit` of rows, on the stack."""

    def __init__(self, walk: Walk, step: SoftmaxStep, emit: KernelEmitter, arrays: Arrays) -> None:
        super().__init__(walk, emit, arrays)
        (self.product,), (values,), self.dot = walk.products, walk.values, find_dot(step.score)
        self.softmax = step.changed(self.dot.named) if self.dot else step
        self.q, self.k = self.listed(self.product.held, "rows"), self.listed(self.product.streamed, "k_rows")
        self.v = self.listed(values, "v_rows")
        self.acc = Accumulator(self.stack["acc"], values.columns, self.lanes)
        self.accs = [self.acc]

    @abc.abstractmethod
    def accumulate_all(self, block: Block) -> None:
        """acc = rescale * acc + P V."""

    @abc.abstractmethod
    def weight(self, row: Value, key: Value) -> Pointer: ...

    @abc.abstractmethod
    def of_row(self, name: str, row: Value) -> Value:
        """A row's "peak", "total" or "rescale", in every lane."""

    def final_state(self, row: Value) -> Mapping[Expr, Value]:
        return {PEAK: self.of_row("peak", row), TOTAL: self.of_row("total", row)}

    def reset(self, unit: Value) -> None:
        (self.stack["peak"] + unit * self.lanes).store(vectors.splat(LOWEST, self.lanes))
        (self.stack["total"] + unit * self.lanes).store(vectors.splat(0.0, self.lanes))

    def state(self, unit: Integer) -> Softmax:
        return Softmax(
            *((self.stack[name] + unit * self.lanes).load(self.lanes) for name in ("peak", "total"))
        )

    def advance(self, unit: Value, scores: Scores) -> None:
        """One softmax step. Leaves in "rescale" what the accumulator must be multiplied by."""
        if self.softmax.normalizes:
            state, rescale = attend(self.state(unit), scores, decay)
        else:
            state, rescale = fold(
                self.state(unit), scores.row_max(), lambda _: scores.weigh(as_weight), no_decay
            )
        for name, value in (("peak", state.peak), ("total", state.total), ("rescale", rescale)):
            (self.stack[name] + unit * self.lanes).store(value)

    def modifications(self, block: Block) -> Iterator[bool]:
        """`for is_partial in ...`: each kind of block whose scores need changing, under its own condition."""
        if self.softmax.has_mask:
            with when(block.is_partial):
                yield True
        if self.softmax.score is not SCORE:
            with when(~block.is_partial):
                yield False

    def modifier(
        self, emit: KernelEmitter, is_partial: bool, dot_at: Callable[[Value], Value] | None
    ) -> Modifier:
        """`emit` knows the rows of the scores. If the mod has a dot product, `dot_at` gives that of a key."""
        step = self.softmax
        emit.hoist([step.score, step.keep, step.bias] if is_partial else [step.score], [KEY, SCORE, DOT])

        def modify(scores: Pointer, key: Value) -> Value:
            at = emit.child(
                {KEY: key, SCORE: scores.load(self.lanes)} | ({DOT: dot_at(key)} if dot_at else {})
            )
            value = (step.masked(at, at(step.score)) if is_partial else at(step.score)).splat(self.lanes)
            scores.store(value)
            return value

        return modify

    def dropper(self, emit: KernelEmitter) -> Callable[[Pointer, Value], None]:
        """Applies dropout to a vector of weights in place, given their keys. `emit` knows their rows."""
        emit.hoist([self.softmax.retained], [KEY])
        return lambda at, key: at.store(self.softmax.dropped(emit.child({KEY: key}), at.load(self.lanes)))

    def rescale(self, row: Value) -> None:
        self.acc.scale(row, self.of_row("rescale", row))

    def accumulate(self, block: Block) -> None:
        v = self.v
        for row in self.multiply_kept(
            block, lambda: self.are_finite(v, block.count), lambda: self.accumulate_all(block)
        ):
            self.rescale(row)
            for key in self.kept_keys(block, row):
                self.acc.add(row, self.weight(row, key).load() * (1 / self.v_factor), v, v[key])
