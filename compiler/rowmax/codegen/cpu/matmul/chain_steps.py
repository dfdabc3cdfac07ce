"""One workgroup's walk over the keys of `pointwise(a @ b) @ c`, a block of the intermediate at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from rowmax.codegen.chain import Chain
from rowmax.codegen.cpu.limits import STACK_BYTES
from rowmax.codegen.cpu.matmul.elements import PLACE, Elements, Formula
from rowmax.codegen.cpu.matmul.few_rows import multiply_few
from rowmax.codegen.cpu.matmul.left import Left, is_read_in_place
from rowmax.codegen.cpu.matmul.products import RegisterTile, RowPointers, Span, shifted, strided
from rowmax.codegen.cpu.matmul.right import Block, Packed, Panels, Right
from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.expr import nodes as ex
from rowmax.expr.variables import COLUMN, KEY, SCORE
from rowmax.ir.control import each, when
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import stack
from rowmax.ir.types import round_up
from rowmax.ir.value import Integer, Value, as_value, maximum, minimum, select

_SIDE = 96
"""The side of a packed block. A larger one leaves less of the stack for rows, which share its cost."""
_WHOLE = 128
"""A depth or a width up to this is not divided."""
_PACKED_SIDE = 192
"""Of a block of weights that come packed. It stays in L2 while the next one arrives."""
_SHORT_SIDE, _SHORT_BLOCK_ROWS = 128, 32
"""Up to this many rows, the weights arrive sooner in blocks of this side. Both sides are whole panels."""
_FEW_ROWS = 12
_SHORT = 32
"""A function of up to this many nodes has the registers for several vectors at once."""
_LARGE = 512
_LINE = CACHE_LINE // 4


@dataclass(frozen=True)
class Blocking:
    """The most of each dimension that a workgroup has on its stack at once."""

    tile: RegisterTile
    rows: int
    depth: int
    keys: int
    columns: int
    is_large: bool
    """Whether b and c may be so large that, with few rows, the time goes to reading them."""

    @classmethod
    def of(cls, chain: Chain, tile: RegisterTile, *, is_packed: bool) -> Self:
        depth, width = (max(n.value, 1) if n.op == "const" else _LARGE for n in (chain.depth, chain.width))
        side, whole = (_PACKED_SIDE, _PACKED_SIDE) if is_packed else (_SIDE, _WHOLE)
        keys = round_up(side, tile.columns)
        span = depth if depth <= whole else side
        columns = round_up(width, tile.columns) if width <= whole else keys
        exprs = (chain.a, chain.pointwise, *(r.value for r in (chain.output, *chain.intermediates)))
        tables = 2 + len(chain.intermediates) + sum(node.op == "load" for node in ex.walk(*exprs))
        per_row = 4 * (keys + (0 if is_read_in_place(chain.a) else span)) + 8 * tables
        rows = (STACK_BYTES - (0 if is_packed else 4 * keys * max(span, columns))) // per_row
        return cls(tile, rows - rows % tile.rows, span, keys, columns, depth + width >= _LARGE)


class Steps:
    """`extras` are the place and the value of each intermediate that is a result too.

    `panels` are b and c, if they come packed.
    """

    def __init__(
        self,
        chain: Chain,
        blocking: Blocking,
        elements: Elements,
        extras: Sequence[tuple[Formula, Formula]],
        panels: tuple[Value, Value] | None,
    ) -> None:
        self._chain, self._blocking, self._elements, self._extras = chain, blocking, elements, extras
        self._depth, self._width = map(Emitter(), (chain.depth, chain.width))
        self._a, self._function = elements.formula(chain.a, COLUMN), elements.formula(chain.pointwise, KEY)
        self._is_one_pass = chain.depth.is_const(blocking.depth)
        self._left = Left(elements, chain.a, blocking.depth)
        self._between = stack("float32", blocking.rows * blocking.keys)
        self._b: Right | Packed
        self._c: Right | Packed
        if panels is not None:
            self._b, self._c = (Packed(blocking.tile, Buffer.of(x)) for x in panels)
            return
        # Blocks of b and of c take turns in one room.
        sides = (blocking.depth, blocking.keys), (blocking.keys, blocking.columns)
        room = stack("float32", max(Panels.size(blocking.tile, *each_side) for each_side in sides))
        self._b = Right(elements, chain.b, COLUMN, KEY, Panels(blocking.tile, room, blocking.depth))
        self._c = Right(elements, chain.c, KEY, COLUMN, Panels(blocking.tile, room, blocking.keys))

    def run(self, keys: Span, sums: RowPointers) -> None:
        """Set each row's sums to its product over these keys."""
        size, b, c = self._blocking, self._b, self._c
        sides = size.depth, size.keys, size.columns
        if isinstance(b, Packed) or isinstance(c, Packed):
            self._by_tiles(keys, sums, *self._sides_of_packed())
        elif size.is_large and self._a.is_dense and b.is_dense and c.is_dense:
            is_few = self._elements.count <= _FEW_ROWS
            with when(is_few):
                self._unpacked(keys, sums, b, c)
            with when(~is_few):
                self._by_tiles(keys, sums, *sides)
        else:
            self._by_tiles(keys, sums, *sides)

    def _sides_of_packed(self) -> tuple[Value, Value, Value]:
        """The depth, the keys and the columns of a block. With few rows the time goes to reading it."""
        size, height = self._blocking, self._elements.count
        side = select(height <= _SHORT_BLOCK_ROWS, _SHORT_SIDE, _PACKED_SIDE)
        depth = as_value(size.depth) if self._is_one_pass else side
        # A lone tile of rows reads each panel just once, and memory is faster in long runs.
        is_lone = height <= size.tile.rows
        if is_read_in_place(self._chain.a):
            depth = select(is_lone, maximum(self._depth, 1), depth)
        keys = select(is_lone, size.rows // size.tile.rows * size.keys, side)
        return depth, keys, select(height.eq(1), maximum(self._width, 1), side)

    def _by_tiles(
        self, own: Span, sums: RowPointers, most_depth: Integer, most_keys: Integer, most_columns: Integer
    ) -> None:
        b, c, height = self._b, self._c, self._elements.count
        depth, width = (Span(as_value(0), count) for count in (self._depth, self._width))
        between = strided(self._between, most_keys)
        for keys in _blocks(own, most_keys):
            for summed in _blocks(depth, most_depth):
                is_last = summed.start + most_depth >= depth.count
                following = [
                    (~is_last, Block(b, _after(summed, depth, most_depth), keys)),
                    (is_last, Block(c, keys, _block(width.start, width, most_columns))),
                ]
                is_fresh = None if self._is_one_pass else summed.start.eq(0)
                done = functools.partial(self._activate, between, keys, is_last)
                left = self._left.rows(summed.start, summed.count)
                Block(b, summed, keys).multiply(height, left, between, is_fresh, following, done)
            for columns in _blocks(width, most_columns):
                is_last = columns.start + most_columns >= width.count
                following = [
                    (~is_last, Block(c, keys, _after(columns, width, most_columns))),
                    (is_last, Block(b, _block(depth.start, depth, most_depth), _after(keys, own, most_keys))),
                ]
                is_fresh, totals = keys.start.eq(own.start), shifted(sums, columns.start)
                Block(c, keys, columns).multiply(height, between, totals, is_fresh, following)

    def _unpacked(self, own: Span, sums: RowPointers, b: Right, c: Right) -> None:
        height, zero = self._elements.count, as_value(0)
        # Long blocks make long runs of memory.
        size = self._blocking.rows * self._blocking.keys // _FEW_ROWS // _LINE * _LINE
        between = strided(self._between, size)

        def a(place: Value, column: Value, lanes: int) -> Value:
            return self._elements.at({PLACE: place}, COLUMN, column, lanes).value(self._a)

        def weights(place: Value, key: Value, lanes: int) -> Value:
            return (between(place) + key).load(lanes)

        for keys in _blocks(own, size):
            multiply_few(height, a, b, between, Span(zero, self._depth), keys, as_value(True))
            self._activate(between, keys, as_value(True), Span(zero, height))
            multiply_few(height, weights, c, sums, keys, Span(zero, self._width), keys.start.eq(own.start))

    def _activate(self, between: RowPointers, keys: Span, is_complete: Value, rows: Span) -> None:
        if self._chain.pointwise is SCORE and not self._extras:
            return
        is_dense = all(destination.is_dense for destination, _ in self._extras)
        together = 4 if len(list(ex.walk(self._function.expr))) <= _SHORT and not self._extras else 1
        for place in each(rows.start, rows.start + select(is_complete, rows.count, 0)):
            for key, lanes in self._elements.spans(keys.count, vectors=is_dense, together=together):
                pointer = between(place) + key
                point = self._elements.at(
                    {PLACE: place, SCORE: pointer.load(lanes)}, KEY, keys.start + key, lanes
                )
                for destination, value in self._extras:
                    point.place_of(destination).store(point.value(value))
                pointer.store(point.value(self._function))


def _block(start: Value, whole: Span, size: Integer) -> Span:
    return Span(start, minimum(whole.start + whole.count - start, size))


def _after(block: Span, whole: Span, size: Integer) -> Span:
    return _block(block.start + size, whole, size)


def _blocks(whole: Span, size: Integer) -> Iterator[Span]:
    """A loop over at least one block, since even an empty sum must write its zeros."""
    return (
        _block(start, whole, size) for start in each(whole.start, whole.start + maximum(whole.count, 1), size)
    )
