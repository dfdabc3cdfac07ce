"""Register tiles for Arm: multiplying f32 by a lane, and bf16 by the matrix instruction."""

from __future__ import annotations

from collections.abc import Sequence

from rowmax.codegen.cpu.attention.words import Floats, Pairs, Place, Tile, Vectors
from rowmax.codegen.cpu.microkernel import add_outer, as_rows, lane_of
from rowmax.codegen.cpu.rows import Rows, load
from rowmax.codegen.matrix import Matrix
from rowmax.ir.value import Integer, Value, fma, integers, intrinsic, shuffle

LANES = 4


class Lanes(Floats):
    """One load brings four factors, since FMLA can take a factor from any lane of a register."""

    def add_along(self, tile: Tile, factors: Sequence[Place], read: Vectors, steps: int) -> list[Value]:
        tile, width = list(tile), len(tile) // len(factors)
        for first in range(0, steps, LANES):
            count = min(LANES, steps - first)
            runs = [load(at(first), count, LANES) for at in factors]
            for lane in range(count):
                # Vector by vector, since the registers cannot hold them all beside the factors.
                for j, vector in enumerate(read(first + lane)):
                    for n, run in zip(range(j, len(tile), width), runs, strict=True):
                        tile[n] = fma(lane_of(run, lane), vector, tile[n])
        return tile

    def add_across(self, tile: Tile, first: Place, read: Vectors, steps: int) -> Tile:
        for step in range(steps):
            vectors = list(read(step))
            runs = [(first(step) + i).load(LANES) for i in range(0, len(tile) // len(vectors), LANES)]
            tile = add_outer(tile, [lane_of(run, lane) for run in runs for lane in range(LANES)], vectors)
        return tile


class Matrices(Pairs):
    """BFMMLA adds the 2 x 2 dot products of two operands, each of which holds two rows of two words.

    So it takes two steps and two factors at once. Where other tiles have a vector of sums for each of two
    factors, this one has their first two lanes in one register and their last two in the other.
    """

    steps = 2

    def is_in_place(self, matrix: Matrix) -> bool:
        return False

    def across_rows(self, rows: Rows, row: Value, end: Value, column: Integer, count: int) -> Value:
        low, high = (rows.load_bits(rows[row + i], column, count, LANES) for i in (0, 1))
        exists = (integers([0, 1] * LANES, "int16") < (end - row).to("int16")).to("int16")
        return (shuffle(low, high, [0, 4, 1, 5, 2, 6, 3, 7]) & -exists).bitcast("float32")

    def of_steps(self, vectors: Sequence[Value]) -> Sequence[Value]:
        pairs = as_rows(vectors, 2)
        return [shuffle(a, b, [i, i + 4, i + 1, i + 5]) for a, b in pairs for i in (0, 2)]

    def of_factors(self, vectors: Sequence[Value]) -> Sequence[Value]:
        pairs = as_rows(vectors, 2)
        return [shuffle(a, b, [i, i + 1, i + 4, i + 5]) for a, b in pairs for i in (0, 2)]

    def sums(self, tile: Tile, width: int) -> Tile:
        result: list[Value] = []
        for rows in as_rows(tile, 2 * width):
            columns = [self.of_factors(rows[j::width]) for j in range(width)]
            result += [column[i] for i in (0, 1) for column in columns]
        return result

    def add_along(self, tile: Tile, factors: Sequence[Place], read: Vectors, steps: int) -> list[Value]:
        for step in range(0, steps, 2):
            squares = [at(step - step % LANES).load(LANES) for at in factors[step // 2 % 2 :: 2]]
            tile = add_outer(tile, squares, [*read(step), *read(step + 1)], self._multiply)
        return tile

    def add_across(self, tile: Tile, first: Place, read: Vectors, steps: int) -> Tile:
        for step in range(0, steps, 2):
            vectors = [*read(step), *read(step + 1)]
            rows = range(0, 2 * len(tile) // len(vectors), LANES)
            squares = [(first(step + i) + row).load(LANES) for row in rows for i in (0, 1)]
            tile = add_outer(tile, squares, vectors, self._multiply)
        return tile

    def _multiply(self, a: Value, b: Value, acc: Value) -> Value:
        if self.is_native:
            halves = [x.bitcast("int16").bitcast("bfloat16") for x in (a, b)]
            result = intrinsic("llvm.aarch64.neon.bfmmla", [acc, *halves], acc.type)
            assert result is not None
            return result
        for i in (0, 1):
            acc = self.multiply_add(shuffle(a, a, [i, i, i + 2, i + 2]), shuffle(b, b, [i, i + 2] * 2), acc)
        return acc
