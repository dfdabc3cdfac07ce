"""Floats times weights of 2, 4 or 8 bits, which have a scale and a zero point for each block of a column.

A few rows are multiplied by the levels as they stream past. For more, part of a panel is unpacked to f32.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rowmax.codegen.cpu.matmul.elements import Elements
from rowmax.codegen.cpu.matmul.left import in_place
from rowmax.codegen.cpu.matmul.linear import Finish
from rowmax.codegen.cpu.matmul.products import Ahead, RegisterTile, RowPointers, Span, strided
from rowmax.codegen.cpu.microkernel import as_rows, outer_product
from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.codegen.vectors import reduce, splat, tree
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import SCORE
from rowmax.ir.control import each, loop, when
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.types import itemsize
from rowmax.ir.value import Value, as_value, ceil_div, elementwise, fma, from_lanes, minimum, select

LONGEST_BLOCK = 128
"""This much of a panel is unpacked at once, which stays in L1."""
_MOST_ROWS = 192
_FEW_ROWS = 2
"""Up to here, reading the levels again for each row costs less than unpacking them."""
_STREAM_AHEAD = 2048
_PIECE = 2048
"""So much of a row is made ready at once for streaming. It is whole blocks."""
_CHAINS = 4
"""Sums in flight, so that a multiply-add does not wait for the one before."""


@dataclass(frozen=True)
class Blocks:
    """How a panel holds a block: rows of 32-bit words of levels, a row of scales, and one of zero points."""

    bits: int
    size: int
    """The levels of a column in one block. It divides LONGEST_BLOCK."""
    scale: str
    zero: str | float
    """The type of the zero points, of which integers are unsigned, or else the one that all blocks share."""

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def words(self) -> int:
        return self.size // self.per_word

    @property
    def column_bytes(self) -> int:
        return (
            4 * self.words + itemsize(self.scale) + (itemsize(self.zero) if isinstance(self.zero, str) else 0)
        )


@dataclass(frozen=True)
class Levels:
    tile: RegisterTile
    x: Expr
    """A load at ROW and COLUMN, from dense rows of f32."""
    depth: int
    packed: Value
    """[panels, blocks, bytes]."""
    blocks: Blocks
    most_rows: int = _MOST_ROWS

    @property
    def _block_bytes(self) -> int:
        return self.blocks.column_bytes * self.tile.columns

    @property
    def _starts(self) -> range:
        return range(0, self.tile.columns, self.tile.lanes)

    def product(self, elements: Elements) -> Expr:
        return SCORE

    def multiply(self, elements: Elements, columns: Span, finish: Finish) -> None:
        tile, left, weights = self.tile, in_place(elements, self.x), Buffer.of(self.packed)
        sums, unpacked = (stack("float32", rows * tile.columns) for rows in (self.most_rows, LONGEST_BLOCK))
        is_few = elements.count <= (0 if self.depth % self.blocks.size else _FEW_ROWS)
        step = self._block_bytes // self.blocks.size
        pace = ceil_div(as_value(step), ceil_div(elements.count, tile.rows))
        # A few rows keep the sums of all their panels, and more rows those of one.
        pitch = select(is_few, _FEW_ROWS, 0)
        for place in each(0, select(is_few, elements.count, 0)):
            self._stream(left(0)(place), weights, columns, strided(sums + place * tile.columns, _FEW_ROWS))
        for column in each(columns.start, columns.start + columns.count, tile.columns):
            panel = column // tile.columns
            with when(~is_few):
                for start in each(0, self.depth, LONGEST_BLOCK):
                    count = minimum(self.depth - start, LONGEST_BLOCK)
                    first, blocks = start // self.blocks.size, ceil_div(count, self.blocks.size)
                    self._unpack(weights.at(panel, first), blocks, unpacked)
                    following = weights.address_of(panel, first + blocks)
                    for number, rows in tile.cover(elements.count):
                        with when((start + count).eq(self.depth)):
                            finish.prefetch(rows, column)
                        tile.multiply(
                            left(start),
                            unpacked,
                            count,
                            strided(sums, tile.columns),
                            rows,
                            is_fresh=start.eq(0),
                            ahead=Ahead(following + number * pace * count, pace),
                        )
            finish.store(sums + (column - columns.start) * pitch, Span(as_value(0), elements.count), column)

    def _words(self, block: Pointer, row: Value) -> list[Value]:
        words = block.as_type("int32") + row * self.tile.columns
        return [(words + start).load(self.tile.lanes) for start in self._starts]

    def _scales_and_zeros(self, block: Pointer) -> Iterator[tuple[Value, Value]]:
        blocks, columns, lanes = self.blocks, self.tile.columns, self.tile.lanes
        scales = (block + 4 * blocks.words * columns).as_type(blocks.scale)
        for start in self._starts:
            if isinstance(blocks.zero, str):
                zero = (
                    ((scales + columns).as_type(blocks.zero) + start).load(lanes).to("float32", signed=False)
                )
            else:
                zero = splat(blocks.zero, lanes)
            yield (scales + start).load(lanes), zero

    def _left_in(self, position: int) -> int:
        """How many bits up a level stays if it is only masked. The highest is shifted instead."""
        return 0 if position == self.blocks.per_word - 1 else position * self.blocks.bits

    def _level(self, words: Value, position: int, left_in: int = 0) -> Value:
        """The levels at one position of the words, times 2**left_in."""
        shift, mask = position * self.blocks.bits, (1 << self.blocks.bits) - 1
        if position == self.blocks.per_word - 1:
            return elementwise("arith.shrui", words, shift).to("float32")
        return (words >> (shift - left_in) & mask << left_in).to("float32")

    def _unpack(self, source: Pointer, count: Value, to: Pointer) -> None:
        blocks, columns = self.blocks, self.tile.columns
        for number in each(0, count):
            block = source + number * self._block_bytes
            parameters = list(self._scales_and_zeros(block))
            for row in each(0, blocks.words):
                rows = to + (number * blocks.size + row * blocks.per_word) * columns
                for start, words, (scale, zero) in zip(
                    self._starts, self._words(block, row), parameters, strict=True
                ):
                    for position in range(blocks.per_word):
                        level = self._level(words, position)
                        (rows + (position * columns + start)).store((level - zero) * scale)

    def _stream(self, x: Pointer, weights: Buffer, columns: Span, sums: RowPointers) -> None:
        """One row's sums. `sums` says where those of a panel go, by its offset among the columns."""
        blocks, tile = self.blocks, self.tile
        scaled, block_sums = stack("float32", _PIECE), stack("float32", _PIECE // blocks.size)
        factors = from_lanes([as_value(2.0 ** -self._left_in(n)) for n in range(blocks.per_word)])
        for start in each(0, self.depth, _PIECE):
            count = minimum(self.depth - start, _PIECE) // blocks.size
            for number in each(0, count):
                offsets = [number * blocks.size + n for n in range(0, blocks.size, blocks.per_word)]
                elements = [(x + start + offset).load(blocks.per_word) for offset in offsets]
                for offset, element in zip(offsets, elements, strict=True):
                    (scaled + offset).store(element * factors)
                (block_sums + number).store(reduce(Value.__add__, tree(Value.__add__, elements)))
            for offset in each(0, columns.count, tile.columns):
                panel = weights.at((columns.start + offset) // tile.columns, start // blocks.size)
                tile.store(self._sums(scaled, block_sums, panel, count), [sums(offset)], start.eq(0))

    def _sums(self, scaled: Pointer, block_sums: Pointer, panel: Pointer, count: Value) -> list[Value]:
        """Each block adds scale · (Σ x·level - zero · Σ x). `scaled` is x, less the levels' extra factors."""
        blocks, tile, width = self.blocks, self.tile, self.tile.vectors
        sets, nothing = max(_CHAINS // width, 1), splat(0.0, tile.lanes)
        share = -(-self._block_bytes // blocks.words)

        def add_block(number: Value, totals: list[Value]) -> list[Value]:
            block = panel + number * self._block_bytes

            def add_words(row: Value, state: list[Value]) -> list[Value]:
                for line in range(0, share, CACHE_LINE):
                    (block + (row * share + (_STREAM_AHEAD + line))).prefetch()
                parts, words = as_rows(state, width), self._words(block, row)
                elements = scaled + (number * blocks.size + row * blocks.per_word)
                for position in range(blocks.per_word):
                    levels = [self._level(vector, position, self._left_in(position)) for vector in words]
                    parts[position % sets] = outer_product(
                        parts[position % sets], [elements + position], levels
                    )
                return [value for part in parts for value in part]

            state = loop(0, blocks.words, 1, [nothing] * (sets * width), add_words)
            sums = [tree(Value.__add__, state[place::width]) for place in range(width)]
            of_x = (block_sums + number).load()
            return [
                fma(fma(-zero, of_x, part), scale, total)
                for part, total, (scale, zero) in zip(
                    sums, totals, self._scales_and_zeros(block), strict=True
                )
            ]

        return loop(0, count, 1, [nothing] * width, add_block)
