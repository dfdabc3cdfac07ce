"""The register tile of a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from rowmax.ir.memory import Pointer
from rowmax.ir.value import Value, fma, shuffle


def add_outer(
    acc: Sequence[Value],
    factors: Iterable[Value],
    vectors: Sequence[Value],
    multiply_add: Callable[[Value, Value, Value], Value] = fma,
) -> list[Value]:
    """`acc[i, j] + factors[i] * vectors[j]`, row-major. Factors that come late spare registers."""
    return [
        multiply_add(factor, vector, old)
        for factor, olds in zip(factors, as_rows(acc, len(vectors)), strict=True)
        for vector, old in zip(vectors, olds, strict=True)
    ]


def outer_product(
    acc: Sequence[Value],
    scalars: Sequence[Pointer],
    vectors: Sequence[Value],
    multiply_add: Callable[[Value, Value, Value], Value] = fma,
) -> list[Value]:
    """`add_outer` of factors that lie in memory."""
    return add_outer(acc, (at.load().splat(vectors[0].lanes) for at in scalars), vectors, multiply_add)


def lane_of(run: Value, lane: int) -> Value:
    """One lane in all lanes, which NEON multiplies by at no cost. LLVM would load an extracted one anew."""
    return shuffle(run, run, [lane] * run.lanes)


def as_rows(acc: Sequence[Value], width: int) -> list[Sequence[Value]]:
    return [acc[start : start + width] for start in range(0, len(acc), width)]
