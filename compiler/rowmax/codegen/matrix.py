"""Where a kernel's operands and results lie."""

from __future__ import annotations

from dataclasses import dataclass

from rowmax.expr.nodes import Expr
from rowmax.ir.types import itemsize
from rowmax.schedule import ScheduleInputs


@dataclass(frozen=True)
class Matrix:
    """Rows in memory. Nothing is known of their alignment."""

    dtype: str
    columns: int
    address: Expr
    """Of the first byte of a row: a function of ROW, or for a matrix like K of KEY."""
    column_stride: Expr | None
    """In bytes; None if a row is dense."""


def key_bytes(shape: ScheduleInputs) -> tuple[int, int]:
    """Of one key's row in K, and in V."""
    return shape.depth * itemsize(shape.k_dtype), shape.width * itemsize(shape.v_dtype)
