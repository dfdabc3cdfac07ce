"""The arrays that the mods of one call read, and reads that stay in bounds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmax.trace.expr import Expr, dim, load, maximum, minimum, select
from rowmax.trace.ranges import StaticRanges
from rowmax.trace.table import contents


@dataclass(frozen=True)
class Slot:
    """A kernel's input that holds a table. It names no contents and no sizes, so neither recompiles."""

    position: int
    dtype: str
    rank: int

    def __str__(self) -> str:
        return f"table{self.position}"


class Tables(Mapping[str, NDArray[Any]]):
    """Collects the arrays in the order of their first use. `arrays[i]` is the value of `slots[i]`.

    As a mapping it gives, by a slot's name, what its array holds now. That differs from `arrays` for the
    types that must be converted, such as float64.
    """

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        self.slots: list[Slot] = []
        # Holding each source keeps its id from being reused.
        self._seen: dict[int, tuple[Any, Slot]] = {}

    def slot(self, source: Any) -> Slot:
        """The slot of an array or a tensor. One with no axes gets one, of length 1."""
        if id(source) not in self._seen:
            array, dtype = contents(source)
            self.arrays.append(array if array.ndim else array.reshape(1))
            self.slots.append(Slot(len(self.slots), dtype, self.arrays[-1].ndim))
            self._seen[id(source)] = source, self.slots[-1]
        return self._seen[id(source)][1]

    def whole(self, source: Any) -> Expr | None:
        """What an array means where a number is wanted; nothing, in a mod."""
        return None

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[str]:
        return map(str, self.slots)

    def __getitem__(self, name: str) -> NDArray[Any]:
        for source, slot in self._seen.values():
            if str(slot) == name:
                return np.atleast_1d(contents(source)[0])
        raise KeyError(name)


def clamped_load(source: Any, indices: Sequence[Expr], static: StaticRanges) -> Expr:
    """Read `source`, which is not empty, at the element nearest to `indices`.

    An index that may be negative counts from the end first.
    """
    clamped = []
    for axis, index in enumerate(indices):
        size = dim(source, axis)
        if static[index][0] < 0:
            index = maximum(select(index < 0, index + size, index), 0)
        clamped.append(index if index.is_const(0) else minimum(index, size - 1))
    return load(source, *clamped)
