"""The dot product of rows that a mod takes (`expr/dots.py`), as a register tile.

Every walk sums it in the order of its columns, so a derivative finds the very score that the softmax had.
"""

from __future__ import annotations

from collections.abc import Callable

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention.panels import KEY_STEP
from rowmax.codegen.cpu.attention.workgroup import Block
from rowmax.codegen.cpu.microkernel import outer_product
from rowmax.codegen.cpu.rows import chunks, fold_chunks, load
from rowmax.codegen.cpu.transposes import transpose
from rowmax.codegen.emitter import KernelEmitter, address
from rowmax.expr import nodes as ex
from rowmax.expr.dots import Dot
from rowmax.expr.variables import KEY, ROW, other_axis
from rowmax.ir.control import when
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.value import Integer, Value, minimum

_UNROLL = 4


def _address(emit: KernelEmitter, start: ex.Expr) -> Value:
    return emit(address(emit.buffers[start.value], start.args))


def _row(emit: KernelEmitter, start: ex.Expr) -> Pointer:
    return Pointer.at(_address(emit, start), start.value.dtype)


def _columns(emit: KernelEmitter, start: ex.Expr, lanes: int) -> Callable[[Integer, int], list[Value]]:
    """Some columns of the rows that `emit` has across its lanes, from the first and their count."""
    addresses = _address(emit, start).splat(lanes)
    rows = [Pointer.at(addresses[lane], start.value.dtype) for lane in range(lanes)]
    return lambda first, count: transpose([load(row + first, count, lanes) for row in rows])[:count]


def across_keys(dot: Dot, emit: KernelEmitter, lanes: int) -> Callable[[Value], Value]:
    """A function of a vector of keys, for the one row that `emit` knows."""
    row = _row(emit, dot.start(ROW))

    def of_keys(keys: Value) -> Value:
        columns = _columns(emit.child({KEY: keys}), dot.start(KEY), lanes)

        def add(first: Integer, count: int, total: list[Value]) -> list[Value]:
            for n, column in enumerate(columns(first, count)):
                total = outer_product(total, [row + first + n], [column])
            return total

        return fold_chunks(dot.length, lanes, [vectors.splat(0.0, lanes)], add)[0]

    return of_keys


class Dots:
    """For a vector along the `outer` axis, a few keys at a time. It takes stack that is kept for spills."""

    def __init__(self, dot: Dot, outer: ex.Expr, lanes: int) -> None:
        self._dot, self._outer, self._lanes = dot, outer, lanes
        self._held, self._found = (stack("float32", count * lanes) for count in (dot.length, KEY_STEP))

    def in_order(self, emit: KernelEmitter, block: Block) -> Callable[[Value], Value]:
        """A function to call for each key of a span in turn, by its index, for the rows that `emit` knows."""
        self.hold(emit)

        def of_key(index: Value) -> Value:
            self.reach(block, index - block.start)
            return self.at(index - block.start)

        return of_key

    def hold(self, emit: KernelEmitter) -> None:
        """The rows that `emit` knows."""
        columns = _columns(emit, self._dot.start(self._outer), self._lanes)
        for first, count in chunks(self._dot.length, self._lanes):
            for n, column in enumerate(columns(first, count)):
                (self._held + (first + n) * self._lanes).store(column)

    def reach(self, block: Block, key: Value) -> None:
        """Call it in order for the keys of a span, or for the first of each few that divide KEY_STEP."""
        inner, lanes = other_axis(self._outer), self._lanes
        start = self._dot.start(inner)
        with when((key % KEY_STEP).eq(0)):
            keys = (block.start + minimum(key + n, block.count - 1) for n in range(KEY_STEP))
            rows = [_row(block.emit.child({inner: x}), start) for x in keys]

            def add(first: Integer, count: int, sums: list[Value]) -> list[Value]:
                factors, held = [row + first for row in rows], self._held + first * lanes
                for n in range(count):
                    sums = outer_product(sums, [x + n for x in factors], [(held + n * lanes).load(lanes)])
                return sums

            zeros = [vectors.splat(0.0, lanes)] * KEY_STEP
            for n, total in enumerate(fold_chunks(self._dot.length, _UNROLL, zeros, add)):
                (self._found + n * lanes).store(total)

    def at(self, key: Value) -> Value:
        return (self._found + key % KEY_STEP * self._lanes).load(self._lanes)
