"""The two products of the prefill schedule, on panels of a few vectors of rows.

Q, the scores and the accumulator lie on the stack as [vector of rows][column or key][lane]. V is copied
there too, and so is K unless it can be read in place; they take turns in one array.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rowmax.codegen.cpu import vectors
from rowmax.codegen.cpu.lookahead import Lookahead
from rowmax.codegen.cpu.microkernel import as_rows, outer_product
from rowmax.codegen.cpu.rows import Rows, chunks, fold_chunks, fold_unrolled
from rowmax.codegen.cpu.words import Floats, pair_weights
from rowmax.ir.control import each, loop
from rowmax.ir.memory import Pointer
from rowmax.ir.types import round_up
from rowmax.ir.value import Integer, Value, ceil_div, fma
from rowmax.schedule import Tiling

KEY_STEP = 8
"""Blocks are trimmed and padded to multiples of this, which every register tile's keys divide."""
_UNROLL = 4

Span = tuple[Integer, Value]
"""The first key that a panel works on and the end, counted from the start of the block."""


def _pitch(words: int, lanes: int) -> int:
    """The distance between packed rows. A power of two would put a column in very few cache sets."""
    padded = round_up(words, lanes)
    return padded + lanes if padded % 64 == 0 else padded


def sizes(tiling: Tiling, depth: int, width: int) -> dict[str, int]:
    """The words of each array."""
    rows, keys, lanes = tiling.rows, tiling.keys, tiling.options["lanes"]
    per_word = 1 + tiling.options.get("pairs", 0)
    q_words = -(-depth // per_word)
    packed = max(keys * _pitch(q_words, lanes), keys // per_word * _pitch(width, lanes))
    return {"q": rows * q_words, "acc": rows * width, "scores": rows * keys, "packed": packed}


@dataclass(frozen=True)
class Panel:
    """A register tile: `count` vectors of rows from `vector` on, by `broadcasts` keys or columns."""

    vector: Value
    count: int
    broadcasts: int


class Panels:
    def __init__(
        self,
        tiling: Tiling,
        k: Rows,
        v: Rows,
        stack: Mapping[str, Pointer],
        words: Floats,
        lookahead: Lookahead,
    ) -> None:
        self._options, self._k, self._v, self._stack = tiling.options, k, v, stack
        self._words, self._lookahead, self._lanes = words, lookahead, tiling.options["lanes"]
        self._depth, self._width = k.matrix.columns, v.matrix.columns
        self._lengths = {"q": -(-self._depth // words.elements), "acc": self._width, "scores": tiling.keys}
        self._k_pitch, self._v_pitch = (_pitch(self._lengths[name], self._lanes) for name in ("q", "acc"))

    def at(self, name: str, vector: Integer, index: Integer = 0) -> Pointer:
        return self._stack[name] + (vector * self._lengths[name] + index) * self._lanes

    def each(self, count: Value) -> Iterator[Panel]:
        """The panels of `count` vectors. Narrow ones take the rest."""
        panel = self._options["panel"]
        whole = count // panel * panel
        yield from (Panel(vector, panel, self._options["broadcasts"]) for vector in each(0, whole, panel))
        if panel > 1:
            yield from (Panel(vector, 1, KEY_STEP) for vector in each(whole, count))

    def load_queries(self, q: Rows, vector: Value, scale: Value) -> None:
        """Pairs are scaled after the product, since rounding them again would cost accuracy."""
        words, rows = self._words, [q[vector * self._lanes + lane] for lane in range(self._lanes)]
        for column, count in chunks(self._depth, self._lanes * words.elements):
            first = column // words.elements
            columns = vectors.transpose([words.along_row(q, row, first, count) for row in rows])
            for i, value in enumerate(columns[: -(-count // words.elements)]):
                self.at("q", vector, first + i).store(value * scale if words.elements == 1 else value)

    def load_keys(self, count: Value) -> None:
        words, step = self._words, self._lanes * self._words.elements
        if words.is_in_place(self._k):
            return
        for key in each(0, count):
            row, target = self._k[key], self._stack["packed"] + key * self._k_pitch
            for start, size in chunks(self._depth, 16 * step):
                for offset in range(0, size, step):
                    word = (start + offset) // words.elements
                    (target + word).store(words.along_row(self._k, row, word, min(step, size - offset)))

    def load_values(self, count: Value) -> Value:
        """Gives a sum of zeros that is NaN if a value is not finite."""
        words, lanes = self._words, self._lanes

        def copy_row(key: Value, state: list[Value]) -> list[Value]:
            target = self._stack["packed"] + key // words.elements * self._v_pitch

            def copy(start: Integer, size: int, state: list[Value]) -> list[Value]:
                offsets = range(0, size, lanes)
                values = [
                    words.across_rows(self._v, key, count, start + i, min(lanes, size - i)) for i in offsets
                ]
                for offset, value in zip(offsets, values, strict=True):
                    (target + (start + offset)).store(value)
                # A sum that overflows only sends finite values down the careful path.
                total = vectors.tree(Value.__add__, [part for value in values for part in words.parts(value)])
                return [fma(total, 0.0, state[0])]

            return fold_chunks(self._width, 16 * lanes, state, copy)

        return loop(0, count, words.elements, [vectors.splat(0.0, lanes)], copy_row)[0]

    def score(self, panel: Panel, span: Span, scale: Value) -> None:
        for key in each(*span, panel.broadcasts):
            scores = self.at("scores", panel.vector, key)
            for i, row in enumerate(as_rows(self._score_tile(panel, key), panel.count)):
                for j, value in enumerate(row):
                    place = scores + (j * self._lengths["scores"] + i) * self._lanes
                    place.store(value if self._words.elements == 1 else value * scale)

    def _score_tile(self, panel: Panel, key: Value) -> list[Value]:
        lanes, length, q = self._lanes, self._lengths["q"], self.at("q", panel.vector)
        if self._words.is_in_place(self._k):
            keys = [Pointer.at(self._k[key + i], "float32") for i in range(panel.broadcasts)]
        else:
            first = self._stack["packed"] + key * self._k_pitch
            keys = [first + i * self._k_pitch for i in range(panel.broadcasts)]

        def multiply(start: Integer, size: int, acc: list[Value]) -> list[Value]:
            at, rows = q + start * lanes, [row + start for row in keys]
            self._advance(size * panel.broadcasts, panel)
            for d in range(size):
                queries = [(at + (j * length + d) * lanes).load(lanes) for j in range(panel.count)]
                acc = outer_product(acc, [row + d for row in rows], queries, self._words.multiply_add)
            return acc

        return fold_chunks(
            length, _UNROLL, [vectors.splat(0.0, lanes)] * (panel.broadcasts * panel.count), multiply
        )

    def accumulate(self, panel: Panel, span: Span) -> None:
        """acc = rescale * acc + P V. The weights are padded with zeros to a whole word."""
        per_word = self._words.elements
        if per_word > 1:
            for key in each(*span, per_word):
                for at in (self.at("scores", panel.vector + j, key) for j in range(panel.count)):
                    at.store(
                        pair_weights([(at + i * self._lanes).load(self._lanes) for i in range(per_word)])
                    )
        for column, size in chunks(self._width, panel.broadcasts):
            self._accumulate_tile(panel, (span[0] // per_word, ceil_div(span[1], per_word)), column, size)

    def _accumulate_tile(self, panel: Panel, words: Span, column: Integer, size: int) -> None:
        lanes, keys, per_word, count = self._lanes, self._lengths["scores"], self._words.elements, panel.count
        start = self.at("acc", panel.vector, column)
        tile = [start + (j * self._width + i) * lanes for i in range(size) for j in range(count)]
        rescale = [(self._stack["rescale"] + (panel.vector + j) * lanes).load(lanes) for j in range(count)]

        def multiply(word: Value, unroll: int, acc: list[Value]) -> list[Value]:
            scores = self.at("scores", panel.vector, word * per_word)
            values = self._stack["packed"] + (word * self._v_pitch + column)
            self._advance(unroll * size, panel)
            for u in range(unroll):
                weights = [(scores + (j * keys + u * per_word) * lanes).load(lanes) for j in range(count)]
                row = [values + (u * self._v_pitch + i) for i in range(size)]
                acc = outer_product(acc, row, weights, self._words.multiply_add)
            return acc

        acc = [at.load(lanes) * rescale[n % count] for n, at in enumerate(tile)]
        for at, value in zip(tile, fold_unrolled(*words, _UNROLL, acc, multiply), strict=True):
            at.store(value)

    def work(self, vector_count: Value, keys: Value) -> Value:
        """Of a block, in the units that the lookahead is told of."""
        return vector_count * keys * self._work_per_key

    @property
    def _work_per_key(self) -> int:
        return self._lengths["q"] * self._words.elements + self._width

    def _advance(self, words: int, panel: Panel) -> None:
        self._lookahead.advance(words * self._words.elements * panel.count, panel.count * self._work_per_key)
