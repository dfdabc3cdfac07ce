"""What all the CPU's walks share: the stack, the loop over blocks, the stores, and the care for NaN."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention.accumulator import Accumulator
from rowmax.codegen.cpu.rows import ADDRESSES_AT_ONCE, Rows, fold_chunks, locate, unrolled_chunks
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.codegen.walk import Store, Walk
from rowmax.expr.nodes import Expr, depends
from rowmax.expr.variables import ACCS, COLUMN, HEAD, KEY, PRODUCTS, ROW, START, WEIGHT
from rowmax.ir.control import branch, each, loop, when
from rowmax.ir.memory import stack
from rowmax.ir.types import round_up
from rowmax.ir.value import Integer, Value, as_value, integers, minimum

Arrays = Mapping[str, tuple[str, int]]
"""The element type and the length of each array on the stack."""


def arrays_of(floats: Mapping[str, int], lists: Mapping[str, int]) -> Arrays:
    """Arrays of f32, and lists of addresses or other integers."""
    return {
        **{name: ("float32", length) for name, length in floats.items()},
        **{name: ("int64", round_up(length, ADDRESSES_AT_ONCE)) for name, length in lists.items()},
    }


@dataclass(frozen=True)
class Block:
    emit: KernelEmitter
    start: Value
    count: Value
    is_partial: Value


class Workgroup(abc.ABC):
    """Emits one tile's walk. Its arrays include the list "rows", which the stores use at the end."""

    accs: list[Accumulator]
    v_factor = 1.0
    """What the accumulators leave out."""

    def __init__(self, walk: Walk, emit: KernelEmitter, arrays: Arrays) -> None:
        emit = emit.child({HEAD: emit(walk.heads[0])}) if walk.heads else emit
        self.walk, self.emit, self.lanes = walk, emit, walk.tiling.options["lanes"]
        self.stack = {name: stack(dtype, length) for name, (dtype, length) in arrays.items()}
        self.first_row, self.rows = emit(walk.first), emit(walk.count)

    @abc.abstractmethod
    def begin(self) -> None:
        """Reset the state."""

    @abc.abstractmethod
    def step(self, block: Block) -> None: ...

    def end(self) -> None:  # noqa: B027
        """Runs after the last block, even if there was none."""

    @abc.abstractmethod
    def final_state(self, row: Value) -> Mapping[Expr, Value]:
        """What the stores may use of a row, beside its accumulators."""

    def span(self, block: Block, row: Value) -> tuple[Integer, Value]:
        """The keys for which a row has weights."""
        return 0, block.count

    def listed(self, matrix: Matrix, name: str) -> Rows:
        return Rows(matrix, self.emit, self.stack[name], self.lanes)

    def heads(self) -> Iterator[Self]:
        """`for head in ...`: this workgroup as each of its key heads sees it."""
        yield self

    def run(self) -> None:
        walk, emit = self.walk, self.emit
        for head in self.heads():
            head.begin()
        emit.hoist(walk.expressions, [START, ROW, KEY, COLUMN, WEIGHT, *PRODUCTS])
        self.end_key = emit(walk.end)
        for start in each(emit(walk.start), self.end_key, walk.tiling.keys):
            for head in self.heads():
                at_block = head.emit.child({START: start})
                with when(at_block(walk.is_live)):
                    count = minimum(self.end_key - start, walk.tiling.keys)
                    head.step(Block(at_block, start, count, at_block(walk.is_partial)))
        for head in self.heads():
            head.end()
            head._store()

    def _store(self) -> None:
        walk, emit = self.walk, self.emit
        for store in walk.stores:
            with when(emit(store.condition)):
                out = Rows(store.matrix, emit.child(), self.stack["rows"], self.lanes)
                locate(emit, walk.outer, self.first_row, self.rows, self.rows, out)
                for row in each(0, self.rows):
                    self._write(row, store, out)

    def _write(self, row: Value, store: Store, out: Rows) -> None:
        lanes, address = self.lanes, out[row]
        emit = self.emit.child({self.walk.outer: self.first_row + row, **self.final_state(row)})
        emit.hoist([store.value], [*ACCS, COLUMN])
        used = [(name, acc) for name, acc in zip(ACCS, self.accs, strict=False) if depends(store.value, name)]
        for column, count in unrolled_chunks(out.matrix.columns, lanes, unroll=4):
            known = {name: acc.at(row, column).load(lanes) * self.v_factor for name, acc in used}
            known[COLUMN] = minimum(integers(range(lanes)), count - 1) + as_value(column).to("int32")
            value = emit.child(known)(store.value).splat(lanes)
            out.store(
                address, column, count, out.load(address, column, count) + value if store.adds else value
            )

    def multiply_kept(
        self, block: Block, is_finite: Callable[[], Value], at_once: Callable[[], None]
    ) -> Iterator[Value]:
        """`for row in ...`: the rows to sum by `kept_keys`, where the product cannot be taken `at_once`.

        If a partial block's factor is not finite, 0 times a NaN would reach a row that excludes its key.
        """
        if self.walk.step.keep.is_const(True):
            at_once()
            return
        (is_plain,) = branch(block.is_partial, [as_value(True)], lambda: [is_finite()])
        with when(is_plain):
            at_once()
        with when(~is_plain):
            yield from each(0, self.rows)

    def kept_keys(self, block: Block, row: Value) -> Iterator[Value]:
        walk = self.walk
        for key in each(*self.span(block, row)):
            at = block.emit.child({walk.outer: self.first_row + row, walk.inner: block.start + key})
            with when(at(walk.step.keep)):
                yield key

    def are_finite(self, rows: Rows, count: Value) -> Value:
        lanes, zeros = self.lanes, vectors.splat(0.0, self.lanes)

        def check_row(row: Value, state: list[Value]) -> list[Value]:
            def add(start: Integer, size: int, state: list[Value]) -> list[Value]:
                return [vectors.tree(operator.add, rows.load_run(rows[row], start, size)) + state[0]]

            # A sum that overflows only sends finite values down the careful path.
            return [fold_chunks(rows.matrix.columns, 8 * lanes, [zeros], add)[0] * 0.0 + state[0]]

        return vectors.across(operator.add, loop(0, count, 1, [zeros], check_row)[0])[0].eq(0.0)
