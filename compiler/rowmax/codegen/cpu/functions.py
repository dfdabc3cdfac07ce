"""The functions of activations, in fewer instructions than IREE's own expansions and as accurate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rowmax.ir.value import Value, constant, fma, maximum, minimum

# erf(x) / x as a ratio of polynomials in x * x, highest power first. It passes 1 before the limit.
_ERF_ABOVE = (2.1082544e-06, 0.00028567662, 0.003674036, 0.05248003, 0.18790023, 1.1283791)
_ERF_BELOW = (3.873175e-05, 0.0011455254, 0.014785104, 0.113129996, 0.49985513, 1.0)
_ERF_LIMIT = 4.5

_EXP = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
# The first part has so few bits that its product with an exponent is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
# Adding this rounds to an integer, and leaves it in the low bits.
_ROUNDER = 1.5 * 2**23


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = constant(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))


def erf(x: Value) -> Value:
    x = _clamp(x, -_ERF_LIMIT, _ERF_LIMIT)
    square = x * x
    return _clamp(x * _polynomial(_ERF_ABOVE, square) / _polynomial(_ERF_BELOW, square), -1.0, 1.0)


def exp(x: Value) -> Value:
    """Results below 2**-125 are 0, so that none is denormal."""
    x = _clamp(x, -87.5, 88.8)
    # The power of two is built one too low, since 2**128 has no bits of its own.
    shifted = fma(x, math.log2(math.e), _ROUNDER + 126)
    exponent = shifted - (_ROUNDER + 126)
    rest = fma(exponent, -_LN2[1], fma(exponent, -_LN2[0], x))
    power = (shifted.bitcast("int32") << 23).bitcast("float32")
    return _polynomial([2 * coefficient for coefficient in _EXP], rest) * power


FUNCTIONS: dict[str, Callable[[Value], Value]] = {"erf": erf, "exp": exp}
