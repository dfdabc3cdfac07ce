"""Pointers, and elements as they lie in memory.

Kernels address memory by byte, so that any stride and any alignment is a plain load. bf16 and f8 are
loaded as integers and widened with bit operations, which every target lowers well.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rowmax.ir.attributes import Syntax, dense_array
from rowmax.ir.core import create
from rowmax.ir.types import I32, Type, itemsize, vector
from rowmax.ir.value import Integer, Value, as_value, constant, emit, intrinsic, select

_DYNAMIC_INDEX = -(2**31)
F8_FACTORS = {"float8_e4m3fn": 256.0, "float8_e4m3fnuz": 128.0}


def storage(dtype: str) -> str:
    """The type whose bits hold a `dtype` in a register."""
    return {"bool": "int8", "bfloat16": "int16"}.get(dtype, "int8" if "float8" in dtype else dtype)


def widen(bits: Value, dtype: str) -> Value:
    """Stored elements as f32 if they are floats, and otherwise as themselves."""
    if dtype == "bfloat16":
        return (bits.to("int32", signed=False) << 16).bitcast("float32")
    if "float8" in dtype:
        return widen_unscaled(bits, dtype) * F8_FACTORS[dtype]
    return bits.to("float32" if dtype == "float16" else dtype)


def widen_unscaled(bits: Value, dtype: str) -> Value:
    """An f8 over its entry of F8_FACTORS: the f16 that has its sign, exponent and mantissa."""
    wide = bits.to("int16")
    shifted = wide << 7  # The sign is in the top two bits. The second, the exponent's highest, must mean NaN.
    if dtype == "float8_e4m3fn":
        half = shifted ^ ((shifted + 0x80) & 0x4000)  # Only a NaN, which is all ones, carries into that bit.
    else:
        half = select(wide.eq(-128), -1, shifted & ~0x4000)
    return half.bitcast("float16").to("float32")


def narrow(value: Value, dtype: str) -> Value:
    """The bits that store `value` as a `dtype`, rounded to the nearest."""
    if dtype == "bfloat16":
        bits = value.bitcast("int32")
        rounded = bits + (((bits >> 16) & 1) + 0x7FFF)
        return (select(value.ne(value), math.nan, rounded.bitcast("float32")).bitcast("int32") >> 16).to(
            "int16"
        )
    if "float8" in dtype:
        raise TypeError("nothing is stored as f8")
    return value.to(storage(dtype))


@dataclass(frozen=True)
class Pointer:
    """A pointer to `dtype`. Arithmetic counts elements, and `alignment` is promised of all accesses."""

    value: Value
    dtype: str
    alignment: int = 1

    @staticmethod
    def at(address: Value, dtype: str, *, space: int = 0, alignment: int = 1) -> Pointer:
        type = Type(f"!llvm.ptr<{space}>" if space else "!llvm.ptr")
        return Pointer(emit("llvm.inttoptr", [address], type), dtype, alignment)

    def __add__(self, elements: Integer) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        attributes = {
            "elem_type": Type(storage(self.dtype)),
            "rawConstantIndices": dense_array([_DYNAMIC_INDEX], "i32"),
        }
        moved = emit("llvm.getelementptr", [self.value, as_value(elements)], self.value.type, attributes)
        return replace(self, value=moved)

    def as_type(self, dtype: str) -> Pointer:
        return replace(self, dtype=dtype)

    def load_bits(self, lanes: int = 0) -> Value:
        type = vector(storage(self.dtype), lanes)
        return emit("llvm.load", [self.value], type, {"alignment": self.alignment})

    def load(self, lanes: int = 0) -> Value:
        """One element, or a vector of them, with floats widened to f32."""
        return widen(self.load_bits(lanes), self.dtype)

    def store_bits(self, bits: Value) -> None:
        create("llvm.store", [bits, self.value], attributes={"alignment": self.alignment})

    def store(self, value: Value) -> None:
        self.store_bits(narrow(value, self.dtype))

    def prefetch(self, level: int = 1) -> None:
        """Ask for the line in this level of cache. Any address will do."""
        settings = [constant(setting, I32) for setting in (0, 4 - level, 1)]  # Read, locality, data.
        intrinsic("llvm.prefetch", [self.value, *settings])


def gather(addresses: Value, dtype: str) -> Value:
    """The element at each lane's address, widened as by `Pointer.load`."""
    lanes = addresses.lanes
    pointers = emit("llvm.inttoptr", [addresses], vector("!llvm.ptr", lanes))
    everywhere = constant(True, vector("bool", lanes))
    attributes = {"alignment": Syntax("1 : i64")}
    bits = emit("llvm.intr.masked.gather", [pointers, everywhere], vector(storage(dtype), lanes), attributes)
    return widen(bits, dtype)


def stack(dtype: str, elements: int) -> Pointer:
    """An array on the stack, aligned to a cache line. It is allocated once, wherever this is called."""
    attributes = {"elem_type": Type(storage(dtype)), "alignment": 64}
    value = emit("llvm.alloca", [as_value(max(elements, 1))], Type("!llvm.ptr"), attributes)
    return Pointer(value, dtype, itemsize(dtype))
