"""The first product of the prefill schedule, on panels of a few vectors of rows.

Q and the scores lie on the stack as [panel][column or key][row]. K is read in place if it can be.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention.fetch_queue import Queue
from rowmax.codegen.cpu.attention.instructions import words_of
from rowmax.codegen.cpu.attention.words import Floats, Place
from rowmax.codegen.cpu.rows import Rows, chunks, fold_chunks, unrolled_chunks
from rowmax.codegen.cpu.transposes import transpose
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import each, loop, when
from rowmax.ir.memory import Pointer
from rowmax.ir.types import round_up
from rowmax.ir.value import Integer, Value, as_value, ceil_div, maximum
from rowmax.schedule import Tiling

KEY_STEP = 8
"""Blocks are trimmed and padded to multiples of this, which every register tile's keys divide."""

Span = tuple[Integer, Value]
"""The first key that a panel works on and the end, counted from the start of the block."""


def height(tiling: Tiling) -> int:
    """The rows of a panel."""
    return tiling.options["panel"] * tiling.options["lanes"]


def area(tiling: Tiling) -> int:
    """The most sums of a register tile. AVX-512 and NEON have 32 registers."""
    options = tiling.options
    return 24 if options["lanes"] == 16 or options.get("neon") else options["panel"] * options["broadcasts"]


def _words(tiling: Tiling, depth: int) -> int:
    words = words_of(tiling)
    return round_up(-(-depth // words.elements), words.steps)


def key_pitch(tiling: Tiling, depth: int) -> int:
    """The distance between copied rows of K. A power of two would put a column in very few cache sets."""
    lanes = tiling.options["lanes"]
    padded = round_up(_words(tiling, depth), lanes)
    return padded + lanes if padded % 64 == 0 else padded


def sizes(tiling: Tiling, depth: int) -> dict[str, int]:
    """The words of each array."""
    rows = round_up(tiling.rows, height(tiling))
    return {"q": rows * _words(tiling, depth), "scores": rows * tiling.keys, "highest": rows}


@dataclass(frozen=True)
class Panel:
    """An array on the stack, as [panel][`length` columns or keys][row]."""

    memory: Pointer
    height: int
    length: int

    def at(self, row: Value, column: Integer = 0) -> Pointer:
        return (
            self.memory + (row // self.height * (self.length - 1) * self.height + row) + column * self.height
        )


class Panels:
    """One product. With `highest`, it also keeps there the maximum of each row's scores."""

    def __init__(
        self,
        tiling: Tiling,
        k: Rows,
        words: Floats,
        queue: Queue,
        held: Pointer,
        scores: Panel,
        copied: Pointer,
        highest: Pointer | None = None,
    ) -> None:
        self._k, self._words, self._queue, self._copied, self._highest = k, words, queue, copied, highest
        self._lanes, self._panel, self._broadcasts = (
            tiling.options[name] for name in ("lanes", "panel", "broadcasts")
        )
        self._depth, self.height = k.matrix.columns, height(tiling)
        self._q, self.scores = Panel(held, self.height, _words(tiling, self._depth)), scores
        self._pitch = key_pitch(tiling, self._depth)
        self._is_in_place = words.is_in_place(k.matrix)
        # On NEON each key holds a register too, and in a longer pass LLVM loads so early that it spills.
        self._unroll = 4 if tiling.options.get("neon") else 8
        self._room = area(tiling) - KEY_STEP * tiling.options.get("neon", 0)

    def load_queries(self, q: Rows, row: Value, scale: Value) -> None:
        """A vector of rows. Pairs are scaled after the product, since rounding again would cost accuracy."""
        words, rows, target = self._words, [q[row + lane] for lane in range(self._lanes)], self._q.at(row)
        for column, count in chunks(self._depth, self._lanes * words.elements):
            first = column // words.elements
            columns = words.of_steps(transpose([words.along_row(q, row, first, count) for row in rows]))
            for i, value in enumerate(columns[: round_up(-(-count // words.elements), words.steps)]):
                (target + (first + i) * self.height).store(value * scale if words.elements == 1 else value)

    def load_keys(self, count: Value) -> None:
        words, step = self._words, self._lanes * self._words.elements
        if self._is_in_place:
            return
        for key in each(0, count, words.steps):
            rows, target = [self._k[key + i] for i in range(words.steps)], self._copied + key * self._pitch
            for column, size in unrolled_chunks(self._depth, step, unroll=16):
                word = column // words.elements
                loaded = [words.along_row(self._k, row, word, size) for row in rows]
                for i, value in enumerate(words.of_factors(loaded)):
                    (target + (word + i * self._pitch)).store(value)

    def score(
        self, row: Value, end: Value, span: Callable[[Value], Span], scale: Value | None = None
    ) -> None:
        """The panel of the rows from `row` to `end`, times `scale` if `load_queries` left that out.

        `span` gives the keys of a vector. They start together, and a later vector ends no sooner. So
        as the keys go on, the register tile drops one vector after another.
        """
        lanes = self._lanes
        if self._highest is not None:
            for first in each(row, end, lanes):
                (self._highest + first).store(vectors.splat(LOWEST, lanes))

        def from_vector(first: Value, state: list[Value]) -> list[Value]:
            stop, left = span(first)[1], ceil_div(end - first, lanes)
            for count in range(self._panel, 0, -1):
                with when(left.eq(count)):
                    self._score(first, count, (state[0], stop), scale)
            return [stop]

        loop(row, end, lanes, [as_value(span(row)[0])], from_vector)

    def _score(self, row: Value, count: int, span: Span, scale: Value | None) -> None:
        lanes, q, scores = self._lanes, self._q.at(row), self.scores.at(row)
        broadcasts = KEY_STEP if count < self._panel and count * KEY_STEP <= self._room else self._broadcasts
        for key in each(*span, broadcasts):
            tile, first = self._score_tile(q, count, key, broadcasts), scores + key * self.height
            tile = tile if scale is None else [value * scale for value in tile]
            for n, value in enumerate(tile):
                (first + (n // count * self.height + n % count * lanes)).store(value)
            if self._highest is not None:
                for j in range(count):
                    highest = self._highest + row + j * lanes
                    highest.store(maximum(vectors.tree(maximum, tile[j::count]), highest.load(lanes)))

    def _score_tile(self, q: Pointer, count: int, key: Value, broadcasts: int) -> list[Value]:
        lanes, length, unroll = self._lanes, self._q.length, self._unroll if count == self._panel else 4
        keys = [self._words_of(key, i) for i in range(broadcasts)]
        fetch = self._queue.take(-(-length // unroll))
        # The words of a strided row cannot be loaded together.
        words = Floats() if self._is_in_place and self._k.matrix.column_stride is not None else self._words

        def multiply(start: Integer, size: int, acc: list[Value]) -> list[Value]:
            at = q + start * self.height
            fetch(start // unroll)

            def queries(step: int) -> Iterator[Value]:
                return ((at + (step * self.height + j * lanes)).load(lanes) for j in range(count))

            return words.add_along(acc, [words_from(start) for words_from in keys], queries, size)

        zeros = [vectors.splat(0.0, lanes)] * (broadcasts * count)
        return words.sums(fold_chunks(length, unroll, zeros, multiply), count)

    def _words_of(self, key: Value, offset: int) -> Callable[[Integer], Place]:
        """Where the words of the key `key + offset` are, from some word on."""
        if not self._is_in_place:
            copy = self._copied + key * self._pitch + offset * self._pitch
            return lambda start: (copy + start).__add__
        row, elements = self._k[key + offset], self._words.elements
        return lambda start: lambda step: self._k.at(row, (start + step) * elements).as_type("float32")
