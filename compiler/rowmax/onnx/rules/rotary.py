"""Rotary position embedding as RotaryEmbedding, and its cosines and sines computed once for all layers."""

import numpy as np
import onnx_ir as ir

from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor, Mismatch
from rowmax.onnx.rules.matching import (
    FLOATS,
    attributes_of,
    either_order,
    is_last_axis,
    is_op,
    made_by,
    operand,
    optional,
    permutation,
    scaling,
    source,
)
from rowmax.onnx.shape_rules import slice_bounds
from rowmax.onnx.sizes import Size

_DEEPEST = 16


def fuse_rotary(ed: Editor, node: ir.Node) -> bool:
    """Rewrite x·cos + Concat(-x[half:], x[:half])·sin."""
    if not is_op(node, "Add"):
        return False
    for left, right in either_order(node):
        straight, turned = made_by(left, "Mul"), made_by(right, "Mul")
        if straight is None or turned is None:
            continue
        for rotated, sin in either_order(turned):
            join = made_by(rotated, "Concat")
            if join is None or len(join.inputs) != 2 or (negate := made_by(operand(join, 0), "Neg")) is None:
                continue
            high, low = _cut(ed, operand(negate, 0)), _cut(ed, operand(join, 1))
            for x, cos in either_order(straight):
                if high and low and source(x) is high[0] is low[0]:
                    _check_halves(ed, x, join, low[1], high[1])
                    ed.replace(node.outputs[0], _rotate(ed, x, cos, sin))
                    return True
    return False


def fuse_cos_sin_cache(ed: Editor, node: ir.Node) -> bool:
    """Feed a RotaryEmbedding from one shared pair cos(p·inv_freq), sin(p·inv_freq).

    The pair has a row for each token rather than for each possible position, so no position is out of range.
    """
    if not is_op(node, "RotaryEmbedding") or optional(node, 3) is not None:
        return False
    caches = [_shared(ed, operand(node, index), 0) for index in (1, 2)]
    if None in caches:
        return False
    new = ed.node("RotaryEmbedding", [node.inputs[0], *caches], attributes_of(node))
    ed.replace(node.outputs[0], new.outputs[0])
    return True


def _cut(ed: Editor, value: ir.Value) -> tuple[ir.Value, tuple[Size, Size] | None] | None:
    """What a value is sliced from, and its range if that is on the last axis alone."""
    if (node := made_by(value, "Slice", "Split")) is None:
        return None
    x = operand(node, 0)
    if not (shape := ed.facts.shape(x)):
        return source(x), None
    last = len(shape) - 1
    if node.op_type == "Slice":
        bounds = slice_bounds(node, shape, ed.facts) or {}
        whole = all(bound == (0, shape[axis]) for axis, bound in bounds.items() if axis != last)
        return source(x), bounds.get(last) if whole else None
    parts = [ed.facts.shape(part) for part in node.outputs[: (source(value).index() or 0) + 1]]
    widths = [part[-1] for part in parts if part]
    known = len(widths) == len(parts) and is_last_axis(ed, x, node.attributes.get_int("axis", 0))
    return source(x), (sum(widths[:-1]), sum(widths)) if known else None


def _check_halves(ed: Editor, x: ir.Value, join: ir.Node, low: object, high: object) -> None:
    shape = ed.shape(x, "the rotated tensor")
    if len(shape) != 4 or x.dtype not in FLOATS or not isinstance(width := shape[3], int):
        raise Mismatch(
            f"the rotated tensor is {x.dtype} {sizes.show(shape)}; it needs rank 4 and a static width"
        )
    halves = width % 2 == 0 and (low, high) == ((0, width // 2), (width // 2, width))
    if not halves or not is_last_axis(ed, x, join.attributes.get_int("axis", 0)):
        raise Mismatch(
            f"the slices {low} and {high} are not the two halves of the last axis, of size {width}"
        )


def _rotate(ed: Editor, x: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
    shape = ed.shape(x, "the rotated tensor")
    tables = [ed.shape(cos, "cos"), ed.shape(sin, "sin")]
    both = sizes.broadcast((1, 1, 1, 1), *tables)
    if sizes.broadcast(shape, both) != shape or any(table[-1:] != shape[-1:] for table in tables):
        raise Mismatch(f"cos and sin are {sizes.show(both)}, which may not fit {sizes.show(shape)}")
    if 1 not in both[1:3]:
        raise Mismatch(f"cos and sin are {sizes.show(both)}, so they differ between heads")
    head_axis = 1 if both[1] == 1 else 2
    caches = [_per_token(ed, _half(ed, table, 0), x, head_axis) for table in (cos, sin)]
    if head_axis == 1:
        return ed.node("RotaryEmbedding", [x, *caches], {}).outputs[0]
    if not isinstance(heads := shape[2], int):
        raise Mismatch(f"the number of heads in {sizes.show(shape)} is not static")
    flat = ed.op("Reshape", x, [0, 0, heads * shape[3]])
    rotated = ed.node("RotaryEmbedding", [flat, *caches], {"num_heads": heads}).outputs[0]
    return ed.op("Reshape", rotated, [0, 0, heads, shape[3]])


def _half(ed: Editor, value: ir.Value, depth: int) -> ir.Value:
    """The first half of the last axis of a value, once its second half is proved to be the same."""
    shape = ed.shape(value, "cos or sin")
    if (table := ed.facts.constant(value)) is not None:
        first, second = np.split(table, 2, axis=-1)
        if np.array_equal(first, second):
            return ed.constant(first, value.dtype)
    elif (node := source(value).producer()) is not None and node.domain == "" and depth < _DEEPEST:
        if node.op_type == "Concat" and len(node.inputs) == 2:
            twice = source(operand(node, 0)) is source(operand(node, 1))
            if twice and is_last_axis(ed, value, node.attributes.get_int("axis", 0)):
                return operand(node, 0)
        elif scaled := scaling(ed, value):
            return _again(ed, node, scaled[1], _half(ed, scaled[1], depth + 1))
        elif _keeps_rows(ed, node, len(shape)):
            return _again(ed, node, operand(node, 0), _half(ed, operand(node, 0), depth + 1))
    raise Mismatch(f"the two halves of {value.name} may differ, and RotaryEmbedding takes only one")


def _keeps_rows(ed: Editor, node: ir.Node, rank: int) -> bool:
    """Whether a node treats all places on the last axis alike, whatever its length."""
    if node.op_type in ("Cos", "Sin", "Cast"):
        return True
    if not node.inputs or not (before := ed.facts.shape(operand(node, 0))):
        return False
    axes = ed.facts.integers(optional(node, 1))
    match node.op_type:
        case "Unsqueeze":
            return axes is not None and all(axis not in (-1, rank - 1) for axis in axes)
        case "Squeeze":
            return axes is not None and all(axis not in (-1, len(before) - 1) for axis in axes)
        case "Gather":
            return node.attributes.get_int("axis", 0) not in (-1, len(before) - 1)
        case "Transpose":
            return permutation(ed, node)[-1] == rank - 1
        case "Slice":
            bounds = slice_bounds(node, before, ed.facts)
            return bounds is not None and rank - 1 not in bounds
    return False


def _again(ed: Editor, node: ir.Node, old: ir.Value, new: ir.Value) -> ir.Value:
    """What a node computes when it reads `new` in place of `old`."""
    inputs = [new if value is old else value for value in node.inputs]
    return ed.op(node.op_type, *inputs, **{name: item.value for name, item in node.attributes.items()})


def _per_token(ed: Editor, table: ir.Value, x: ir.Value, head_axis: int) -> ir.Value:
    """A table that broadcasts against x, as [B, S, D/2]."""
    rank = len(ed.shape(table, "cos or sin"))
    if (axis := head_axis - (4 - rank)) >= 0:
        widen = made_by(table, "Unsqueeze")
        undone = widen is not None and ed.facts.integers(operand(widen, 1)) in ([axis], [axis - rank])
        table = operand(widen, 0) if widen and undone else ed.op("Squeeze", table, [axis])
    shape = ed.shape(x, "the rotated tensor")
    if ed.shape(table, "cos or sin")[:-1] == (shape[0], shape[3 - head_axis]):
        return table
    return ed.op("Expand", table, ed.concat(ed.size(x, 0), ed.size(x, 3 - head_axis), [1]))


def _shared(ed: Editor, value: ir.Value, depth: int) -> ir.Value | None:
    """The value rebuilt from the shared angles, or None if it is not a function of such angles."""
    if (node := source(value).producer()) is None or depth > _DEEPEST:
        return None
    if is_op(node, "Cos", "Sin"):
        angles = _angles(ed, operand(node, 0))
        return angles and ed.op(node.op_type, angles)
    scaled = scaling(ed, value)
    if not scaled and not is_op(node, "Cast", "Expand", "Squeeze", "Unsqueeze"):
        return None
    inner = scaled[1] if scaled else operand(node, 0)
    rebuilt = _shared(ed, inner, depth + 1)
    return rebuilt and _again(ed, node, inner, rebuilt)


def _angles(ed: Editor, value: ir.Value) -> ir.Value | None:
    """positions[B, S, 1] · inv_freq[F], from that or from (inv_freq[B or 1, F, 1] @ positions[B, 1, S])ᵀ."""
    if product := made_by(value, "Mul"):
        for positions, inv_freq in either_order(product):
            if _is_row(ed, inv_freq) and (ed.facts.shape(positions) or ())[-1:] == (1,):
                return ed.op("Mul", source(positions), source(inv_freq))
        return None
    transpose = made_by(value, "Transpose")
    product = transpose and made_by(operand(transpose, 0), "MatMul")
    if not (transpose and product) or permutation(ed, transpose) != [0, 2, 1]:
        return None
    column, positions = operand(product, 0), operand(product, 1)
    expand = made_by(column, "Expand")
    frequencies = ed.facts.constant(operand(expand, 0) if expand else column)
    if frequencies is None:
        return None
    used, by_token = ed.shape(column, "inv_freq"), ed.shape(positions, "the positions")
    if len(by_token) != 3 or by_token[1] != 1:
        raise Mismatch(f"the positions are {sizes.show(by_token)}, not [B, 1, S]")
    count = frequencies.size
    if (
        frequencies.shape[-2:] != (count, 1)
        or used[-2:] != (count, 1)
        or used[:-2] not in ((), (1,), by_token[:1])
    ):
        raise Mismatch(
            f"inv_freq is {sizes.show(frequencies.shape)} expanded to {sizes.show(used)}; "
            f"for positions {sizes.show(by_token)} it must be [1 or B, F, 1]"
        )
    row = ed.constant(frequencies.reshape(-1), column.dtype)
    return ed.op("Mul", ed.op("Transpose", positions, perm=[0, 2, 1]), row)


def _is_row(ed: Editor, value: ir.Value) -> bool:
    table = ed.facts.constant(value)
    return table is not None and table.shape[-1:] == (table.size,)
