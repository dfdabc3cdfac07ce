"""The second product of the prefill schedule: weights are broadcast against vectors of V's columns.

V is copied to the stack in strips a register tile wide, so a strip stays in L1 while all rows use it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rowmax.codegen.cpu import panels, vectors
from rowmax.codegen.cpu.accumulator import Accumulator
from rowmax.codegen.cpu.microkernel import as_rows, outer_product
from rowmax.codegen.cpu.panels import Panels, Span
from rowmax.codegen.cpu.rows import Rows, chunks, fold_unrolled
from rowmax.codegen.cpu.words import Floats
from rowmax.ir.control import each
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, ceil_div, fma, minimum, select
from rowmax.schedule import Tiling


def register_tile(tiling: Tiling, width: int) -> tuple[int, int]:
    """Rows, and vectors of columns: the fastest that takes no more registers than the first product."""
    lanes = tiling.options["lanes"]
    area, count = tiling.options["panel"] * tiling.options["broadcasts"], -(-width // lanes)

    def cost(tile: tuple[int, int]) -> tuple[float, int]:
        """Per row and key. As many loads as multiply-adds start in a cycle, and eight of those overlap."""
        rows, most = tile
        strips = [min(most, count - first) for first in range(0, count, most)]
        return sum(max(rows * n, rows + n, 8) + (rows + n) / 8 + (n < most) for n in strips) / rows, rows

    heights = [rows for rows in (4, 6, 8) if panels.height(tiling) % rows == 0]
    return min(((rows, max(area // rows, 1)) for rows in heights), key=cost)


def size(tiling: Tiling, width: int) -> int:
    """The words of a strip."""
    words = tiling.keys // (1 + tiling.options.get("pairs", 0))
    return words * register_tile(tiling, width)[1] * tiling.options["lanes"]


@dataclass(frozen=True)
class _Strip:
    """Some columns of a block of V, whose rows are words."""

    v: Rows
    words: Floats
    memory: Pointer
    keys: Value
    column: Integer
    size: int

    @property
    def offsets(self) -> range:
        return range(0, self.size, self.v.lanes)

    def _places(self, word: Value) -> list[Pointer]:
        row = self.memory + word * (len(self.offsets) * self.v.lanes)
        return [row + offset for offset in self.offsets]

    def copy(self, word: Value) -> list[Value]:
        key, lanes = word * self.words.elements, self.v.lanes
        values = [
            self.words.across_rows(self.v, key, self.keys, self.column + i, min(lanes, self.size - i))
            for i in self.offsets
        ]
        for place, value in zip(self._places(word), values, strict=True):
            place.store(value)
        return values

    def load(self, word: Value) -> list[Value]:
        return [place.load(self.v.lanes) for place in self._places(word)]


class Strips:
    def __init__(
        self, tiling: Tiling, v: Rows, memory: Pointer, words: Floats, weights: Panels, acc: Accumulator
    ) -> None:
        self._v, self._memory, self._words, self._weights, self._acc = v, memory, words, weights, acc
        self._rows, self._vectors = register_tile(tiling, v.matrix.columns)

    def accumulate(self, rows: Value, keys: Value, span: Callable[[Value], Span], rescale: Pointer) -> None:
        """acc = rescale * acc + P V. `span` gives the keys of the panel that starts at a row."""
        per_word, height = self._words.elements, self._weights.height

        def words(row: Value) -> Span:
            first, end = span(row)
            return first // per_word, ceil_div(end, per_word)

        for column, count in chunks(self._v.matrix.columns, self._vectors * self._v.lanes):
            strip = _Strip(self._v, self._words, self._memory, keys, column, count)
            start = rows * 0
            # The first tile copies the keys that it uses, in the shadow of its multiply-adds.
            first, end = words(start)
            self._tile(strip, strip.copy, self._weights.at("scores", start), start, (first, end), rescale, 2)
            for limits in ((0, first), (end, ceil_div(keys, per_word))):
                for word in each(*limits):
                    strip.copy(word)
            for panel in each(0, rows, height):
                weights, used = self._weights.at("scores", panel), words(panel)
                for row in each(
                    select(panel.eq(0), self._rows, 0), minimum(rows - panel, height), self._rows
                ):
                    self._tile(strip, strip.load, weights + row, panel + row, used, rescale, 4)

    def _tile(
        self,
        strip: _Strip,
        read: Callable[[Value], list[Value]],
        weights: Pointer,
        row: Value,
        words: Span,
        rescale: Pointer,
        unroll: int,
    ) -> None:
        lanes, pitch = self._v.lanes, self._weights.height * self._words.elements

        def multiply(first: Value, count: int, acc: list[Value]) -> list[Value]:
            start = weights + first * pitch
            for i in range(count):
                scalars = [start + (i * pitch + j) for j in range(self._rows)]
                acc = outer_product(acc, scalars, read(first + i), self._words.multiply_add)
            return acc

        start = self._acc.at(row, strip.column)
        zeros = [vectors.splat(0.0, lanes)] * (self._rows * len(strip.offsets))
        for j, sums in enumerate(as_rows(fold_unrolled(*words, unroll, zeros, multiply), len(strip.offsets))):
            factor = (rescale + row + j).load()
            for offset, value in zip(strip.offsets, sums, strict=True):
                place = start + (j * self._acc.pitch + offset)
                place.store(fma(place.load(lanes), factor, value))
