"""Replaces a mask by `is_causal`, when that is proved for all sizes and all inputs.

The proof evaluates the mask's subgraph at two symbolic positions: any key up to the query's own must be
kept with no bias, and any later key must be excluded. A mask that reads data, such as padding, is kept.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor
from rowmax.onnx.facts import Facts
from rowmax.onnx.rules.heads import finish, rebuild
from rowmax.onnx.rules.matching import is_op, operand, optional
from rowmax.onnx.shape_rules import BROADCASTING, slice_bounds
from rowmax.onnx.sizes import Shape, Size

Element = Any
"""A bool, a float, or an integer that may be symbolic."""

_DEEPEST = 40


class _Unproved(Exception):
    """The element depends on data, on sizes, or on an operator that the proof does not follow."""


def prove_causal(ed: Editor, node: ir.Node) -> bool:
    """Drop a mask that is causal, or that keeps everything."""
    if not is_op(node, "Attention") or (mask := optional(node, 3)) is None or optional(node, 6) is not None:
        return False
    # The scores that the node returns would show -inf in place of the mask's own number.
    if len(node.outputs) > 3 or node.attributes.get_int("right_window_size", -1) >= 0:
        return False
    past = optional(node, 4)
    q, k, shape = (ed.facts.shape(value) for value in (operand(node, 0), operand(node, 1), mask))
    cached = ed.facts.shape(past) if past else (0, 0)
    if not (q and k and shape and cached) or shape[-1] != sizes.normal(cached[-2] + k[-2]):
        return False
    *batch, row, gap = (sizes.unknown() for _ in range(5))

    def element(query: Size, key: Size) -> Element:
        scores = (*sizes.broadcast((1, 1, 1), shape[:-1])[-3:-1], q[-2], shape[-1])
        return _Evaluator(ed.facts).broadcast(mask, (*batch[:2], query, key), scores, 0)

    inputs = [*node.inputs[:3], None, *node.inputs[4:]]
    if _holds(lambda: _keeps(element(row, gap))):
        finish(ed, node, rebuild(ed, node, inputs))
        return True
    own = row + cached[-2]
    if (past is None or q[-2] == k[-2]) and _holds(
        lambda: _keeps(element(row, own - gap)) and _excludes(element(row, own + 1 + gap), mask)
    ):
        finish(ed, node, rebuild(ed, node, inputs, is_causal=1))
        return True
    return False


def _holds(claim: Callable[[], bool]) -> bool:
    try:
        return claim()
    except _Unproved:
        return False


def _keeps(element: Element) -> bool:
    return element if isinstance(element, bool) else bool(element == 0)


def _excludes(element: Element, mask: ir.Value) -> bool:
    """Each causal row keeps a key, beside which the lowest float has weight zero, as -inf has."""
    if not isinstance(element, float):
        return element is False
    assert mask.dtype is not None
    return element <= float(ml_dtypes.finfo(mask.dtype.numpy()).min) / 2


def _at_most(left: Element, right: Element) -> bool:
    if isinstance(left, float) or isinstance(right, float):
        return bool(_number(left) <= _number(right))
    if (verdict := sizes.at_most(left, right)) is None:
        raise _Unproved
    return verdict


def _number(element: Element) -> float:
    if not isinstance(element, bool | int | float):
        raise _Unproved
    return float(element)


def _equal(left: Element, right: Element) -> bool:
    return _at_most(left, right) and _at_most(right, left)


_ELEMENTWISE: dict[str, Callable[..., Element]] = {
    "Add": operator.add,
    "And": operator.and_,
    "Equal": _equal,
    "Greater": lambda left, right: not _at_most(left, right),
    "GreaterOrEqual": lambda left, right: _at_most(right, left),
    "Identity": lambda x: x,
    "Less": lambda left, right: not _at_most(right, left),
    "LessOrEqual": _at_most,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Or": operator.or_,
    "Sub": operator.sub,
}


class _Evaluator:
    """Evaluates one element of a tensor, at a symbolic index."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._seen: dict[tuple[ir.Value, Shape], Element] = {}

    def broadcast(self, value: ir.Value, index: Shape, shape: Shape, depth: int) -> Element:
        """The element of a value that lands at `index` when the value is broadcast to `shape`."""
        own = self._shape(value)
        skipped = len(shape) - len(own)
        if skipped < 0:
            raise _Unproved
        position = []
        for size, full, at in zip(own, shape[skipped:], index[skipped:], strict=True):
            # A symbolic size other than the full one may or may not be 1.
            position.append(0 if size == 1 else at if size == full else sizes.unknown())
        return self._element(value, tuple(position), depth)

    def _shape(self, value: ir.Value) -> Shape:
        if (shape := self._facts.shape(value)) is None:
            raise _Unproved
        return shape

    def _element(self, value: ir.Value, index: Shape, depth: int) -> Element:
        if (value, index) not in self._seen:
            if depth > _DEEPEST or value.dtype is None:
                raise _Unproved
            self._seen[value, index] = _as(value.dtype, self._compute(value, index, depth + 1))
        return self._seen[value, index]

    def _compute(self, value: ir.Value, index: Shape, depth: int) -> Element:
        table = self._facts.constant(value)
        table = self._facts.contents(value) if table is None else table
        if table is not None and (table.size == 1 or table.dtype != object):
            return _look_up(table, index)
        node, shape = value.producer(), self._shape(value)
        if node is None or node.domain != "" or not node.inputs:
            raise _Unproved

        def argument(n: int) -> Element:
            return self.broadcast(operand(node, n), index, shape, depth)

        x = operand(node, 0)
        match node.op_type:
            case "Where":
                return argument(1 if argument(0) else 2)
            case "Cast" | "CastLike" | "Expand":
                return argument(0)
            case name if name in _ELEMENTWISE:
                return _ELEMENTWISE[name](*map(argument, range(2 if name in BROADCASTING else 1)))
            case "ConstantOfShape":
                fill = node.attributes.get_tensor("value")
                return 0.0 if fill is None else fill.numpy().item()
            case "Range":
                start, step = (self._element(operand(node, n), (), depth) for n in (0, 2))
                if isinstance(start, float):
                    raise _Unproved
                return start + step * index[0]
            case "Trilu":
                k = optional(node, 1)
                diagonal = index[-2] + (0 if k is None else self.broadcast(k, (0,), (1,), depth))
                upper = node.attributes.get_int("upper", 1)
                return argument(0) if _at_most(*(diagonal, index[-1])[:: 1 if upper else -1]) else 0
            case "Unsqueeze" | "Squeeze" | "Reshape":
                source = self._shape(x)
                if [size for size in source if size != 1] != [size for size in shape if size != 1]:
                    raise _Unproved
                moving = iter([at for at, size in zip(index, shape, strict=True) if size != 1])
                return self._element(x, tuple(0 if size == 1 else next(moving) for size in source), depth)
            case "Slice":
                bounds = slice_bounds(node, self._shape(x), self._facts)
                if bounds is None or None in bounds.values():
                    raise _Unproved
                starts = {axis: bound[0] for axis, bound in bounds.items() if bound}
                return self._element(x, tuple(at + starts.get(n, 0) for n, at in enumerate(index)), depth)
        raise _Unproved


def _as(dtype: ir.DataType, element: Element) -> Element:
    """An element converted to a dtype. Symbolic ones must stay in an integer type that holds any size."""
    if dtype == ir.DataType.BOOL:
        return element if isinstance(element, bool) else not _equal(element, 0)
    if dtype in (ir.DataType.INT64, ir.DataType.INT32) and not isinstance(element, float):
        return sizes.normal(element)
    number = _number(sizes.normal(element) if not isinstance(element, float) else element)
    if math.isnan(number) or (dtype.is_integer() and number not in (0, 1)):
        raise _Unproved
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(dtype.numpy())) if dtype.is_floating_point() else int(number)


def _look_up(table: Any, index: Shape) -> Element:
    """An element of a constant that is uniform, or a ramp, or two values split along a diagonal."""
    index = tuple(at for at, size in zip(index, table.shape, strict=True) if size != 1)
    table = table.squeeze()
    if table.size == 0 or table.dtype.kind in "SU":
        raise _Unproved
    if table.size == 1 or (table == table.flat[0]).all():
        return table.item(0)
    if table.dtype.kind == "i" and table.ndim <= 2:
        steps = [int(np.diff(table, axis=axis).flat[0]) for axis in range(table.ndim)]
        if all((np.diff(table, axis=axis) == step).all() for axis, step in enumerate(steps)):
            return table.item(0) + sum(step * at for step, at in zip(steps, index, strict=True))
    if table.ndim >= 2:
        rows, columns = table.shape[-2:]
        matrix = table.reshape(-1, rows, columns)[0]
        below, above = matrix[-1, 0], matrix[0, -1]
        diagonal = int((matrix[0] == below).sum() + (matrix[:, 0] == below).sum()) - rows - 1
        diagonal += bool(matrix[0, 0] != below)
        if (table == np.where(np.tri(rows, columns, diagonal, dtype=bool), below, above)).all():
            return np.asarray(below if _at_most(index[-1], index[-2] + diagonal) else above).item()
    raise _Unproved
