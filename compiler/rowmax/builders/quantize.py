"""Floats as 8-bit elements: rounded to the nearest with ties to even, and saturated."""

from __future__ import annotations

from rowmax.ir.value import Value, elementwise, maximum, minimum, select

# The exponent's bias, the largest value, and the bits of NaN.
_FORMATS = {"float8_e4m3fn": (7, 448.0, 0x7F), "float8_e4m3fnuz": (8, 240.0, 0x80)}
_DROPPED_BITS = 20  # f32 has 23 bits of mantissa, and these formats have 3.
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.


def quantize(value: Value, dtype: str) -> Value:
    """The bits of `value` as int8 or an 8-bit float. int8 has no NaN, and stores it as 0."""
    is_nan = value.ne(value)
    if dtype == "int8":
        return select(is_nan, 0, _nearest(maximum(minimum(value, 127.0), -128.0))).to("int8")
    bias, largest, nan = _FORMATS[dtype]
    magnitude = minimum(elementwise("math.absf", value), largest)
    bits = magnitude.bitcast("int32")
    rounded = (bits + ((bits >> _DROPPED_BITS) & 1) + (2 ** (_DROPPED_BITS - 1) - 1)) >> _DROPPED_BITS
    subnormal = _nearest(magnitude * 2.0 ** (bias + 2))
    code = select(magnitude < 2.0 ** (1 - bias), subnormal, rounded - ((127 - bias) << 3))
    signed = code | ((value.bitcast("int32") >> 24) & 0x80)
    if dtype.endswith("uz"):  # It has no negative zero: those bits are its NaN.
        signed = select(code.eq(0), 0, signed)
    return select(is_nan, nan, signed).to("int8")


def _nearest(value: Value) -> Value:
    return (value + _ROUNDER).bitcast("int32") - 0x4B400000
