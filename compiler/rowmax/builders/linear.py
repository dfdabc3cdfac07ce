"""A CPU matrix product whose weights are packed while compiling, with elementwise work fused after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from rowmax.codegen.cpu.matmul.dense import Dense
from rowmax.codegen.cpu.matmul.linear import Factors, Linear
from rowmax.codegen.cpu.matmul.products import RegisterTile
from rowmax.descriptions.panels import to_panels
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr, Kind
from rowmax.expr.positions import unflatten
from rowmax.expr.variables import COLUMN, ROW
from rowmax.ir import tensors
from rowmax.ir.reshape import reshape
from rowmax.ir.value import Integer, Value, as_value
from rowmax.target import Target

Epilogue = Callable[..., Expr]
"""From an element of the product and one of each operand, that of the result."""


def pack_weights(weight: NDArray[Any], target: Target) -> NDArray[Any]:
    """[K, N] as the [panels, K, columns] that `linear` reads in order. Zeros pad the last panel."""
    return to_panels(weight, RegisterTile.of(target).columns)


def linear(
    x: Value,
    packed: Value,
    n: int,
    target: Target,
    epilogue: Epilogue | None = None,
    operands: Sequence[Value] = (),
) -> Value:
    """`epilogue(x @ weight, *operands)`, as [..., n] of the element type of `x`.

    The operands broadcast to the result along the axes that they lack or whose static size is 1.
    """
    tile, depth = RegisterTile.of(target), packed.type.shape[1] or 0
    if target.kind != "cpu" or not depth or packed.type.shape != (-(-n // tile.columns), depth, tile.columns):
        raise ValueError(f"{packed.type} is not a weight of {n} columns that was packed for {target}")
    _require_size(x, len(x.type.shape) - 1, depth)
    rows = Rows.of(x)
    return rows.multiply(target, Dense(tile, rows.element, packed), n, x.dtype, epilogue, operands)


@dataclass(frozen=True)
class Rows:
    """The left side of a product."""

    element: Expr
    """A load at ROW and COLUMN."""
    sizes: Sequence[Integer]
    """Of the axes that ROW runs through."""
    runs: int | None = None
    """As in `Dense`. The operands of a convolution have the result's columns on their second axis."""

    @classmethod
    def of(cls, x: Value) -> Self:
        sizes = tensors.sizes(x)[:-1]
        return cls(ex.load(x, *row_indices(sizes), COLUMN), sizes)

    def multiply(
        self,
        target: Target,
        factors: Factors,
        n: int,
        dtype: str,
        epilogue: Epilogue | None,
        operands: Sequence[Value],
    ) -> Value:
        """The result, as [*sizes, n]."""
        rows = row_indices(self.sizes)
        axes = list(zip(rows, self.sizes, strict=True))
        axes.insert(len(axes) if self.runs is None else 1, (COLUMN, n))
        elements = [_element(operand, axes) for operand in operands]

        def finish(product: Expr) -> Expr:
            value = epilogue(product, *elements) if epilogue else product
            return ex.cast(value, Kind.F32 if "float" in dtype else Kind.I32)

        count, out = as_value(tensors.product(self.sizes)).to("int64"), tensors.empty(dtype, [*self.sizes, n])
        return Linear(target, factors, n, finish).launch(count, out, [*rows, COLUMN])


def row_indices(sizes: Sequence[Integer]) -> list[Expr]:
    return unflatten(ROW, [ex.const(size) if isinstance(size, int) else ex.var(size) for size in sizes])


def _element(tensor: Value, axes: Sequence[tuple[Expr, Integer]]) -> Expr:
    """Of a tensor that broadcasts to axes with these indices and sizes."""
    skipped = len(axes) - len(tensor.type.shape)
    if skipped < 0:
        raise ValueError(f"{tensor.type} has more axes than the product")
    indices = []
    for axis, (index, size) in enumerate(axes[skipped:]):
        if tensor.type.shape[axis] != 1:
            _require_size(tensor, axis, size)
            indices.append(index)
    if len(indices) < len(tensor.type.shape):  # So that a column of biases is seen to be dense.
        tensor = reshape(
            tensor, [size for size in tensors.sizes(tensor) if isinstance(size, Value) or size != 1]
        )
    return ex.load(tensor, *indices)


def _require_size(tensor: Value, axis: int, size: Value | int) -> None:
    actual, message = tensors.size(tensor, axis), f"axis {axis} of {tensor.type} does not fit the product"
    if isinstance(actual, Value) or isinstance(size, Value):
        tensors.require(tensors.index(actual).eq(tensors.index(size)), message)
    elif actual != size:
        raise ValueError(message)
