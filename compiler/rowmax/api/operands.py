"""Tracing the pointwise function of `gemm_gemm`, and the arrays that it reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmax.api.call import ahead_of_time
from rowmax.descriptions.gemm_gemm import element
from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.expr.nodes import Expr, Kind
from rowmax.expr.variables import SCORE
from rowmax.spec import FLOATS
from rowmax.trace.lookup import Tables
from rowmax.trace.table import as_float32
from rowmax.trace.tracer import trace
from rowmax_runtime import arrays


class Operands(Tables):
    """The arrays that `pointwise` uses elementwise, whether passed or captured, beside its tables."""

    def __init__(self) -> None:
        super().__init__(numbers_are_inputs=not ahead_of_time.get())
        self.given: list[Any] = []
        self.described: list[tuple[str, str, tuple[int, ...]]] = []
        self.captured: dict[int, tuple[Any, int]] = {}
        """By its id, each array that was not passed, and its number."""

    def add(self, value: Any, name: str) -> Expr:
        if isinstance(value, bool | int | float):
            value = np.asarray(value, bool if isinstance(value, bool) else float)
        dtype, shape = arrays.describe(value, name)
        if dtype == "float64":
            value, dtype = _narrowed(value, name), "float32"
        if dtype not in (*FLOATS, "bool"):
            raise ArgumentTypeError(f"{name} has dtype {dtype}; it must hold floats or booleans")
        self.given.append(value if shape else value.reshape(1))
        self.described.append((name, dtype, shape or (1,)))
        return element(len(self.given) - 1, dtype)

    def whole(self, source: Any) -> Expr:
        if id(source) not in self.captured:
            self.add(source, "an array that pointwise captures")
            self.captured[id(source)] = source, len(self.given) - 1
        number = self.captured[id(source)][1]
        return element(number, self.described[number][1])


class TracedPointwise(NamedTuple):
    function: Expr
    operands: Operands

    def _rowmax_options(self) -> Hashable:
        return self.function, self.operands.slots, self.operands.words

    def _rowmax_arrays(self) -> list[Any]:
        return self.operands.given + self.operands.sources


def trace_pointwise(pointwise: Callable[..., Any] | None, operands: Sequence[Any]) -> TracedPointwise:
    if not isinstance(operands, tuple | list):
        raise ArgumentTypeError(
            f"operands is a {type(operands).__name__}; it must be a tuple, such as (bias,)"
        )
    if pointwise is None:
        if operands:
            raise ArgumentError("operands were given without a pointwise function to receive them")
        return TracedPointwise(SCORE, Operands())
    for is_last in (False, True):
        extras = Operands()
        elements = [extras.add(operand, f"operands[{number}]") for number, operand in enumerate(operands)]
        function = trace(pointwise, (SCORE, *elements), Kind.F32, extras, "pointwise")
        if is_last or extras.is_settled():
            break
    return TracedPointwise(function, extras)


def _narrowed(value: Any, name: str) -> Any:
    """`as_float32`, but a tensor stays one, through which a gradient can flow."""
    if not arrays.is_torch(value):
        return as_float32(arrays.as_numpy(value, name))
    largest = float(np.finfo(np.float32).max)
    return value.where(value.isinf(), value.clamp(-largest, largest)).float()
