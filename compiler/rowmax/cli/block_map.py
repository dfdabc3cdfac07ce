"""What a kernel does with each block of one sequence and key head: its own analysis, evaluated in NumPy."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from rowmax.descriptions import variant
from rowmax.descriptions.attention import describe
from rowmax.descriptions.variant import Mods
from rowmax.errors import ArgumentError
from rowmax.expr import nodes as ex
from rowmax.expr.bounds import bounds
from rowmax.expr.evaluate import evaluate
from rowmax.expr.exclusion import split_bias, split_exclusion
from rowmax.expr.faults import guard
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import KEY, ROW, Array
from rowmax.passes import cells
from rowmax.passes.blocks import Blocks
from rowmax.schedule import Tiling
from rowmax.spec import AttentionSpec
from rowmax.target import Target
from rowmax_runtime.lazy import lazy

MAX_BLOCKS = 2**25
_MAX_COUNTED_SCORES = 2**26
_MAX_SURVEYED_SCORES = 2**31
_SCORES_AT_ONCE = 2**20
_FIRST_ROW, _LAST_ROW, _FIRST_KEY, _LAST_KEY = map(ex.var, ("first_row", "last_row", "first_key", "last_key"))


class Kind(enum.IntEnum):
    SKIPPED = 0
    PARTIAL = 1
    FULL = 2


@dataclass(frozen=True)
class Strip:
    """One workgroup's rows. Block i has the keys from `edges[i]` up to `edges[i + 1]`; none lie outside."""

    first_row: int
    end_row: int
    edges: np.ndarray
    kinds: np.ndarray

    def keys_before(self, kind: Kind, positions: np.ndarray) -> np.ndarray:
        """How many keys before each position are in a block of this kind."""
        if kind is Kind.SKIPPED:
            computed = self.keys_before(Kind.PARTIAL, positions) + self.keys_before(Kind.FULL, positions)
            return np.asarray(positions - computed)
        running = np.concatenate([[0], np.cumsum(np.diff(self.edges) * (self.kinds == kind))])
        return np.asarray(np.interp(positions, self.edges, running))


@dataclass(frozen=True)
class Sequence:
    """The place in a call that is explained."""

    queries: int
    keys: int
    batch: int = 0
    kv_head: int = 0


class BlockMap:
    """A row is a query position and a query head of the group, with the head varying fastest.

    `surveyed_on` is the target, if its launch would use the map of a mask that has one.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        mods: Mods,
        arrays: Mapping[str, np.ndarray],
        at: Sequence,
        tiling: Tiling,
        surveyed_on: Target | None = None,
    ) -> None:
        self.group = spec.group or 1
        self.rows, self.keys, self._tiling = at.queries * self.group, at.keys, tiling
        self._is_packed = spec.packs_queries
        if _ceil_div(self.rows, tiling.rows) * (self.keys // tiling.keys + 64) > MAX_BLOCKS:
            raise self._too_many()
        place = {
            variant.BATCH: ex.const(at.batch),
            variant.KV_HEAD: ex.const(at.kv_head),
            variant.HEAD: ROW % self.group + at.kv_head * self.group,
            variant.Q_IDX: ROW // self.group,
            variant.KV_IDX: KEY,
        }
        (safe,) = guard([ex.substitute(describe(spec, mods).score, place)], [ROW, KEY]).values
        keep, score = split_exclusion(safe)
        self._blocks = Blocks(keep, split_bias(score, keep)[1], (_FIRST_ROW, _LAST_ROW))
        self._sources = _sources(spec, mods, arrays, at)
        self.cell = None if surveyed_on is None else self._cell(surveyed_on)
        """The rows and the keys of a cell of the mask's map, if it has one."""

    def _too_many(self) -> ArgumentError:
        return ArgumentError(
            f"{self.rows} rows and {self.keys} keys are too many to map; use shorter lengths"
        )

    def _cell(self, target: Target) -> tuple[int, int] | None:
        keep, group = self._blocks.keep, ex.const(self.group)
        sharing = 1 if cells.by_position(keep, group) is None else self.group
        sizes = ex.const(self.rows // sharing), ex.const(self.keys)
        if not (cells.needs_map(keep, group) and cells.is_worth_mapping(*sizes, target).is_const(True)):
            return None
        side = 1 << int(evaluate(cells.side_bits(*sizes, target), {}))
        return side * sharing, side

    @property
    def span(self) -> int:
        """The rows of a tile. This restates `Grid`, which can only emit IR; a test holds the two equal."""
        most, step = self._tiling.rows, self._tiling.row_step
        if self._is_packed:
            return most
        return _ceil_div(_ceil_div(self.rows, _ceil_div(self.rows, most)), step) * step

    @lazy
    def strips(self) -> list[Strip]:
        tiling, span, keys = self._tiling, self.span, (_FIRST_KEY, _LAST_KEY)
        first_rows = np.arange(0, self.rows, span)
        last_rows = np.minimum(first_rows + span, self.rows) - 1
        is_live, is_partial = self._blocks.is_live(keys), self._blocks.is_partial(keys)
        strips = []
        for first_row, last_row, first, end in zip(
            first_rows, last_rows, *self._key_ranges(first_rows, last_rows), strict=True
        ):
            edges = np.append(np.arange(first, end, tiling.keys), end)
            block = (int(first_row), int(last_row), edges[:-1], edges[1:] - 1)
            kinds = np.where(self._on(is_partial, *block), Kind.PARTIAL, Kind.FULL)
            kinds = np.where(self._on(is_live, *block), kinds, Kind.SKIPPED).astype(np.int8)
            strips.append(Strip(int(first_row), int(last_row) + 1, edges, kinds))
        if self.cell:
            self._survey(strips, *self.cell)
        return strips

    def _survey(self, strips: list[Strip], height: int, width: int) -> None:
        """Decide each partial block as the map does: by all the scores of the cells that it meets."""
        box = {ROW: (_FIRST_ROW, _LAST_ROW), KEY: (_FIRST_KEY, _LAST_KEY)}
        may_keep, has_no_bias = (
            bounds(self._blocks.keep, box, by_bits=True)[1],
            bounds(self._blocks.bias.eq(0.0), box)[0],
        )
        in_doubt = []
        for strip in strips:
            rows = range(
                strip.first_row // height * height, min(_ceil_div(strip.end_row, height) * height, self.rows)
            )
            (blocks,) = np.nonzero(strip.kinds == Kind.PARTIAL)
            if blocks.size:
                firsts = strip.edges[blocks] // width * width
                ends = np.minimum(-(-strip.edges[blocks + 1] // width) * width, self.keys)
                is_live = self._on(may_keep, rows[0], rows[-1], firsts, ends - 1)
                strip.kinds[blocks[~is_live]] = Kind.SKIPPED
                in_doubt.append((strip, rows, blocks[is_live], firsts[is_live], ends[is_live]))
        if (
            sum(len(rows) * int((ends - firsts).sum()) for _, rows, _, firsts, ends in in_doubt)
            > _MAX_SURVEYED_SCORES
        ):
            raise self._too_many()
        for strip, rows, *places in in_doubt:
            for block, first, end in zip(*places, strict=True):
                kept = self.kept(np.array(rows), np.arange(first, end))
                own = strip.first_row, strip.end_row - 1, strip.edges[block], strip.edges[block + 1] - 1
                if not kept.any():
                    strip.kinds[block] = Kind.SKIPPED
                elif kept.all() and self._on(has_no_bias, *own):
                    strip.kinds[block] = Kind.FULL

    def _key_ranges(self, first_rows: np.ndarray, last_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Blocks.inner_range` for every tile at once. A test holds the two equal."""
        is_live = self._blocks.is_live((_FIRST_KEY, _LAST_KEY), scan=False)
        everything, last = np.full_like(first_rows, self.keys), self.keys - 1
        ends = _bisect(everything, lambda key: ~self._on(is_live, first_rows, last_rows, key, last))
        return _bisect(ends, lambda key: self._on(is_live, first_rows, last_rows, 0, key)), ends

    def _on(self, question: Expr, *block: np.ndarray | int) -> np.ndarray:
        corners = zip((_FIRST_ROW, _LAST_ROW, _FIRST_KEY, _LAST_KEY), block, strict=True)
        answer = evaluate(question, {**self._sources, **{corner.value: at for corner, at in corners}})
        return np.broadcast_to(answer, np.broadcast(*block).shape)

    def shares(self, height: int = 1, width: int = 1) -> np.ndarray:
        """For each cell of a grid over the scores, the share of each Kind: [height, width, 3]."""
        row_edges, key_edges = np.linspace(0, self.rows, height + 1), np.linspace(0, self.keys, width + 1)
        area = np.zeros((height, width, len(Kind)))
        for strip in self.strips:
            rows = np.diff(np.clip(row_edges, strip.first_row, strip.end_row))
            keys = np.stack([np.diff(strip.keys_before(kind, key_edges)) for kind in Kind], axis=-1)
            area[rows > 0] += rows[rows > 0, None, None] * keys
        return area * (height * width / (self.rows * self.keys))

    def kept(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Which of these keys each of these rows keeps."""
        keep = evaluate(self._blocks.keep, {**self._sources, ROW.value: rows[:, None], KEY.value: keys})
        return np.broadcast_to(keep, (len(rows), len(keys)))

    def excluded_share(self) -> float | None:
        """The share of the scores that are excluded, by trying each. None if there are too many."""
        if self.rows * self.keys > _MAX_COUNTED_SCORES:
            return None
        parts = np.array_split(
            np.arange(self.rows), min(self.rows * self.keys // _SCORES_AT_ONCE + 1, self.rows)
        )
        return 1 - sum(int(self.kept(rows, np.arange(self.keys)).sum()) for rows in parts) / (
            self.rows * self.keys
        )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _bisect(high: np.ndarray, holds: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The steps of `rowmax.ir.control.bisect` from 0, on arrays."""
    low = np.zeros_like(high)
    while (searching := low < high).any():
        middle = np.where(searching, (low + high) // 2, 0)
        found = holds(middle)
        low, high = np.where(searching & ~found, middle + 1, low), np.where(searching & found, middle, high)
    return low


def _sources(
    spec: AttentionSpec, mods: Mods, arrays: Mapping[str, np.ndarray], at: Sequence
) -> dict[Hashable, np.ndarray]:
    """The arguments of a call in which every sequence has these lengths. Of Q and K only the shapes count."""
    offsets = np.arange(at.batch + 2)
    sources: dict[Hashable, np.ndarray] = {
        Array("q", spec.dtype): np.broadcast_to(0, (1, at.queries, at.queries, 1)),
        Array("k", str(spec.kv_dtype)): np.broadcast_to(0, (1, at.keys, at.keys, 1)),
        Array("kv_lengths", "int32"): np.full(at.batch + 1, at.keys),
        Array("cu_seqlens_q", "int32"): offsets * at.queries,
        Array("cu_seqlens_k", "int32"): offsets * at.keys,
        Array("k_scale", "float32"): np.ones(1),
    }
    if spec.mask is not None:
        sources[Array("mask", spec.mask)] = arrays["mask"]
    sources.update({slot: arrays[str(slot)] for slot in mods.tables})
    return sources
