"""The backward pass of the operations beside attention."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rowmax.descriptions.base import Declaration, Description, Operand, Size
from rowmax.descriptions.gemm_gemm import GemmGemm, element
from rowmax.descriptions.layers import Rotary
from rowmax.errors import ArgumentError
from rowmax.expr import nodes as ex
from rowmax.expr.derivative import NotDifferentiableError, derivative
from rowmax.expr.variables import SCORE
from rowmax.spec import FLOATS
from rowmax.trace.numbers import NUMBERS
from rowmax_runtime.signature import Dim

_WORK = 3
"""Its multiply-adds for each of the forward pass, roughly."""


def float_arguments(operation: Description) -> tuple[str, ...]:
    return tuple(x.name for x in operation.declare().arguments if x.dtype in (*FLOATS, "float64"))


@dataclass(frozen=True)
class Gradients(Description):
    """Takes an operation's arguments and the gradients of its results. It recomputes all else."""

    builder = "gradients.build"

    operation: Description
    wrt: tuple[str, ...]
    """The arguments whose gradients it gives."""

    def broadcast_axes(self) -> dict[tuple[str, int], Dim]:
        """The axes of those arguments that may have size 1, each with the size that it has otherwise."""
        return {
            (x.name, axis): replace(size, broadcast=False)
            for x in self.operation.declare().arguments
            for axis, size in enumerate(x.shape)
            if x.name in self.wrt and isinstance(size, Dim) and size.broadcast
        }

    def declare(self) -> Declaration:
        forward, loose = self.operation.declare(), self.broadcast_axes()

        def loosened(x: Operand) -> Operand:
            """The runtime shrinks an axis that may broadcast if its stride is 0, but a gradient keeps it."""
            shape: list[Size] = [
                f"{x.name}_axis_{axis}" if (x.name, axis) in loose else n for axis, n in enumerate(x.shape)
            ]
            return replace(x, shape=shape)

        own = list(map(loosened, forward.arguments))
        checks = [
            {"kind": "broadcasts", "of": name, "axis": axis, "exactly": size.to_data()}
            for (name, axis), size in loose.items()
        ]
        return Declaration(
            sorted([*own, *map(_gradient, forward.results)], key=lambda x: x.name == NUMBERS.name),
            [_gradient(x) for x in own if x.name in self.wrt],
            [*forward.checks, *checks],
            [*forward.work, _WORK],
        )


def of_all(operation: Description, wanted: tuple[str, ...]) -> Gradients:
    """They cost little more than one of them, so one kernel serves whichever is wanted."""
    return Gradients(operation, float_arguments(operation))


def of_rotary(rotary: Rotary, wanted: tuple[str, ...]) -> Gradients:
    return Gradients(rotary, ("x",) if {"x"}.issuperset(wanted) else ("x", "cos", "sin"))


def of_gemm_gemm(chain: GemmGemm, wanted: tuple[str, ...]) -> Gradients:
    """Those of a, b and c, and of the operands and the tables that are wanted."""
    if chain.panel_width:
        raise ArgumentError(
            "gemm_gemm has no gradients with packed weights; pass b and c as plain arrays, "
            "or call under torch.no_grad()"
        )
    inputs = [element(n, x.dtype) for n, x in enumerate(chain.operands[3:]) if x.name in wanted]
    inputs += [x for x in ex.walk(chain.pointwise) if x.op == "load" and str(x.value) in wanted]
    try:
        for leaf in (SCORE, *inputs):
            derivative(chain.pointwise, leaf)
    except NotDifferentiableError as error:
        raise ArgumentError(f"pointwise has no gradient, since it uses {error}") from None
    return Gradients(chain, tuple(x for x in float_arguments(chain) if x in ("a", "b", "c", *wanted)))


def _gradient(operand: Operand) -> Operand:
    return replace(operand, name=f"grad_{operand.name}")
