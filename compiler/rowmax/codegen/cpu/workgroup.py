"""What the two CPU schedules share: the stack, the loop over blocks, and the scores in memory."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rowmax.codegen.cpu import vectors
from rowmax.codegen.cpu.lookahead import Lookahead
from rowmax.codegen.cpu.rows import Rows, locate
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.keyloop import KeyLoop, Store
from rowmax.codegen.softmax import Scores, Softmax, attend, masked
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import branch, each, loop, when
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.value import Integer, Value, as_value, maximum, minimum
from rowmax.schedule import Tiling
from rowmax.trace.variables import COLUMN, KEY, ROW, SCORE, START

Combine = Callable[[Value, Value], Value]
Arrays = Mapping[str, tuple[str, int]]
"""The element type and the length of each array on the stack."""


def with_common_arrays(floats: Mapping[str, int], tiling: Tiling, rows: int, units: int) -> Arrays:
    """A schedule's own f32 arrays, the state of `units` vectors, and the lists of addresses."""
    state = dict.fromkeys(("peak", "total", "rescale"), units * tiling.options["lanes"])
    lists = {"rows": rows, "k_rows": tiling.keys, "v_rows": tiling.keys, "next_rows": 2 * tiling.keys + 1}
    return {
        **{name: ("float32", length) for name, length in {**floats, **state}.items()},
        **{name: ("int64", length) for name, length in lists.items()},
    }


@dataclass(frozen=True)
class Block:
    emit: KernelEmitter
    start: Value
    count: Value
    is_partial: Value


@dataclass(frozen=True)
class StoredScores:
    """Consecutive vectors of scores on the stack. Each lane is reduced by itself."""

    memory: Pointer
    first: Integer
    end: Integer
    lanes: int
    unroll: int

    def _fold(self, start: float, combine: Combine, read: Callable[[Pointer, int], Value]) -> Value:
        """Vectors are read several as one, so that LLVM interleaves their dependent instructions."""

        def step(index: Value, state: list[Value]) -> list[Value]:
            values = read(self.memory + index * self.lanes, self.unroll * self.lanes)
            return [combine(vectors.tree(combine, vectors.pieces(values, self.lanes)), state[0])]

        return loop(self.first, self.end, self.unroll, [vectors.splat(start, self.lanes)], step)[0]

    def row_max(self) -> Value:
        # A NaN can hide a neighbour from the maximum, but its own weight makes the row NaN regardless.
        return self._fold(LOWEST, maximum, Pointer.load)

    def weigh(self, weight: Callable[[Value], Value]) -> Value:
        def replace(at: Pointer, count: int) -> Value:
            value = weight(at.load(count))
            at.store(value)
            return value

        return self._fold(0.0, operator.add, replace)


class Workgroup(abc.ABC):
    """Emits one workgroup. The softmax's state is one vector per `unit` of rows, on the stack."""

    def __init__(self, loop: KeyLoop, emit: KernelEmitter, arrays: Arrays) -> None:
        self.loop, self.emit, self.lanes = loop, emit, loop.tiling.options["lanes"]
        self.stack = {name: stack(dtype, length) for name, (dtype, length) in arrays.items()}
        self.first_row, self.rows = emit(loop.first_row), emit(loop.rows)
        self.k = Rows(loop.k, emit, self.stack["k_rows"], self.lanes)
        self.v = Rows(loop.v, emit, self.stack["v_rows"], self.lanes)
        self.lookahead = Lookahead(loop, self.stack["next_rows"])
        self.has_mask = not (loop.keep.is_const(True) and loop.bias.is_const(0))

    @abc.abstractmethod
    def begin(self, q: Rows) -> None:
        """Load and scale the queries, and reset the state."""

    @abc.abstractmethod
    def step(self, block: Block) -> None: ...

    @abc.abstractmethod
    def write(self, store: Store, out: Rows) -> None: ...

    def run(self) -> None:
        loop, emit = self.loop, self.emit
        self.begin(self._rows(Rows(loop.q, emit, self.stack["rows"], self.lanes)))
        emit.hoist(loop.expressions, [START, ROW, KEY, COLUMN, SCORE])
        self.end_key = emit(loop.end_key)
        for start in each(emit(loop.first_key), self.end_key, loop.tiling.keys):
            at_block = emit.child({START: start})
            with when(at_block(loop.is_live)):
                count = minimum(self.end_key - start, loop.tiling.keys)
                self.step(Block(at_block, start, count, at_block(loop.is_partial)))
        for store in loop.stores:
            with when(emit(store.condition)):
                self.write(
                    store, self._rows(Rows(store.matrix, emit.child(), self.stack["rows"], self.lanes))
                )

    def _rows(self, rows: Rows) -> Rows:
        locate(self.emit, ROW, self.first_row, self.rows, self.padded_rows(), rows)
        return rows

    @abc.abstractmethod
    def padded_rows(self) -> Value: ...

    def reset(self, unit: Value) -> None:
        (self.stack["peak"] + unit * self.lanes).store(vectors.splat(LOWEST, self.lanes))
        (self.stack["total"] + unit * self.lanes).store(vectors.splat(0.0, self.lanes))

    def state(self, unit: Integer) -> Softmax:
        return Softmax(
            *((self.stack[name] + unit * self.lanes).load(self.lanes) for name in ("peak", "total"))
        )

    def advance(self, unit: Value, scores: Scores) -> None:
        """One softmax step. Leaves in "rescale" what the accumulator must be multiplied by."""
        state, rescale = attend(self.state(unit), scores, vectors.exp2)
        for name, value in (("peak", state.peak), ("total", state.total), ("rescale", rescale)):
            (self.stack[name] + unit * self.lanes).store(value)

    def modifications(self, block: Block) -> Iterator[bool]:
        """`for is_partial in ...`: each kind of block whose scores need changing, under its own condition."""
        if self.has_mask:
            with when(block.is_partial):
                yield True
        if self.loop.score is not SCORE:
            with when(~block.is_partial):
                yield False

    def accumulations(self, block: Block, values_are_finite: Callable[[], Value]) -> Iterator[bool]:
        """`for is_careful in ...`: the ways to multiply by V, each under its own condition.

        The careful one skips excluded keys one by one, as 0 times a NaN would reach rows that exclude it.
        """
        if not self.has_mask:
            yield False
            return
        (is_plain,) = branch(block.is_partial, [as_value(True)], lambda: [values_are_finite()])
        with when(is_plain):
            yield False
        with when(~is_plain):
            yield True

    def modifier(self, emit: KernelEmitter, is_partial: bool) -> Callable[[Pointer, Value], None]:
        """A function that changes a vector of scores in place, given their keys. `emit` knows their rows."""
        loop = self.loop
        emit.hoist([loop.score, loop.keep, loop.bias] if is_partial else [loop.score], [KEY, SCORE])

        def modify(scores: Pointer, key: Value) -> None:
            at = emit.child({KEY: key, SCORE: scores.load(self.lanes)})
            value = at(loop.score)
            if is_partial:
                value = masked(value, at(loop.keep), None if loop.bias.is_const(0) else at(loop.bias))
            scores.store(value.splat(self.lanes))

        return modify


def is_finite(poison: Value) -> Value:
    """Whether a vector of sums of `0 * x` came from finite x alone."""
    return vectors.across(operator.add, poison)[0].eq(0.0)
