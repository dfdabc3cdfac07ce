"""Fetching the next block of K and V while the decode schedule computes this one.

Memory gives its full bandwidth only to requests that come at an even pace; a burst of prefetches is mostly
dropped. So the inner loops each ask for a few lines, and a cursor keeps the requests in step with the
multiply-adds.

A core has few requests of its own in flight. Its second cache adds more for each ascending *stream* of
addresses that it sees, so a block is cut into parts that are fetched side by side. A stream is slow where it
jumps, as at the end of a page, so each is a few rows further on than the one before.

Where there is little arithmetic, it runs ahead of memory and some requests are dropped all the same. Each
line is then asked for twice, a row apart.
"""

from __future__ import annotations

from rowmax.codegen.cpu.attention.pages import locate_keys
from rowmax.codegen.cpu.rows import ADDRESSES_AT_ONCE, CACHE_LINE, Rows, is_gathered
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.ir.control import each
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.types import itemsize
from rowmax.ir.value import Integer, Value, as_value, ceil_div, minimum, select

_ONE = 2**24
"""The cursor counts rows in fixed point."""
_PARTS = 2
"""The streams of each matrix."""


def room(keys: int) -> int:
    """For the addresses of two blocks of both matrices."""
    return 4 * keys


def _row_bytes(matrix: Matrix) -> int:
    return matrix.columns * itemsize(matrix.dtype)


def _reach(matrix: Matrix) -> int:
    """A row that is looked up by itself may end in a line that no neighbour's prefetch covers."""
    return _row_bytes(matrix) + CACHE_LINE * is_gathered(matrix)


def _copy(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(0, count, ADDRESSES_AT_ONCE):
        (target + i).store((source + i).load(ADDRESSES_AT_ONCE))


class Lookahead:
    """Each stream has a list: the addresses of its part of the next block, and then of the block after."""

    def __init__(self, keys: int, addresses: Pointer, k: Rows, v: Rows, *, twice: bool) -> None:
        self._keys, self._span, self._addresses, self._current = keys, keys // _PARTS, addresses, (k, v)
        self._fetched = {n: x.matrix for n, x in enumerate(self._current) if x.matrix.column_stride is None}
        self._cursor, self._expected = stack("int64", 1), stack("int64", 1)
        self._expected.store(as_value(-1))
        self._twice = twice

    def _list(self, matrix: int, part: Integer) -> Pointer:
        return self._addresses + (part + matrix * _PARTS) * (2 * self._span)

    def _shift(self, emit: KernelEmitter, first: Value, end: Value) -> None:
        """Move all addresses a block nearer, and list the block at `first` as the furthest."""
        span = self._span
        for part in each(0, _PARTS):
            furthest = []
            for n, current in enumerate(self._current):
                listed = self._list(n, part)
                _copy(listed, current.addresses + part * span, span)
                _copy(listed + span, listed, span)
                furthest.append(Rows(current.matrix, emit, listed + span, 0))
            start = minimum(first + part * span, end - 1)
            locate_keys(emit, start, end, span, furthest)

    def begin(self, emit: KernelEmitter, start: Value, end: Value, work: Value) -> None:
        """List the rows of the block at `start`, which takes at most `work` in the units of `advance`."""
        for ahead in each(select(self._expected.load().eq(start), 2, 0), 3):
            self._shift(emit, start + ahead * self._keys, end)
        self._expected.store(start + self._keys)
        self._cursor.store(as_value(0))
        self._pace = ceil_div(as_value(self._span * _ONE), work)

    def advance(self, work: int, work_per_key: int) -> None:
        """Note some work. The whole block takes at least `work_per_key` for each of its keys."""
        longest = max(map(_reach, self._fetched.values()), default=0)
        lines = -(-work * longest // (work_per_key * _PARTS * CACHE_LINE))
        cursor = self._cursor.load()
        for _ in range(lines):
            self._request(cursor)
            cursor = cursor + self._pace * work // lines
        self._cursor.store(cursor)

    def _request(self, cursor: Value) -> None:
        """One line of each stream."""
        for n, matrix in self._fetched.items():
            offset = cursor % _ONE * _reach(matrix) // _ONE
            if is_gathered(matrix):
                offset = minimum(offset, _row_bytes(matrix) - 1)
            for part in range(_PARTS):
                lead = (n * _PARTS + part) * self._span // (2 * _PARTS)
                for row in range(lead, lead + 1 + self._twice):
                    address = (self._list(n, part) + row + cursor // _ONE).load()
                    (Pointer.at(address, "int8") + offset).prefetch(level=2)
