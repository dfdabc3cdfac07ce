"""The second product of the prefill schedule: weights are broadcast against vectors of V's columns.

V is copied to the stack in strips a register tile wide, so a strip stays in L1 while all rows use it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention import panels
from rowmax.codegen.cpu.attention.accumulator import Accumulator
from rowmax.codegen.cpu.attention.fetch_queue import Queue
from rowmax.codegen.cpu.attention.panels import Panel, Span
from rowmax.codegen.cpu.attention.words import Floats, Place, Vectors
from rowmax.codegen.cpu.rows import Rows, chunks, fold_unrolled
from rowmax.ir.control import each, when
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, as_value, ceil_div, fma, minimum, select
from rowmax.schedule import Tiling

_UNROLL = 4
FEW_ROWS = 16
"""With no more, the other tiles are too few to fetch the next K, so the one that copies V fetches too."""


def register_tile(tiling: Tiling, width: int) -> tuple[int, int]:
    heights = (4, 8, 12) if tiling.options.get("neon") else (4, 6, 8)
    return fastest_tile(tiling, width, [rows for rows in heights if panels.height(tiling) % rows == 0])


def fastest_tile(tiling: Tiling, width: int, heights: Sequence[int]) -> tuple[int, int]:
    """Rows, and vectors of columns: the fastest that the registers hold."""
    lanes = tiling.options["lanes"]
    area, count = panels.area(tiling), -(-width // lanes)
    # NEON loads four factors at once, and its four pipes each overlap four multiply-adds.
    per_load, overlap = (4, 16) if tiling.options.get("neon") else (1, 8)

    def cost(tile: tuple[int, int]) -> tuple[float, int]:
        """Per row and key. As many loads as multiply-adds start in a cycle."""
        rows, most = tile
        strips, loads = [min(most, count - first) for first in range(0, count, most)], rows / per_load
        slots = (max(rows * n, loads + n, overlap) + (loads + n) / 8 + (n < most) for n in strips)
        return sum(slots) / rows, rows

    return min(((rows, n) for rows in heights for n in range(1, max(area // rows, 1) + 1)), key=cost)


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
    is_first: Value
    """Whether the accumulator holds nothing yet."""

    @property
    def offsets(self) -> range:
        return range(0, self.size, self.v.lanes)

    def _places(self, word: Value) -> list[Pointer]:
        row = self.memory + word * (len(self.offsets) * self.v.lanes)
        return [row + offset for offset in self.offsets]

    def _gather(self, word: Value, offset: int) -> Value:
        key, count = word * self.words.elements, min(self.v.lanes, self.size - offset)
        return self.words.across_rows(self.v, key, self.keys, self.column + offset, count)

    def copy(self, first: Value) -> Vectors:
        """Copy the words that one instruction takes."""
        steps = range(self.words.steps)
        columns = [self.words.of_steps([self._gather(first + i, at) for i in steps]) for at in self.offsets]
        for i in steps:
            for place, column in zip(self._places(first + i), columns, strict=True):
                place.store(column[i])
        return lambda step: [column[step] for column in columns]

    def load(self, first: Value) -> Vectors:
        return lambda step: [place.load(self.v.lanes) for place in self._places(first + step)]


def _every(first: Pointer, pitch: int) -> Place:
    return lambda step: first + step * pitch


class Strips:
    def __init__(
        self,
        tiling: Tiling,
        v: Rows,
        words: Floats,
        queue: Queue,
        weights: Panel,
        acc: Accumulator,
        copied: Pointer,
        rescale: Pointer | None = None,
    ) -> None:
        self.values, self.weights, self._words, self._queue = v, weights, words, queue
        self._acc, self._copied, self._rescale = acc, copied, rescale
        self._rows, self._vectors = register_tile(tiling, v.matrix.columns)
        self._has_few_rows = tiling.rows <= FEW_ROWS

    def accumulate(self, rows: Value, keys: Value, span: Callable[[Value], Span], is_first: Value) -> None:
        """acc = rescale * acc + P V. `span` gives the keys of a row, as for `Panels.score`."""
        per_pass, height = self._words.elements * self._words.steps, self.weights.height

        def passes(row: Value) -> Span:
            first, end = span(minimum(row + self._rows, rows) - 1)
            return first // per_pass, ceil_div(end, per_pass)

        for column, count in chunks(self.values.matrix.columns, self._vectors * self.values.lanes):
            strip = _Strip(self.values, self._words, self._copied, keys, column, count, is_first)
            # The first tile copies the keys that it uses, in the shadow of its multiply-adds.
            start = as_value(0)
            first, end = passes(start)
            self._tile(strip, strip.copy, self.weights.at(start), start, (first, end), 2)
            for limits in ((0, first), (end, ceil_div(keys, per_pass))):
                for number in each(*limits):
                    strip.copy(number * self._words.steps)
            for panel in each(0, rows, height):
                weights, done = self.weights.at(panel), select(panel.eq(0), self._rows, 0)
                for row in each(done, minimum(rows - panel, height), self._rows):
                    self._tile(strip, strip.load, weights + row, panel + row, passes(panel + row), _UNROLL)

    def _tile(
        self,
        strip: _Strip,
        read: Callable[[Value], Vectors],
        weights: Pointer,
        row: Value,
        passes: Span,
        unroll: int,
    ) -> None:
        """Each pass takes the keys of one instruction."""
        words, lanes, width = self._words, self.values.lanes, len(strip.offsets)
        pitch = self.weights.height * words.elements
        fetches = unroll == _UNROLL or self._has_few_rows
        fetch = self._queue.take((passes[1] - passes[0]) // unroll if fetches else 0)

        def multiply(first: Value, count: int, acc: list[Value]) -> list[Value]:
            start = weights + first * (words.steps * pitch)
            if fetches and count == unroll:
                fetch((first - passes[0]) // unroll)
            for i in range(0, count * words.steps, words.steps):
                factors = _every(start + i * pitch, pitch)
                acc = words.add_across(acc, factors, read(first * words.steps + i), words.steps)
            return acc

        start = self._acc.at(row, strip.column)
        tile = fold_unrolled(*passes, unroll, [vectors.splat(0.0, lanes)] * (self._rows * width), multiply)
        self._add(start, row, words.sums(tile, width), strip)

    def _add(self, start: Pointer, row: Value, tile: list[Value], strip: _Strip) -> None:
        width = len(strip.offsets)
        places = [start + (j * self._acc.pitch + at) for j in range(self._rows) for at in strip.offsets]
        with when(strip.is_first):
            for place, value in zip(places, tile, strict=True):
                place.store(value)
        with when(~strip.is_first):
            for n, (place, value) in enumerate(zip(places, tile, strict=True)):
                old = place.load(self.values.lanes)
                factor = None if self._rescale is None else (self._rescale + row + n // width).load()
                place.store(old + value if factor is None else fma(old, factor, value))
