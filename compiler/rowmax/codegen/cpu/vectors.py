"""Vector idioms: the exponential, transposes and reductions across lanes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from rowmax.codegen.elementary import polynomial
from rowmax.codegen.softmax import LOG2_E
from rowmax.ir.types import vector
from rowmax.ir.value import Value, constant, fma, maximum, minimum, shuffle

# 2**x on [-1/2, 1/2], lowest power first: the least relative error (2e-7) among those exact at 0.
_EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
# Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias added.
_ROUNDER = 1.5 * 2**23 + 127


def exp2(x: Value) -> Value:
    """2**x for x up to 0. Exactly 0 from -127 down, so that no weight is denormal. NaN stays NaN."""
    x = maximum(-127.0, x)
    shifted = x + _ROUNDER
    return _power(shifted, x - (shifted - _ROUNDER))


def decay(x: Value) -> Value:
    """e**-x for x from 0 up, with the limits of `exp2`."""
    x = minimum(127 / LOG2_E, x)
    shifted = fma(x, -LOG2_E, _ROUNDER)
    return _power(shifted, fma(x, -LOG2_E, _ROUNDER - shifted))


def _power(shifted: Value, fraction: Value) -> Value:
    return polynomial(fraction, _EXP2) * (shifted.bitcast("int32") << 23).bitcast("float32")


def splat(value: float, lanes: int) -> Value:
    return constant(value, vector("float32", lanes))


def resize(value: Value, lanes: int) -> Value:
    """The first lanes of `value`, or all of them followed by zeros."""
    if lanes == value.lanes:
        return value
    return shuffle(value, constant(0, value.type), [min(lane, value.lanes) for lane in range(lanes)])


def pieces(value: Value, lanes: int) -> list[Value]:
    return [shuffle(value, value, range(start, start + lanes)) for start in range(0, value.lanes, lanes)]


def joined(low: Value, high: Value) -> Value:
    return shuffle(low, high, range(low.lanes + high.lanes))


def tree(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Combine pairwise, which keeps the chain of dependent instructions short."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:]))


def _distances(lanes: int) -> list[int]:
    return [1 << bit for bit in range(lanes.bit_length() - 1)]


def _swapped(value: Value, distance: int) -> Value:
    return shuffle(value, value, [lane ^ distance for lane in range(value.lanes)])


def across(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """All lanes combined, in every lane."""
    for distance in _distances(value.lanes):
        value = combine(value, _swapped(value, distance))
    return value


def _exchange(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Transpose the 2x2 blocks whose sides are `distance` lanes long."""
    lanes = a.lanes
    low = [lanes + lane - distance if lane & distance else lane for lane in range(lanes)]
    return shuffle(a, b, low), shuffle(a, b, [pick + distance for pick in low])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """A square of vectors, transposed."""
    rows = list(rows)
    for distance in _distances(len(rows)):
        for i in range(len(rows)):
            if not i & distance:
                rows[i], rows[i + distance] = _exchange(rows[i], rows[i + distance], distance)
    return rows


def lane_sums(values: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of `values[i]`. There may be fewer values than lanes."""
    for distance in _distances(values[0].lanes):
        pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
        values = [operator.add(*_exchange(a, b, distance)) for a, b in pairs]
    return values[0]
