"""`pointwise(a @ b) @ c` in standard linalg ops, grouped so that the pipeline makes them one kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from rowmax.builders.signature import sources_of
from rowmax.descriptions.base import Size
from rowmax.descriptions.gemm_gemm import GemmGemm, element
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import SCORE
from rowmax.ir import linalg, tensors
from rowmax.ir.attributes import UNIT, dense_array
from rowmax.ir.core import producer
from rowmax.ir.emit import Emitter
from rowmax.ir.value import Integer, Value, as_value, emit
from rowmax.target import Target

Loops = Sequence[int | None]
"""The loop along each axis of a tensor; None for an axis of size 1 that is broadcast."""
_Axis = TypeVar("_Axis")

PANELS = "rowmax.panels"
"""Marks the op that `unpacked` makes."""


def build(what: GemmGemm, target: Target, given: Mapping[str, Value]) -> list[Value]:
    a, b, c, *extras = (
        _transpose(given[x.name]) if x.name in what.transposed else given[x.name] for x in what.operands
    )
    if what.panel_width:
        b, c = (unpacked(x, operand.shape) for x, operand in zip((b, c), what.operands[1:], strict=False))
    return gemm_gemm(a, b, c, what.pointwise, extras, len(what.results) > 1, sources_of(given))


def gemm_gemm(
    a: Value,
    b: Value,
    c: Value,
    pointwise: Expr = SCORE,
    operands: Sequence[Value] = (),
    return_intermediate: bool = False,
    sources: Mapping[Hashable, Value] | None = None,
) -> list[Value]:
    """The result and, if asked, the intermediate, both of a's element type.

    `pointwise` is an f32 of SCORE and of each operand's `element`.

    Batch axes and operands broadcast along the axes that they lack or whose static size is 1. `sources`
    has the tensors that `pointwise` loads from by name.
    """
    a_sizes, b_sizes, c_sizes = map(_sizes, (a, b, c))
    batch = _broadcast([a_sizes[:-2], b_sizes[:-2]])
    shape = [*batch, a_sizes[-2], b_sizes[-1]]
    out_shape = [*_broadcast([batch, c_sizes[:-2]]), shape[-2], c_sizes[-1]]
    zeros, out_zeros = (tensors.filled(as_value(0.0), sizes) for sizes in (shape, out_shape))
    dtypes = dict.fromkeys(["float32", *[a.dtype] * return_intermediate])
    between, out = [tensors.empty(dtype, shape) for dtype in dtypes], tensors.empty(a.dtype, out_shape)
    variables = [element(number, operand.dtype) for number, operand in enumerate(operands)]

    def activate(product: Value, *elements: Value) -> list[Value]:
        bound = {
            variable: x.to(variable.kind.value) for variable, x in zip(variables, elements, strict=False)
        }
        value = Emitter({SCORE: product, **bound}, sources)(pointwise)
        return [value.to(dtype) for dtype in dtypes]

    types = [out.type, *[between[-1].type] * return_intermediate]
    with linalg.gemm_gemm_group(types) as (group, results):
        activated = [_matmul(a, b, zeros)]
        if pointwise is not SCORE or len(between) > 1:
            activated = _elementwise([*activated, *operands], between, activate)
        result = _matmul(activated[0], c, out_zeros)
        if a.dtype != "float32":
            (result,) = _elementwise([result], [out], lambda total, _: [total.to(a.dtype)])
        results += [result, *[activated[-1]] * return_intermediate]
    return group.results


def unpacked(panels: Value, shape: Sequence[Size]) -> Value:
    """The matrix in `descriptions.panels`' layout. A CPU's kernel reads the panels in its place."""
    matrix = tensors.empty(panels.dtype, [size for size in shape if isinstance(size, int)])
    layout = {
        "outer_dims_perm": dense_array([1, 0]),
        "inner_dims_pos": dense_array([1]),
        "static_inner_tiles": dense_array([panels.type.shape[2] or 0]),
        PANELS: UNIT,
    }
    return emit("linalg.unpack", [panels, matrix], matrix.type, layout)


def _sizes(matrix: Value) -> list[Integer]:
    """Asking a transpose for its sizes would keep it alive, and cost the kernel its direct entry."""
    op = producer(matrix)
    return tensors.sizes(op.operands[-1] if op and op.name == "linalg.generic" else matrix)


def _swapped(axes: Sequence[_Axis]) -> list[_Axis]:
    return [*axes[:-2], axes[-1], axes[-2]]


def _transpose(matrix: Value) -> Value:
    rank, result = len(matrix.type.shape), tensors.empty(matrix.dtype, _swapped(tensors.sizes(matrix)))
    return _generic([(matrix, _swapped(range(rank)))], [result], rank, lambda x, _: [x])[0]


def _broadcast(shapes: Sequence[Sequence[Integer]]) -> list[Integer]:
    result: list[Integer] = []
    for back in range(max(map(len, shapes)), 0, -1):
        sizes = [shape[-back] for shape in shapes if len(shape) >= back]
        result.append(next((n for n in sizes if not (isinstance(n, int) and n == 1)), 1))
    return result


def _loops(shape: Sequence[int | None], whole: Sequence[int | None]) -> list[int | None]:
    """For each axis of `shape`, the axis of `whole` that it broadcasts to."""
    axes = range(len(whole) - len(shape), len(whole))
    return [None if size == 1 != whole[axis] else axis for axis, size in zip(axes, shape, strict=True)]


def _generic(
    inputs: Sequence[tuple[Value, Loops]],
    outputs: Sequence[Value],
    rank: int,
    body: Callable[..., Sequence[Value]],
) -> list[Value]:
    parallel = range(len(outputs[0].type.shape))
    known = [(value, [loop or 0 for loop in loops]) for value, loops in inputs]
    op = tensors.generic(known, [(output, parallel) for output in outputs], body)
    linalg.set_indexing(op, rank, [*(loops for _, loops in inputs), *[parallel] * len(outputs)])
    return op.results


def _matmul(left: Value, right: Value, zeros: Value) -> Value:
    batch = zeros.type.shape[:-2]
    row, column, summed = range(len(batch), len(batch) + 3)
    inputs = [
        (left, [*_loops(left.type.shape[:-2], batch), row, summed]),
        (right, [*_loops(right.type.shape[:-2], batch), summed, column]),
    ]
    return _generic(
        inputs, [zeros], summed + 1, lambda x, y, total: [total + x.to("float32") * y.to("float32")]
    )[0]


def _elementwise(
    inputs: Sequence[Value], outputs: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> list[Value]:
    whole = outputs[0].type.shape
    return _generic([(x, _loops(x.type.shape, whole)) for x in inputs], outputs, len(whole), body)
