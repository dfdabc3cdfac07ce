"""Two matrix products with a pointwise function between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmax.api.arguments import flag, floats
from rowmax.api.call import Call, ahead_of_time
from rowmax.api.devices import target_of
from rowmax.api.operands import TracedPointwise, trace_pointwise
from rowmax.api.operation import Arguments, operation_with
from rowmax.descriptions.base import Operand, Size
from rowmax.descriptions.gemm_gemm import GemmGemm
from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.ops.packed_weights import PackedWeights, panels_of
from rowmax.target import Target
from rowmax.trace.numbers import OF_OPTIONS
from rowmax_runtime import arrays

Shape = tuple[int, ...]


def _with_traced_pointwise(given: tuple[Any, ...], named: dict[str, Any]) -> Arguments | None:
    """The operands are traced into `pointwise`, which is the fourth argument."""
    if (pointwise := given[3] if len(given) > 3 else named.get("pointwise")) is None:
        return None
    named = named.copy()
    traced = trace_pointwise(pointwise, named.pop("operands", ()))
    if len(given) > 3:
        return (*given[:3], traced, *given[4:]), named
    named["pointwise"] = traced
    return given, named


@operation_with(_with_traced_pointwise)
def gemm_gemm(
    a: Any,
    b: Any,
    c: Any,
    pointwise: Callable[..., Any] | None = None,
    return_intermediate: bool = False,
    *,
    operands: Sequence[Any] = (),
    out: Any = None,
    target: str | None = None,
) -> Call:
    """`pointwise(a @ b, *operands) @ c` in one kernel, which keeps no more than a tile of the intermediate.

    a is [..., M, K], b is [..., K, N] and c is [..., N, O]. The leading axes broadcast as in NumPy.
    Constant weights are faster if b and c are both `PackedWeights`.

    Args:
        pointwise: A function of one element of the product and one of each operand, traced like a mod.
            An array that it captures, as in `lambda x: x + bias`, is one more operand.
        return_intermediate: Give `(result, pointwise(a @ b))`.
        operands: Arrays of floats or booleans that broadcast to the shape of `a @ b`.
    """
    b, c, panel_width, described = _matrices(a, b, c, target)
    sizes = _sizes(*described)
    function, extras = (
        pointwise if isinstance(pointwise, TracedPointwise) else trace_pointwise(pointwise, operands)
    )

    # Weights often come as `w.T`, which would otherwise be copied at each call.
    transposed: tuple[str, ...] = ()
    if not (panel_width or ahead_of_time.get()):
        transposed = tuple(name for name, x in (("b", b), ("c", c)) if _is_transposed(x, name))
        b, c = (_swapped(x, name) if name in transposed else x for name, x in (("b", b), ("c", c)))
    words, has_two = extras.words, flag(return_intermediate, "return_intermediate")
    declared, results = _declared(sizes, tuple(extras.described), has_two, bool(panel_width))
    description = GemmGemm(declared, results, function, extras.slots, len(words), transposed, panel_width)
    inputs = (a, b, c, *extras.given, *extras.beside(a))
    return Call(description, inputs, words and (0,) * OF_OPTIONS + words, extras)


def _matrices(a: Any, b: Any, c: Any, target: str | None) -> tuple[Any, Any, int, list[tuple[str, Shape]]]:
    """What the kernel takes for b and c, the width of their panels or 0, and the three types and shapes."""
    if isinstance(a, PackedWeights):
        raise ArgumentTypeError("a is packed; only b and c can be")
    is_packed = isinstance(b, PackedWeights)
    if is_packed != isinstance(c, PackedWeights):
        packed, plain = "bc" if is_packed else "cb"
        raise ArgumentTypeError(f"{packed} is packed but {plain} is not; pack both or neither")
    if not is_packed:
        return b, c, 0, [floats(a, "a"), floats(b, "b"), floats(c, "c")]
    machine = Target.parse(target_of(a) if target is None else target)
    (b_panels, b_type), (c_panels, c_type) = panels_of(b, "b", machine), panels_of(c, "c", machine)
    described = [floats(a, "a"), (b_type, b.shape), (c_type, c.shape)]
    if not (b_panels.size and c_panels.size):  # IREE cannot compile for a fixed size of 0.
        return b.unpack(), c.unpack(), 0, described
    return b_panels, c_panels, b_panels.shape[2], described


class _Sizes(NamedTuple):
    dtype: str
    a: Shape
    b: Shape
    c: Shape
    batch: Shape
    """Of a @ b."""
    out_batch: Shape


# With one row the kernel takes little longer than these two functions, so they remember their answers.
@functools.lru_cache(maxsize=256)
def _sizes(*described: tuple[str, Shape]) -> _Sizes:
    """From the types and the shapes of a, b and c, which must fit together."""
    dtype, (a, b, c) = described[0][0], (shape for _, shape in described)
    for name, (element_type, shape), form in zip("abc", described, ("M, K", "K, N", "N, O"), strict=True):
        if len(shape) < 2:
            raise ArgumentError(f"{name} has shape {shape}; it must be [..., {form}]")
        if element_type != dtype:
            raise ArgumentTypeError(f"{name} has dtype {element_type} but a has {dtype}; they must match")
    for left, right, first, second in (("a", "b", a, b), ("b", "c", b, c)):
        if first[-1] != second[-2]:
            raise ArgumentError(
                f"{left} has {first[-1]} columns but {right} has {second[-2]} rows; they must match"
            )
    batch = _broadcast("a and b", a, b)
    return _Sizes(dtype, a, b, c, batch, _broadcast("a @ b and c", (*batch, a[-2], b[-1]), c))


@functools.lru_cache(maxsize=256)
def _declared(
    sizes: _Sizes, extras: tuple[tuple[str, str, Shape], ...], with_intermediate: bool, is_packed: bool
) -> tuple[tuple[Operand, ...], tuple[tuple[Size, ...], ...]]:
    """The kernel's operands, and the shapes of its results."""
    dtype, a, b, c, batch, out_batch = sizes
    depth, keys, width = a[-1] or "K", b[-1] if is_packed else "N", c[-1] or "O"
    # An axis is static only where it is broadcast, so that other sizes need no other kernel.
    whole: list[tuple[Size, int]] = [(f"batch{axis}", size) for axis, size in enumerate(out_batch)]
    whole += [("M", a[-2]), (keys, b[-1])]

    def symbols(shape: Shape) -> tuple[Size, ...]:
        axes = whole[len(whole) - len(shape) :]
        return tuple(name if size == full else 1 for size, (name, full) in zip(shape, axes, strict=True))

    product = (*batch, a[-2], b[-1])
    operands = [
        Operand("a", dtype, (*symbols(a)[:-2], "M", depth)),
        Operand("b", dtype, (*symbols(b)[:-2], depth, keys)),
        Operand("c", dtype, (*symbols(c)[:-2], keys, width)),
    ]
    for number, (name, element_type, shape) in enumerate(extras):
        pairs = zip(reversed(shape), reversed(product), strict=False)
        if len(shape) > len(product) or any(size not in (1, full) for size, full in pairs):
            raise ArgumentError(
                f"{name} has shape {shape}; it must broadcast to {product}, the shape of a @ b"
            )
        operands.append(Operand(f"operand{number}", element_type, symbols(shape)))
    result = (*(name for name, _ in whole[:-1]), width)
    return tuple(operands), (result, *[symbols(product)] * with_intermediate)


def _is_transposed(matrix: Any, name: str) -> bool:
    if arrays.device_of(matrix):
        return False
    if arrays.is_torch(matrix):
        is_dense = matrix.layout is arrays.namespace(matrix).strided
        return is_dense and min(matrix.shape[-2:]) > 1 and matrix.stride(-2) == 1 != matrix.stride(-1)
    view = arrays.as_numpy(matrix, name)
    return min(view.shape[-2:]) > 1 and view.strides[-2] == view.itemsize != view.strides[-1]


def _swapped(matrix: Any, name: str) -> Any:
    """A tensor stays one, through which a gradient can flow."""
    return (matrix if arrays.is_torch(matrix) else arrays.as_numpy(matrix, name)).swapaxes(-1, -2)


def _broadcast(names: str, first: Shape, second: Shape) -> Shape:
    if first[:-2] == second[:-2]:
        return first[:-2]
    try:
        return np.broadcast_shapes(first[:-2], second[:-2])
    except ValueError:
        raise ArgumentError(
            f"{names} have shapes {first} and {second}; their leading axes must broadcast"
        ) from None
