"""Arithmetic and copies that several operations need."""

from __future__ import annotations

from rowmax.codegen.cpu.rows import chunks
from rowmax.codegen.cpu.vectors import exp2, resize
from rowmax.codegen.softmax import LOG2_E
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Value, minimum


def exp(x: Value) -> Value:
    """e**x for any x: 0 for -inf, and inf where it overflows."""
    return exp2(minimum(128.0, x * LOG2_E))


def load(pointer: Pointer, count: int, lanes: int) -> Value:
    """`count` elements as a whole vector, padded with zeros."""
    return resize(pointer.load(count), lanes)


def store(pointer: Pointer, count: int, value: Value) -> None:
    """The first `count` lanes."""
    pointer.store(resize(value, count))


def copy(source: Pointer, target: Pointer, size: int, lanes: int) -> None:
    """Copy `size` elements: bit for bit if their types are the same, and otherwise through f32."""
    for start, count in chunks(size, lanes):
        if source.dtype == target.dtype:
            (target + start).store_bits((source + start).load_bits(count))
        else:
            (target + start).store((source + start).load(count))
