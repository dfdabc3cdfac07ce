"""Two matrix products with a pointwise function between them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from rowmax.descriptions.attention import numbers_operand
from rowmax.descriptions.base import Declaration, Description, Operand, Size
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr, Kind
from rowmax.trace.lookup import Slot
from rowmax_runtime.signature import Dim


@functools.cache
def element(number: int, dtype: str) -> Expr:
    """Stands for an element of an extra operand."""
    return ex.var(("operand", number), Kind.of(dtype))


@dataclass(frozen=True)
class GemmGemm(Description):
    builder = "gemm_gemm.build"

    operands: tuple[Operand, ...]
    """a, b, c and the extra operands."""
    results: tuple[tuple[Size, ...], ...]
    """The shape of the result, and perhaps that of the intermediate."""
    pointwise: Expr
    """Of SCORE and of each extra operand's `element`."""
    tables: tuple[Slot, ...]
    words: int
    """How many numbers `pointwise` reads when the kernel runs."""
    transposed: tuple[str, ...]
    """The operands that are passed with their last two axes swapped."""
    panel_width: int = 0
    """Unless it is 0, b and c are passed as panels of this many columns, and all their sizes are fixed."""

    def _as_passed(self, operand: Operand) -> Operand:
        if operand.name in self.transposed:
            return replace(operand, shape=[*operand.shape[:-2], operand.shape[-1], operand.shape[-2]])
        if self.panel_width and operand.name in ("b", "c"):
            rows, columns = operand.shape
            assert isinstance(columns, int)
            return replace(operand, shape=[-(-columns // self.panel_width), rows, self.panel_width])
        return operand

    def declare(self) -> Declaration:
        a, _, c, *_ = self.operands
        depth, (keys, width) = a.shape[-1], c.shape[-2:]
        both = depth + width if isinstance(depth, int) and isinstance(width, int) else 1
        # With few rows the time goes to reading b and c, as if there were several more.
        work = [*self.results[0][:-2], Dim(str(self.results[0][-2]), plus=8), keys, both]
        arguments = list(map(self._as_passed, self.operands))
        arguments += [*map(Operand.of, self.tables), *[numbers_operand(self.words)] * bool(self.words)]
        results = [
            Operand(name, a.dtype, x) for name, x in zip(("out", "intermediate"), self.results, strict=False)
        ]
        return Declaration(arguments, results, work=work)
