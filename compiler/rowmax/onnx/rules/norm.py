"""Layer and RMS normalisation as single operators, and then joined with the residual sum before them."""

import onnx_ir as ir

from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor, Mismatch
from rowmax.onnx.loader import MICROSOFT
from rowmax.onnx.rules.matching import (
    FLOATS,
    attributes_of,
    either_order,
    is_last_axis,
    is_op,
    is_used,
    made_by,
    operand,
    optional,
    readers,
    require_private,
    source,
)


def fuse_norm(ed: Editor, node: ir.Node) -> bool:
    """Rewrite weight · x / sqrt(mean(x²) + epsilon), where x may first be centred."""
    if not is_op(node, "Mul"):
        return False
    for normal, weight in either_order(node):
        inner: list[ir.Node] = []
        if narrow := made_by(normal, "Cast"):
            inner.append(narrow)
            normal = operand(narrow, 0)
        if (found := _divided_by_rms(ed, normal, inner)) is None:
            continue
        x, epsilon = found
        op_type = "RMSNormalization"
        centre = made_by(x, "Sub")
        mean = centre and _mean(ed, operand(centre, 1))
        if centre and mean and source(operand(mean, 0)) is source(operand(centre, 0)):
            inner += [centre, mean]
            x, op_type = operand(centre, 0), "LayerNormalization"
        if narrow:
            if x.dtype != ir.DataType.FLOAT or (widen := made_by(x, "Cast")) is None:
                continue
            x = operand(widen, 0)
        if x.dtype not in FLOATS or x.dtype != weight.dtype or not _is_per_feature(ed, weight, x):
            continue
        require_private(inner, node)
        ed.replace(
            node.outputs[0], ed.node(op_type, [x, weight], {"axis": -1, "epsilon": epsilon}).outputs[0]
        )
        return True
    return False


def fuse_norm_bias(ed: Editor, node: ir.Node) -> bool:
    """Move a bias that is added to a LayerNormalization into it."""
    if not is_op(node, "Add"):
        return False
    for normal, bias in either_order(node):
        norm = made_by(normal, "LayerNormalization")
        if norm is None or optional(norm, 2) is not None or len(norm.outputs) > 1:
            continue
        alone = readers(norm.outputs[0]) == [node] and not norm.outputs[0].is_graph_output()
        if alone and _is_per_feature(ed, bias, normal) and _is_per_feature(ed, operand(norm, 1), normal):
            new = ed.node(norm.op_type, [*norm.inputs[:2], bias], attributes_of(norm))
            ed.replace(node.outputs[0], new.outputs[0])
            return True
    return False


def fuse_skip_norm(ed: Editor, node: ir.Node) -> bool:
    """Rewrite the normalisation of x + skip. The sum becomes output 3, for its other users."""
    if not is_op(node, "LayerNormalization", "RMSNormalization"):
        return False
    total = operand(node, 0)
    if (add := made_by(total, "Add")) is None:
        return False
    x, skip = operand(add, 0), operand(add, 1)
    xs, skips = ed.shape(x, "the input"), ed.shape(skip, "the skip")
    if min(len(xs), len(skips)) < 2:  # a bias, not a residual
        return False
    if xs != skips and len(xs) == len(skips) == 3 and xs == (1, *skips[1:]):
        x, skip, xs, skips = skip, x, skips, xs
    if len(xs) > 3 or (skips != xs and (len(xs) != 3 or skips not in ((1, *xs[1:]), xs[1:]))):
        raise Mismatch(f"it adds {sizes.show(xs)} and {sizes.show(skips)}; both must be [B, S, H] or [T, H]")
    if not is_last_axis(ed, total, axis := node.attributes.get_int("axis", -1)):
        raise Mismatch(f"it normalises from axis {axis}, not only the last axis")
    if any(map(is_used, node.outputs[1:])):
        raise Mismatch("its mean or its inverse deviation has another user")
    if x.dtype not in FLOATS or node.attributes.get_int("stash_type", 1) != ir.DataType.FLOAT:
        raise Mismatch("it does not compute in float32")
    if not all(
        value.dtype == x.dtype and _is_per_feature(ed, value, x) for value in node.inputs[1:] if value
    ):
        raise Mismatch("its weight or bias is not one number of the input's type for each feature")
    shared = total.is_graph_output() or len(source(total).uses()) > 1 or len(total.uses()) > 1
    new = ed.node(
        "SkipLayerNormalization"
        if node.op_type == "LayerNormalization"
        else "SkipSimplifiedLayerNormalization",
        [x, skip, *node.inputs[1:]],
        {"epsilon": node.attributes.get_float("epsilon", 1e-5)},
        outputs=[True, False, False, True] if shared else 1,
        domain=MICROSOFT,
    )
    ed.replace(node.outputs[0], new.outputs[0])
    if shared:
        ed.replace(source(total), new.outputs[3])
    return True


def _is_per_feature(ed: Editor, parameter: ir.Value, x: ir.Value) -> bool:
    shape = ed.facts.shape(x)
    return bool(shape) and ed.facts.shape(parameter) == (shape or ())[-1:]


def _mean(ed: Editor, value: ir.Value) -> ir.Node | None:
    """The ReduceMean behind a value, if it is over the last axis and keeps that axis."""
    node = made_by(value, "ReduceMean")
    if node is None or not node.attributes.get_int("keepdims", 1):
        return None
    axes = ed.facts.integers(optional(node, 1)) or []
    return node if len(axes) == 1 and is_last_axis(ed, operand(node, 0), axes[0]) else None


def _divided_by_rms(ed: Editor, value: ir.Value, inner: list[ir.Node]) -> tuple[ir.Value, float] | None:
    """x and epsilon, if the value is x / sqrt(mean(x²) + epsilon). Adds the nodes to `inner`."""
    candidates = []
    if divide := made_by(value, "Div"):
        candidates.append((operand(divide, 0), operand(divide, 1), [divide]))
    elif multiply := made_by(value, "Mul"):
        for x, factor in either_order(multiply):
            invert = made_by(factor, "Reciprocal", "Div")
            if invert and (invert.op_type == "Reciprocal" or ed.facts.scalar(operand(invert, 0)) == 1):
                candidates.append((x, operand(invert, -1), [multiply, invert]))
    for x, deviation, nodes in candidates:
        root = made_by(deviation, "Sqrt")
        if not root or (add := made_by(operand(root, 0), "Add")) is None:
            continue
        for variance, small in either_order(add):
            mean, epsilon = _mean(ed, variance), ed.facts.scalar(small)
            square = mean and made_by(operand(mean, 0), "Pow", "Mul")
            if not (mean and square) or epsilon is None or source(operand(square, 0)) is not source(x):
                continue
            other = operand(square, 1)
            squared = ed.facts.scalar(other) == 2 if square.op_type == "Pow" else source(other) is source(x)
            if squared and ed.facts.shape(value) == ed.facts.shape(x):
                inner += [*nodes, root, add, mean, square]
                return x, epsilon
    return None
