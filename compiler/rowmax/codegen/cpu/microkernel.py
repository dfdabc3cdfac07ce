"""The register tile of a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rowmax.ir.memory import Pointer
from rowmax.ir.value import Value, fma


def outer_product(
    acc: Sequence[Value],
    scalars: Sequence[Pointer],
    vectors: Sequence[Value],
    multiply_add: Callable[[Value, Value, Value], Value] = fma,
) -> list[Value]:
    """`acc[i, j] + scalars[i] * vectors[j]`, row-major. Scalars are loaded late, to spare registers."""
    result: list[Value] = []
    for pointer in scalars:
        factor = pointer.load().splat(vectors[0].lanes)
        result += [
            multiply_add(factor, vector, old)
            for vector, old in zip(vectors, acc[len(result) :], strict=False)
        ]
    return result


def as_rows(acc: Sequence[Value], width: int) -> list[Sequence[Value]]:
    return [acc[start : start + width] for start in range(0, len(acc), width)]
