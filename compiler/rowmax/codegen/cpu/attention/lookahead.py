"""Fetching the next block of K and V while the decode schedule computes this one.

Memory gives its full bandwidth only to requests that come at an even pace; a burst of prefetches is mostly
dropped. So the inner loops each ask for a few lines, and a cursor keeps the requests in step with the
multiply-adds.

A core has few requests of its own in flight. Its second cache adds more for each ascending *stream* of
addresses that it sees, so a block is cut into parts that are fetched side by side. A stream is slow where it
jumps, as at the end of a page, so each is a few rows further on than the one before.

Where there is little arithmetic, it runs ahead of memory and some requests are dropped all the same. Each
line is then asked for twice, a row apart.

A workgroup with several heads gives each a *turn* at a block before it goes on, and fetches the next turn.
"""

from __future__ import annotations

from rowmax.codegen.cpu.attention.pages import locate_keys
from rowmax.codegen.cpu.rows import ADDRESSES_AT_ONCE, CACHE_LINE, Rows, is_gathered
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.expr import nodes as ex
from rowmax.expr.variables import HEAD, KEY
from rowmax.ir.control import each, when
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


def _head_step(emit: KernelEmitter, matrix: Matrix) -> Value:
    """The bytes from a row to that of the next head. They depend on no table, which may be empty."""
    address = ex.rewrite(matrix.address, lambda e: ex.const(0, e.kind) if e.op == "load" else e)
    first, second = (ex.substitute(address, {KEY: ex.const(0), HEAD: ex.const(n)}) for n in (0, 1))
    return emit(second - first)


def _copy(source: Pointer, target: Pointer, count: int, step: Integer = 0) -> None:
    for i in range(0, count, ADDRESSES_AT_ONCE):
        (target + i).store((source + i).load(ADDRESSES_AT_ONCE) + step)


class Lookahead:
    """Each stream has a list: the addresses of its part of the next turn, and then of the turn after."""

    def __init__(
        self,
        emit: KernelEmitter,
        keys: int,
        addresses: Pointer,
        current: tuple[Rows, Rows],
        heads: Value | None,
        *,
        twice: bool,
    ) -> None:
        """`emit` knows the first of the `heads`, if there may be several."""
        self._keys, self._span, self._addresses, self._current = keys, keys // _PARTS, addresses, current
        self._emit, self._heads = emit, heads
        self._steps = [] if heads is None else [_head_step(emit, rows.matrix) for rows in current]
        self._fetched = {n: x.matrix for n, x in enumerate(self._current) if x.matrix.column_stride is None}
        self._cursor, self._expected = stack("int64", 1), stack("int64", 1)
        self._expected.store(as_value(-1))
        self._twice = twice

    def _list(self, matrix: int, part: Integer) -> Pointer:
        return self._addresses + (part + matrix * _PARTS) * (2 * self._span)

    def _shift(self, first: Value, end: Value, member: Value, follows: Value) -> None:
        """Move all addresses a turn nearer, and list one head's block at `first` as the furthest.

        If it `follows` the same block of the head before, nothing needs looking up.
        """
        span, emit = self._span, self._emit
        for part in each(0, _PARTS):
            furthest = []
            for n, current in enumerate(self._current):
                listed = self._list(n, part)
                _copy(listed, current.addresses + part * span, span)
                _copy(listed + span, listed, span)
                furthest.append(Rows(current.matrix, emit, listed + span, 0))
            start = minimum(first + part * span, end - 1)
            if self._heads is None:
                locate_keys(emit, start, end, span, furthest)
                continue
            with when(~follows):
                locate_keys(emit.child({HEAD: emit(HEAD) + member}), start, end, span, furthest)
            with when(follows):
                for rows, step in zip(furthest, self._steps, strict=True):
                    _copy(rows.addresses, rows.addresses, span, step)

    def begin(self, start: Value, end: Value, member: Value, work: Value) -> None:
        """List a head's block at `start`, which takes at most `work` in the units of `advance`."""
        heads = as_value(1) if self._heads is None else self._heads
        turn = start * heads + member * self._keys
        for ahead in each(select(self._expected.load().eq(turn), 2, 0), 3):
            first, later = start, member + ahead
            for _ in range(2):  # Cheaper than a division.
                wraps = later >= heads
                first, later = select(wraps, first + self._keys, first), select(wraps, later - heads, later)
            self._shift(first, end, later, (later > 0) & (ahead > 0))
        self._expected.store(turn + self._keys)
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
