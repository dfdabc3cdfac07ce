"""How fast: the tile sizes of a kernel. A schedule changes a result by rounding only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class WalkInputs:
    """What a tiling of one walk is chosen from."""

    products: tuple[tuple[str, str, int], ...]
    """For each, the types of the held and of the streamed matrix, and their columns."""
    values: tuple[tuple[str, int], ...]
    """The type and the columns of each matrix that is summed by weights."""
    softmax: bool = False
    """Whether the weights come from an online softmax, and so are from 0 to 1."""
    unnormalised: bool = False
    """Whether they are the scores of an attention, and so may all be tiny."""
    crossed: tuple[int, ...] = ()
    """The columns of each held matrix that is summed over the tile's rows."""
    factors: int = field(default=1, compare=False)
    """How many different terms weigh those two kinds of sum."""
    looks_up: bool = False
    adds: bool = False
    """Whether scores add to arrays of any layout."""
    repeats: bool = False
    """Whether a workgroup walks several tiles, one after the other."""
    most_rows: int | None = None
    """That a tile can have, if lists of blocks limit them."""
    loads: int = field(default=0, compare=False)
    """How many elements the mods read for one score, outside a `dot`. Registers cannot hold long rows."""
    dot: int = field(default=0, compare=False)
    """The length of the score's dot product of rows, if it has one."""


@dataclass(frozen=True)
class ScheduleInputs:
    """What is known of an attention while compiling, and so what a schedule is chosen from."""

    q_dtype: str
    k_dtype: str
    v_dtype: str
    depth: int
    """The head dim of Q and K."""
    width: int
    """The head dim of V."""
    group: int | None
    """Rows for each query position: the query heads that share a key head."""
    looks_up: bool = False
    """Whether a mask or a mod reads an array for each key, which takes registers."""
    normalizes: bool = True
    most_rows: int | None = None
    """That a tile can have, if lists of blocks limit them."""
    loads: int = field(default=0, compare=False)

    @property
    def walk(self) -> WalkInputs:
        products, values = ((self.q_dtype, self.k_dtype, self.depth),), ((self.v_dtype, self.width),)
        return WalkInputs(
            products,
            values,
            softmax=self.normalizes,
            unnormalised=not self.normalizes,
            looks_up=self.looks_up,
            most_rows=self.most_rows,
        )


@dataclass(frozen=True)
class Tiling:
    """One kernel's share of the work. In a walk over rows for a tile of keys, the two words swap."""

    rows: int
    """The most query rows of a workgroup."""
    keys: int
    """Keys per step of the key loop."""
    row_step: int
    """Rows are divided evenly among workgroups, in multiples of this."""
    threads: int = 1
    options: Mapping[str, int] = field(default_factory=dict)
    """Settings that only the target's back end reads."""

    def filled_rows(self, most: int | None) -> float:
        """The rows that a tile has on average, if it cannot reach across runs of `most`."""
        return self.rows if most is None else most / -(-most // self.rows)


@dataclass(frozen=True)
class Schedule:
    prefill: Tiling
    decode: Tiling
    """Takes each sequence whose rows fit one of its tiles."""
    workgroups: int
    """Keys are split until there are this many workgroups..."""
    split_keys: int
    """...but no part has fewer keys than this."""

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Schedule:
        return Schedule(**{**data, "prefill": Tiling(**data["prefill"]), "decode": Tiling(**data["decode"])})
