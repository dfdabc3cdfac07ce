"""How a tile of Q, K or V lies in shared memory. Offsets and sizes count elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from rowmax.codegen.gpu.vectors import round_up
from rowmax.ir.value import Value

CHUNK = 8
"""The neighbouring columns that one thread moves from global to shared memory."""

Index = TypeVar("Index", int, Value)


@dataclass(frozen=True)
class RowMajor:
    """Rows padded by one read, which puts the same column of neighbouring rows in other banks."""

    rows: int
    columns: int
    unit: int
    """The elements of one read."""

    @property
    def size(self) -> int:
        return self.rows * (self.columns + self.unit)

    def offset(self, row: Index, column: Index) -> Index:
        return row * (self.columns + self.unit) + column


@dataclass(frozen=True)
class Transposed:
    """For a chip that cannot transpose as it reads: `unit` consecutive rows of one column are neighbours.

    The order is [row // unit][column % 8][column // 8][row % unit]. So the threads that write the chunks
    of a row fill consecutive units, and with the third axis padded so do the banks of 16 columns.
    """

    rows: int
    columns: int
    unit: int

    @property
    def _stripe(self) -> int:
        chunks = self.columns // CHUNK
        # The banks serve 8 reads of 16 bytes at a time, or 16 narrower ones.
        return (chunks | 1 if self.unit == 8 else round_up(chunks - 2, 4) + 2) * self.unit

    @property
    def size(self) -> int:
        return self.rows // self.unit * CHUNK * self._stripe

    def offset(self, row: Index, column: Index) -> Index:
        stripe = row // self.unit * CHUNK + column % CHUNK
        return stripe * self._stripe + column // CHUNK * self.unit + row % self.unit


Layout = RowMajor | Transposed
