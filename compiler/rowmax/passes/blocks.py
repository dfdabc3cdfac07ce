"""Which blocks a tile can skip as it walks, and which need no mask."""

from __future__ import annotations

from dataclasses import dataclass

from rowmax.expr import nodes as ex
from rowmax.expr.bounds import bounds
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import ROW, other_axis
from rowmax.ir.control import bisect
from rowmax.ir.emit import Emitter
from rowmax.ir.value import Value, as_value
from rowmax.passes.cells import EMPTY, FULL, Cells
from rowmax.schedule import Tiling

Span = tuple[Expr, Expr]
"""The first and the last index of a range that is not empty."""

_PROBE = ex.var("probe")


@dataclass(frozen=True)
class Blocks:
    keep: Expr
    bias: Expr
    tile: Span
    """Along the outer axis."""
    unknown: tuple[Expr, ...] = ()
    """The variables that may be anything."""
    outer: Expr = ROW
    cells: Cells | None = None
    """The map of `keep`, if it has one."""
    tiling: Tiling | None = None
    """With `cells`, how large a block can be."""

    def _ranges(self, inner: Span) -> dict[Expr, Span]:
        return {self.outer: self.tile, other_axis(self.outer): inner}

    def _kinds(self, inner: Span) -> tuple[Expr, Expr]:
        """The lowest and the highest kind of a block's cells."""
        if not self.cells or not self.tiling:
            return ex.const(EMPTY), ex.const(FULL)
        sizes = {self.outer: self.tiling.rows, other_axis(self.outer): self.tiling.keys}
        return self.cells.extremes(self._ranges(inner), sizes)

    def is_live(self, inner: Span, *, scan: bool = True) -> Expr:
        """False only if no score of the block is kept."""
        may_keep = bounds(self.keep, self._ranges(inner), scan=scan, unknown=self.unknown)[1]
        return may_keep & (self._kinds(inner)[1] > EMPTY) if scan else may_keep

    def is_partial(self, inner: Span) -> Expr:
        """False only if every score of the block is kept, with no bias."""
        keeps_all, has_no_bias = (bounds(x, self._ranges(inner))[0] for x in (self.keep, self.bias.eq(0.0)))
        return ~((keeps_all | self._kinds(inner)[0].eq(FULL)) & has_no_bias)

    def _probes(self, length: Expr) -> tuple[Expr, Expr]:
        """Whether anything is live up to _PROBE, and from it on."""
        before, after = (ex.const(0), _PROBE), (_PROBE, length - 1)
        return self.is_live(before, scan=False), self.is_live(after, scan=False)

    def range_depends(self, index: Expr, length: Expr) -> bool:
        """Whether `inner_range` may differ along a batch index."""
        return any(ex.depends(probe, index) for probe in self._probes(length))

    def inner_range(self, emit: Emitter, length: Expr) -> tuple[Value, Value]:
        """The keys of a tile of rows, or the rows of a tile of keys, outside which nothing is kept.

        That is as far as it shows without reading whole tables.
        Bisecting on the range analysis finds the causal diagonal, a window's edges and the filled length
        of a cache to the exact key, with no knowledge of any of them.
        """
        live_before, live_after = self._probes(length)
        first, end = as_value(0), emit(length)
        if not live_after.is_const(True):
            end = bisect(0, end, lambda key: ~emit.child({_PROBE: key})(live_after))
        if ex.depends(live_before, _PROBE):
            first = bisect(0, end, lambda key: emit.child({_PROBE: key})(live_before))
        return first, end
