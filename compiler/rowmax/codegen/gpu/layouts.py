"""How a tile of Q, K or V lies in shared memory. Offsets and sizes count elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from rowmax.ir.types import round_up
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
    skew: int = 0
    """More padding after every 8 rows, for lanes that read rows 0 to 3 and 8 to 11 together."""
    is_padded: bool = True

    @property
    def size(self) -> int:
        return self.offset(self.rows, 0)

    def offset(self, row: Index, column: Index) -> Index:
        if not self.is_padded:
            return row * self.columns + column
        return row * (self.columns + self.unit) + row // 8 * self.skew + column


@dataclass(frozen=True)
class Transposed:
    """For a chip that cannot transpose as it reads: `unit` consecutive rows of one column are neighbours.

    The order is [row // unit][column % 8][column // 8][row % unit]. So the threads that write the chunks
    of a row fill consecutive units. The third axis is padded so that the reads of a tile use every bank.
    """

    rows: int
    columns: int
    unit: int
    paired: bool
    """Whether the lanes that the banks serve together read columns c and c + 8, or just 8 neighbours."""

    @property
    def _stripe(self) -> int:
        chunks = self.columns // CHUNK
        return (round_up(chunks - 2, 4) + 2 if self.paired else chunks | 1) * self.unit

    @property
    def size(self) -> int:
        return self.rows // self.unit * CHUNK * self._stripe

    def offset(self, row: Index, column: Index) -> Index:
        stripe = row // self.unit * CHUNK + column % CHUNK
        return stripe * self._stripe + column // CHUNK * self.unit + row % self.unit


Layout = RowMajor | Transposed
