"""Constant weights, copied once into the order in which a CPU's kernel reads them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from rowmax.api.arguments import floats
from rowmax.descriptions.panels import from_panels, panel_width, to_panels
from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.target import Target
from rowmax_runtime import arrays


class PackedWeights:
    """An immutable copy of a matrix, for `gemm_gemm` to take as `b` or `c`. That then packs nothing itself.

    Later changes to `weight` do not reach it, and no gradient flows through a call that uses it.

    Args:
        weight: A matrix of f32, f16 or bf16 in host memory, with any strides.
        target: The CPU that the calls will run for.
    """

    __slots__ = ("_panels", "dtype", "shape", "target")
    _panels: NDArray[Any]
    dtype: np.dtype[Any]
    shape: tuple[int, int]
    target: str

    def __init__(self, weight: Any, target: str = "cpu") -> None:
        machine = Target.parse(target)
        if machine.kind != "cpu":
            raise ArgumentError(f"target is {machine}; weights are packed only for CPUs")
        if isinstance(weight, PackedWeights):
            weight = weight.unpack()
        floats(weight, "weight", "rows, columns")
        matrix = arrays.as_numpy(weight, "weight")
        panels = to_panels(matrix, panel_width(machine))
        panels.flags.writeable = False
        fields = {"_panels": panels, "dtype": panels.dtype, "shape": matrix.shape, "target": machine.name}
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def unpack(self) -> NDArray[Any]:
        """The matrix, as a new NumPy array."""
        return from_panels(self._panels, self.shape[1])

    def _rowmax_options(self) -> Hashable:
        return self.shape

    def _rowmax_arrays(self) -> list[Any]:
        return [self._panels]

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("packed weights cannot be changed; pack the new weights instead")

    def __reduce__(self) -> tuple[Callable[..., PackedWeights], tuple[Any, ...]]:
        """A pickle holds the plain matrix, since the machine that loads it may need other panels."""
        return PackedWeights, (self.unpack(), self.target)

    def __copy__(self) -> PackedWeights:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeights:
        return self

    def __repr__(self) -> str:
        return f"<PackedWeights for {self.target}: {self.dtype}[{self.shape[0]}, {self.shape[1]}]>"


def panels_of(weights: PackedWeights, name: str, target: Target) -> tuple[NDArray[Any], str]:
    """What a kernel for `target` takes in place of the matrix, and the name of its element type."""
    if target.kind != "cpu":
        raise ArgumentTypeError(
            f"{name} is packed for a CPU, but the call runs on {target}; pass a plain array"
        )
    if weights._panels.shape[2] != panel_width(target):
        raise ArgumentError(
            f"{name} was packed for {weights.target}, whose panels do not suit {target}; "
            f"use PackedWeights({name}, target={target.name!r})"
        )
    return weights._panels, arrays.describe(weights._panels, name)[0]
