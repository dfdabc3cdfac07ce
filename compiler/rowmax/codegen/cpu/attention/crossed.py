"""The product that sums over a tile's rows, and adds to each key's row in memory.

With it one walk gives the gradients of both sides, and no score is computed twice.
"""

from __future__ import annotations

from collections.abc import Callable

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention import strips
from rowmax.codegen.cpu.attention.instructions import words_of
from rowmax.codegen.cpu.attention.panels import Panel, Span
from rowmax.codegen.cpu.microkernel import as_rows
from rowmax.codegen.cpu.rows import Rows, chunks, fold_chunks
from rowmax.ir.control import branch, each, loop, when
from rowmax.ir.memory import Pointer
from rowmax.ir.types import round_up
from rowmax.ir.value import Integer, Value, ceil_div, fma
from rowmax.schedule import Tiling

_UNROLL = 8


def _register_tile(tiling: Tiling, width: int) -> tuple[int, int]:
    """Keys, which divide the step that spans are trimmed by, and vectors of columns."""
    return strips.fastest_tile(tiling, width, (4,) if tiling.options.get("neon") else (4, 8))


def size(tiling: Tiling, width: int) -> int:
    """The floats of a strip."""
    lanes = tiling.options["lanes"]
    return round_up(tiling.rows, lanes) * _register_tile(tiling, width)[1] * lanes


class CrossedProduct:
    """The held rows are copied to `strip`, a register tile's columns at a time, where they stay in L1."""

    def __init__(self, tiling: Tiling, weights: Panel, held: Rows, target: Rows, strip: Pointer) -> None:
        self.weights, self.held, self._target, self._strip = weights, held, target, strip
        self._lanes, self._width, self._words = held.lanes, held.matrix.columns, words_of(tiling)
        self._keys, self._vectors = _register_tile(tiling, self._width)

    def add(self, rows: Value, keys: Value, span: Callable[[Value], Span] | None) -> None:
        """`span` gives the keys for which a vector of rows has weights, unless all have them for all."""
        lanes = self._lanes
        for column, count in chunks(self._width, self._vectors * lanes):
            parts = [(column + i, min(lanes, count - i)) for i in range(0, count, lanes)]
            self._copy(rows, parts)
            for key in each(0, keys, self._keys):
                for i, sums in enumerate(as_rows(self._tile(rows, key, len(parts), span), len(parts))):
                    with when(key + i < keys):
                        address = self._target[key + i]
                        for part, value in zip(parts, sums, strict=True):
                            self._target.store(address, *part, self._target.load(address, *part) + value)

    def add_one(self, row: Value, key: Value) -> None:
        weight, source, address = self.weights.at(row, key).load(), self.held[row], self._target[key]
        for part in chunks(self._width, self._lanes):
            total = fma(weight, self.held.load(source, *part), self._target.load(address, *part))
            self._target.store(address, *part, total)

    def _copy(self, rows: Value, parts: list[tuple[Integer, int]]) -> None:
        """Zeros pad the last vector of rows, whose spare lanes have weights too."""
        lanes = self._lanes
        for row in each(0, rows):
            address, place = self.held[row], self._strip + row * (len(parts) * lanes)
            for i, part in enumerate(parts):
                (place + i * lanes).store(self.held.load(address, *part))
        for vector in each(rows * len(parts), ceil_div(rows, lanes) * lanes * len(parts)):
            (self._strip + vector * lanes).store(vectors.splat(0.0, lanes))

    def _tile(self, rows: Value, key: Value, count: int, span: Callable[[Value], Span] | None) -> list[Value]:
        lanes, pitch = self._lanes, self.weights.height

        def add_vector(row: Value, acc: list[Value]) -> list[Value]:
            weights, strip = self.weights.at(row, key), self._strip + row * (count * lanes)

            def multiply(start: Integer, size: int, acc: list[Value]) -> list[Value]:
                def values(step: int) -> list[Value]:
                    return [(strip + ((start + step) * count + n) * lanes).load(lanes) for n in range(count)]

                factors = [(weights + (start + n * pitch)).__add__ for n in range(self._keys)]
                return self._words.add_along(acc, factors, values, size)

            if span is None:
                return fold_chunks(lanes, _UNROLL, acc, multiply)
            first, end = span(row)
            return branch(
                (key >= first) & (key < end), acc, lambda: fold_chunks(lanes, _UNROLL, acc, multiply)
            )

        return loop(0, rows, lanes, [vectors.splat(0.0, lanes)] * (self._keys * count), add_vector)
