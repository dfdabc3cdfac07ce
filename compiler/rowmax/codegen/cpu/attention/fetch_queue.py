"""Fetching, during the products of the prefill schedule, the rows that it will need next.

A burst of prefetches is mostly dropped, so each pass of an inner loop asks for a few lines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rowmax.codegen.cpu.rows import CACHE_LINE, is_gathered
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.expr.nodes import Expr
from rowmax.ir.control import each, when
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.types import itemsize
from rowmax.ir.value import Integer, Value, as_value, maximum, minimum

_PIECE_BYTES = 4 * CACHE_LINE
"""A long row is fetched in pieces of at least this size."""


class Queue:
    def __init__(self, addresses: Pointer, room: int, matrices: Sequence[Matrix]) -> None:
        self._addresses, self._room, self._cursor = addresses, room, stack("int64", 1)
        row_bytes = max(m.columns * itemsize(m.dtype) for m in matrices)
        self._pieces = 1 << (max(row_bytes // _PIECE_BYTES, 1).bit_length() - 1)
        self._bytes = -(-row_bytes // self._pieces)
        self._offsets = [
            *range(0, self._bytes, CACHE_LINE),
            *[self._bytes - 1] * any(map(is_gathered, matrices)),
        ]

    def clear(self) -> None:
        self._length = as_value(0)
        self._cursor.store(self._length)

    def add(self, first: Integer, end: Value, address: Callable[[Value], Value]) -> None:
        """Append as many rows as there is room for."""
        places, end = (
            self._addresses + (self._length - first),
            minimum(end, first + self._room - self._length),
        )
        for index in each(first, end):
            (places + index).store(address(index))
        self._length = self._length + maximum(end - first, 0)

    def add_rows(self, emit: KernelEmitter, matrix: Matrix, index: Expr, first: Value, end: Value) -> None:
        self.add(first, end, lambda at: emit.child({index: at})(matrix.address))

    def take(self, passes: Integer) -> Callable[[Integer], None]:
        """Gives `fetch(number)`, to call in each pass of a loop.

        Most passes find the queue empty. They skip its arithmetic, which a core that is shared with
        another thread has no slots to spare for.
        """
        cursor = self._cursor.load()
        left = self._length * self._pieces - cursor
        self._cursor.store(cursor + passes)

        def fetch(number: Integer) -> None:
            with when(left > number):
                piece = cursor + number
                row = Pointer.at((self._addresses + piece // self._pieces).load(), "int8")
                start = row + piece % self._pieces * self._bytes
                for offset in self._offsets:
                    (start + offset).prefetch(level=2)

        return fetch
