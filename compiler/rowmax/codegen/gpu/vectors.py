"""Cutting, joining and reducing the vectors that one thread holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rowmax.ir.value import Value, shuffle


def part(value: Value, first: int, count: int) -> Value:
    return value if count == value.lanes else shuffle(value, value, range(first, first + count))


def parts(value: Value, count: int) -> list[Value]:
    """Consecutive vectors of `count` lanes each."""
    return [part(value, first, count) for first in range(0, value.lanes, count)]


def join(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    half = (len(values) + 1) // 2
    a, b = join(values[:half]), join(values[half:])
    total = a.lanes + b.lanes
    if b.lanes != a.lanes:  # LLVM shuffles only vectors of one length.
        b = shuffle(b, b, [min(lane, b.lanes - 1) for lane in range(a.lanes)])
    return shuffle(a, b, range(total))


def reduce(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """All the lanes, a power of two of them, combined pairwise into a scalar."""
    while value.lanes > 2:
        value = combine(*parts(value, value.lanes // 2))
    return combine(value[0], value[1]) if value.lanes == 2 else value[0]
