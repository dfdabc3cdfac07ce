"""What a back end is asked to emit: one workgroup's loop over the keys, read from the tiled IR."""

from __future__ import annotations

from dataclasses import dataclass

from rowmax.schedule import Tiling
from rowmax.trace.expr import Expr


@dataclass(frozen=True)
class Matrix:
    """Rows in memory. Nothing is known of their alignment."""

    dtype: str
    columns: int
    address: Expr
    """Of the first byte of a row: a function of ROW, or for K and V of KEY."""
    column_stride: Expr | None
    """In bytes; None if a row is dense."""


@dataclass(frozen=True)
class Store:
    """An output. If `condition` holds, each of the tile's rows gets `value`."""

    condition: Expr
    matrix: Matrix
    value: Expr
    """Of ROW, COLUMN, ACC, PEAK and TOTAL."""


@dataclass(frozen=True)
class KeyLoop:
    """For START in range(first_key, end_key, tiling.keys), where `is_live`, attend to that block's keys.

    Evaluate the expressions with a `KernelEmitter`, and only at rows and keys that exist: clamp the index
    of a lane that pads a tile. A key past `end_key` must have no effect, whatever its memory holds.
    """

    name: str
    """Which schedule this is: "prefill" or "decode"."""
    tiling: Tiling
    workgroup: Expr
    """The variable that numbers the workgroups."""
    first_row: Expr
    rows: Expr
    """From 1 to `tiling.rows`."""
    first_key: Expr
    end_key: Expr
    is_live: Expr
    """Of START."""
    is_partial: Expr
    """Of START. If false, `keep` holds and `bias` is 0 all over the block."""
    q: Matrix
    k: Matrix
    v: Matrix
    scale: Expr
    score: Expr
    """Of SCORE, ROW and KEY."""
    keep: Expr
    """Of ROW and KEY. A key that is not kept has no effect on the row, even if its K or V is NaN."""
    bias: Expr
    """Of ROW and KEY; added to `score`."""
    stores: tuple[Store, ...]
    softmax: bool = True
    """If false, the scores themselves are the weights of V, and PEAK and TOTAL mean nothing. GPUs only."""
    weights: Matrix | None = None
    """Without a softmax, where to store the weights too. Its address is of ROW and KEY, one element each."""

    @property
    def expressions(self) -> list[Expr]:
        """Those that the loop evaluates, for hoisting their invariant parts out of it."""
        strides = [m.column_stride for m in (self.k, self.v) if m.column_stride is not None]
        addresses = [self.k.address, self.v.address, *strides]
        return [self.is_live, self.is_partial, self.score, self.keep, self.bias, *addresses]
