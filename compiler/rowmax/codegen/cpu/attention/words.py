"""What a 32-bit lane holds in the prefill products, and how a register tile multiplies such words.

A word is one f32, or two bf16. Either is carried as an f32, whose bits loads, stores and shuffles keep.
A tile is row-major: each of its rows belongs to one factor, and holds a few vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rowmax.codegen.cpu.microkernel import outer_product
from rowmax.codegen.cpu.rows import Rows
from rowmax.codegen.matrix import Matrix
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, fma, intrinsic, select

_HIGH_HALF = -0x10000

Tile = list[Value]
Place = Callable[[int], Pointer]
"""Where the word at each step of a sum is."""
Vectors = Callable[[int], Iterable[Value]]
"""Loads the vectors of a step, perhaps only as each is asked for."""


class Floats:
    elements = 1
    steps = 1
    """How many words along a sum one instruction takes."""

    def is_in_place(self, matrix: Matrix) -> bool:
        """Whether each word can be loaded from where the matrix lies."""
        return matrix.dtype == "float32"

    def along_row(self, rows: Rows, row: Value, first: Integer, count: int) -> Value:
        """Words of neighbouring columns: `count` elements, from the word `first` on."""
        return rows.load(row, first, count)

    def across_rows(self, rows: Rows, row: Value, end: Value, column: Integer, count: int) -> Value:
        """Words of neighbouring rows, from `row` on. Rows from `end` on are zeros."""
        return rows.load(rows[row], column, count)

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        return fma(a, b, acc)

    def add_along(self, tile: Tile, factors: Sequence[Place], read: Vectors, steps: int) -> list[Value]:
        """Some steps of a product in which each factor has a row of words."""
        for step in range(steps):
            vectors = list(read(step))
            tile = outer_product(tile, [at(step) for at in factors], vectors, self.multiply_add)
        return tile

    def add_across(self, tile: Tile, first: Place, read: Vectors, steps: int) -> Tile:
        """The same where the factors of a step lie side by side."""
        for step in range(steps):
            vectors, at = list(read(step)), first(step)
            factors = [at + i for i in range(len(tile) // len(vectors))]
            tile = outer_product(tile, factors, vectors, self.multiply_add)
        return tile

    def of_steps(self, vectors: Sequence[Value]) -> Sequence[Value]:
        """The vectors of consecutive steps, as the products want them stored."""
        return vectors

    def of_factors(self, vectors: Sequence[Value]) -> Sequence[Value]:
        """The same of words along the rows of consecutive factors."""
        return vectors

    def sums(self, tile: Tile, width: int) -> Tile:
        """What a tile of `width` vectors a row has summed."""
        return tile


@dataclass(frozen=True)
class Pairs(Floats):
    """Without `is_native` the instruction is spelled out, slowly, so that any machine can test the rest."""

    is_native: bool
    elements = 2

    def is_in_place(self, matrix: Matrix) -> bool:
        return matrix.column_stride is None and matrix.columns % 2 == 0

    def along_row(self, rows: Rows, row: Value, first: Integer, count: int) -> Value:
        return rows.load_bits(row, first * 2, count, 2 * rows.lanes).bitcast("float32")

    def across_rows(self, rows: Rows, row: Value, end: Value, column: Integer, count: int) -> Value:
        low, high = (
            rows.load_bits(rows[row + i], column, count, rows.lanes).to("int32", signed=False) for i in (0, 1)
        )
        return (low | select(row + 1 < end, high << 16, 0)).bitcast("float32")

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        if self.is_native:
            halves = [x.bitcast("int16").bitcast("bfloat16") for x in (a, b)]
            result = intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{32 * acc.lanes}", [acc, *halves], acc.type)
            assert result is not None
            return result
        for x, y in zip(_elements(a), _elements(b), strict=True):
            acc = fma(x, y, acc)
        return acc


def _elements(words: Value) -> list[Value]:
    """Both halves of each word, as f32."""
    bits = words.bitcast("int32")
    return [(bits << 16).bitcast("float32"), (bits & _HIGH_HALF).bitcast("float32")]


def pair_weights(weights: Sequence[Value]) -> Value:
    """Two vectors of weights, rounded to bf16. A NaN may be lost, but the row's sum has it already."""
    low, high = (weight.bitcast("int32") + 0x8000 for weight in weights)
    return (((low >> 16) & 0xFFFF) | (high & _HIGH_HALF)).bitcast("float32")
