"""Reading and writing the rows of Q, K, V and the outputs, whatever their type and strides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.codegen.vectors import parts, resize
from rowmax.expr.nodes import Expr, depends, walk
from rowmax.expr.variables import KEY, ROW
from rowmax.ir.control import each, loop
from rowmax.ir.memory import F8_FACTORS, Pointer, narrow, widen, widen_unscaled
from rowmax.ir.types import itemsize, round_up
from rowmax.ir.value import Integer, Value, from_lanes, integers, minimum

CACHE_LINE = 64
ADDRESSES_AT_ONCE = 8
"""A list of addresses must have room for a multiple of this."""


class Rows:
    """Some rows of a matrix, by way of a list of their addresses. Pages and head groups cost nothing more."""

    def __init__(self, matrix: Matrix, emit: KernelEmitter, addresses: Pointer, lanes: int) -> None:
        self.matrix, self.addresses, self.lanes = matrix, addresses, lanes
        self._stride = None if matrix.column_stride is None else emit(matrix.column_stride)

    def __getitem__(self, row: Integer) -> Value:
        """The address of a row."""
        return (self.addresses + row).load()

    def load(self, row: Value, column: Integer, count: int) -> Value:
        """`count` elements as a whole f32 vector, padded with zeros."""
        return widen(self.load_bits(row, column, count, self.lanes), self.matrix.dtype).to("float32")

    def lies_in(self, other: Rows) -> Value:
        """Whether its first row starts inside the other's, as V does in K under MLA."""
        distance = self[0] - other[0]
        return (distance >= 0) & (distance < other.matrix.columns * itemsize(other.matrix.dtype))

    @property
    def factor(self) -> float:
        """What `load_run` leaves out."""
        return F8_FACTORS.get(self.matrix.dtype, 1.0)

    def load_run(self, row: Value, column: Integer, count: int) -> list[Value]:
        """`count` elements as whole vectors, over `factor`. A long run of f8 fills the 16-bit lanes."""
        dtype, lanes = self.matrix.dtype, self.lanes
        if dtype not in F8_FACTORS:
            return [self.load(row, column + i, min(lanes, count - i)) for i in range(0, count, lanes)]
        bits = self.load_bits(row, column, count, round_up(count, lanes))
        return parts(widen_unscaled(bits, dtype), lanes)

    def load_bits(self, row: Value, column: Integer, count: int, padded: int) -> Value:
        if self._stride is None:
            return resize(self.at(row, column).load_bits(count), padded)
        return resize(from_lanes([self.at(row, column + i).load_bits() for i in range(count)]), padded)

    def store(self, row: Value, column: Integer, count: int, value: Value) -> None:
        bits = narrow(value, self.matrix.dtype)
        if self._stride is None and count > 1:
            self.at(row, column).store_bits(resize(bits, count))
        else:
            for i in range(count):
                self.at(row, column + i).store_bits(bits[i])

    def at(self, row: Value, column: Integer) -> Pointer:
        if self._stride is None:
            return Pointer.at(row, self.matrix.dtype) + column
        return Pointer.at(row + self._stride * column, self.matrix.dtype)


def locate(emit: KernelEmitter, index: Expr, first: Value, count: Value, padded: Value, *lists: Rows) -> None:
    """List the rows from `first` on. Those that pad `count` repeat the last one."""
    lanes = _addresses_at_once(*(rows.matrix.address for rows in lists))
    for i in each(0, padded, max(lanes, 1)):
        at_rows = emit.child({index: clamped(first + i, lanes, first + count - 1)})
        for rows in lists:
            (rows.addresses + i).store(at_rows(rows.matrix.address).splat(lanes))


def _addresses_at_once(*addresses: Expr) -> int:
    """Lanes, or 0 where a vector of addresses would take a gather or a division for each."""
    is_slow = (
        e.op == "load" or (e.op in ("floordiv", "mod") and e.args[1].op != "const")
        for e in walk(*addresses)
        if depends(e, ROW, KEY)
    )
    return 0 if any(is_slow) else ADDRESSES_AT_ONCE


def is_gathered(matrix: Matrix) -> bool:
    """Whether each row is looked up by itself. Then no neighbour's prefetch covers its last line."""
    lookups = (e for e in walk(matrix.address) if e.op == "load" and depends(e, KEY))
    return any(not any(e.op == "floordiv" and depends(e, KEY) for e in walk(load)) for load in lookups)


def clamped(first: Value, lanes: int, last: Value) -> Value:
    """The indices from `first` on, as i32, of which none passes `last`. With 0 lanes, a scalar."""
    first, last = first.to("int32"), last.to("int32")
    return minimum(integers(range(lanes)) + first if lanes else first, last)


def chunks(size: int, step: int) -> Iterator[tuple[Integer, int]]:
    """`for start, count in chunks(...)`: a loop over the whole steps, and then the rest."""
    whole = size - size % step
    if whole == step:
        yield 0, step
    else:
        yield from ((start, step) for start in each(0, whole, step))
    if whole < size:
        yield whole, size - whole


def unrolled_chunks(size: int, step: int, unroll: int) -> Iterator[tuple[Integer, int]]:
    """`chunks`, with `unroll` steps written out in each pass of the loop."""
    for start, count in chunks(size, unroll * step):
        for offset in range(0, count, step):
            yield start + offset, min(step, count - offset)


def fold_chunks(
    size: int, step: int, state: Sequence[Value], body: Callable[[Integer, int, list[Value]], Sequence[Value]]
) -> list[Value]:
    """`chunks`, with a state."""
    whole = size - size % step
    state = loop(0, whole, step, state, lambda start, carried: body(start, step, carried))
    return list(body(whole, size - whole, state)) if whole < size else state


def fold_unrolled(
    first: Integer,
    end: Value,
    step: int,
    state: Sequence[Value],
    body: Callable[[Value, int, list[Value]], Sequence[Value]],
) -> list[Value]:
    """`body(start, count, state)` in whole steps and then one at a time. `end` is `first` or more."""
    whole = end - (end - first) % step
    state = loop(first, whole, step, state, lambda start, carried: body(start, step, carried))
    return loop(whole, end, 1, state, lambda start, carried: body(start, 1, carried)) if step > 1 else state


def load(pointer: Pointer, count: int, lanes: int) -> Value:
    """`count` elements as a whole vector, padded with zeros."""
    return resize(pointer.load(count), lanes)


def store(pointer: Pointer, count: int, value: Value) -> None:
    """The first `count` lanes."""
    pointer.store(resize(value, count))


def copy(source: Pointer, target: Pointer, size: int, lanes: int) -> None:
    """Copy `size` elements: bit for bit if their types are the same, and otherwise through f32."""
    for start, count in chunks(size, lanes):
        if source.dtype == target.dtype:
            (target + start).store_bits((source + start).load_bits(count))
        else:
            (target + start).store((source + start).load(count))
