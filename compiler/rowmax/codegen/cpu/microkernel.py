"""The register tile of a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from rowmax.ir.memory import Pointer
from rowmax.ir.value import Value, fma


def outer_product(acc: Sequence[Value], scalars: Sequence[Pointer], vectors: Sequence[Value]) -> list[Value]:
    """`acc[i, j] + scalars[i] * vectors[j]`, row-major. Each scalar is loaded as it is needed, to spare registers."""
    result: list[Value] = []
    for pointer in scalars:
        factor = pointer.load().splat(vectors[0].lanes)
        result += [fma(factor, vector, old) for vector, old in zip(vectors, acc[len(result) :], strict=False)]
    return result


def as_rows(acc: Sequence[Value], width: int) -> list[Sequence[Value]]:
    return [acc[start : start + width] for start in range(0, len(acc), width)]
