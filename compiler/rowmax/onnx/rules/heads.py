"""Absorbs into Attention what surrounds it: repeated heads, the KV cache, and the head split and merge."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor, Mismatch
from rowmax.onnx.rules.matching import (
    SWAP_HEADS,
    attributes_of,
    is_op,
    is_used,
    made_by,
    operand,
    optional,
    permutation,
    readers,
    require_private,
)
from rowmax.onnx.sizes import Size

_NO_HEAD_COUNTS: dict[str, Any] = {"q_num_heads": None, "kv_num_heads": None}
"""Operands of rank 4 need none, and one that the node has may count repeated heads."""


def fuse_gqa(ed: Editor, node: ir.Node) -> bool:
    """Read K and V before Unsqueeze, Expand and Reshape repeat their heads, and take in their cache."""
    if not _is_by_head(ed, node):
        return False
    k, v = _unrepeated(ed, operand(node, 1), "K"), _unrepeated(ed, operand(node, 2), "V")
    if k is None and v is None:
        return False
    if k is None or v is None:
        raise Mismatch(f"the heads of {'V' if k is None else 'K'} are repeated, but not those of both")
    if optional(node, 4) is not None or any(map(is_used, node.outputs[1:3])):
        raise Mismatch("the node's own cache holds the repeated heads")
    qs, ks, vs = ed.shape(operand(node, 0), "Q"), ed.shape(k, "K"), ed.shape(v, "V")
    if ks[1] != vs[1] or not isinstance(ks[1], int):
        raise Mismatch(f"K is {sizes.show(ks)} and V {sizes.show(vs)}; they need one static number of heads")
    if not isinstance(qs[1], int) or ks[1] == 0 or qs[1] % ks[1]:
        raise Mismatch(f"Q is {sizes.show(qs)}; its heads are not a multiple of K's {ks[1]}")
    if not _absorb_cache(ed, node, k, v):
        finish(ed, node, rebuild(ed, node, [node.inputs[0], k, v, *node.inputs[3:]], **_NO_HEAD_COUNTS))
    return True


def fuse_cache(ed: Editor, node: ir.Node) -> bool:
    """Take in the cache of an Attention whose heads are not repeated."""
    if not _is_by_head(ed, node) or optional(node, 4) is not None or any(map(is_used, node.outputs[1:3])):
        return False
    return _absorb_cache(ed, node, operand(node, 1), operand(node, 2))


def drop_idle_reshape(ed: Editor, node: ir.Node) -> bool:
    """Remove a Reshape of an Attention's result to the shape it has, which would hide the head merge."""
    if not is_op(node, "Reshape") or not made_by(x := operand(node, 0), "Attention"):
        return False
    if (shape := ed.facts.shape(x)) is None or shape != ed.facts.shape(node.outputs[0]):
        return False
    ed.replace(node.outputs[0], x)
    return True


def fuse_mha(ed: Editor, node: ir.Node) -> bool:
    """Give Attention [B, S, H·D] operands and result, in place of the transposes around it."""
    if not _is_by_head(ed, node):
        return False
    operands = {name: operand(node, index) for index, name in enumerate("QKV")}
    whole = [name for name, value in operands.items() if not _is_split(ed, value)]
    if len(whole) == 3:
        return False
    if whole:
        raise Mismatch(f"{' and '.join(whole)}: not split into heads by a transpose from [B, S, H, D]")
    y = node.outputs[0]
    merges = [user for user in readers(y) if is_op(user, "Transpose") and permutation(ed, user) == SWAP_HEADS]
    if not merges:
        raise Mismatch("the heads of the result are not merged by a transpose to [B, S, H, D]")
    require_private([node], merges[0])
    qs, ks, vs = shapes = [ed.shape(value, name) for name, value in operands.items()]
    if not all(isinstance(size, int) for shape in shapes for size in shape[1::2]):
        raise Mismatch(f"the heads and head sizes of {', '.join(map(sizes.show, shapes))} are not all static")
    flat = [_unsplit(ed, value, *shape[1::2]) for value, shape in zip(operands.values(), shapes, strict=True)]
    new = rebuild(ed, node, [*flat, *node.inputs[3:]], q_num_heads=qs[1], kv_num_heads=ks[1])
    finish(ed, node, new, start=1)
    result, merged = new.outputs[0], merges[0].outputs[0]
    for user in readers(merged):
        if is_op(user, "Reshape") and ed.facts.shape(user.outputs[0]) == ed.facts.shape(result):
            ed.replace(user.outputs[0], result)
    ed.replace(merged, ed.op("Reshape", result, [0, 0, qs[1], vs[3]]))
    return True


def rebuild(
    ed: Editor, node: ir.Node, inputs: Sequence[ir.Value | None], *, present: bool = False, **changes: Any
) -> ir.Node:
    """An Attention like `node`, with other inputs, and with all the attributes that are not in `changes`."""
    outputs = [bool(value.name) for value in node.outputs]
    if present:
        outputs[1:3] = [True, True]
    new = ed.node("Attention", inputs, attributes_of(node) | changes, outputs=outputs)
    ed.pass_name(new)
    new.meta.update(node.meta)
    new.metadata_props.update(node.metadata_props)
    return new


def finish(ed: Editor, old: ir.Node, new: ir.Node, start: int = 0) -> None:
    """Hand the users of one Attention's outputs to another's."""
    for before, after in zip(old.outputs[start:], new.outputs[start:], strict=False):
        if is_used(before):
            ed.replace(before, after)


def _is_by_head(ed: Editor, node: ir.Node) -> bool:
    return is_op(node, "Attention") and len(ed.facts.shape(operand(node, 0)) or ()) == 4


def _unrepeated(ed: Editor, value: ir.Value, what: str) -> ir.Value | None:
    """x, if the value is x with each head repeated in a row."""
    merge = made_by(value, "Reshape")
    expand = merge and made_by(operand(merge, 0), "Expand", "Tile")
    widen = expand and made_by(operand(expand, 0), "Unsqueeze", "Reshape")
    if not (expand and widen):
        return None
    x = operand(widen, 0)
    shapes = [ed.shape(step, what) for step in (x, widen.outputs[0], expand.outputs[0], value)]
    if len(shapes[0]) == 4 and len(shapes[2]) == 5:
        (batch, heads, *rest), group = shapes[0], shapes[2][2]
        merged = sizes.product((heads, group))
        if shapes[1:] == [(batch, heads, 1, *rest), (batch, heads, group, *rest), (batch, merged, *rest)]:
            return x
    raise Mismatch(
        f"{what} goes {' to '.join(map(sizes.show, shapes))}, which may not repeat each head in a row"
    )


def _absorb_cache(ed: Editor, node: ir.Node, k: ir.Value, v: ir.Value) -> bool:
    """If K and V are each Concat(past, new), let Attention join them."""
    joins = [made_by(value, "Concat") for value in (k, v)]
    if not all(
        join and len(join.inputs) == 2 and join.attributes.get_int("axis") in (2, -2) for join in joins
    ):
        return False
    # These count from the first key without a past input, and from the first new key with one.
    windows = [node.attributes.get_int(f"{side}_window_size", -1) for side in ("left", "right")]
    if node.attributes.get_int("is_causal", 0) or max(windows) >= 0 or optional(node, 6) is not None:
        return False
    past_k, new_k, past_v, new_v = (operand(join, n) for join in joins if join for n in (0, 1))
    pk, nk, pv, nv = shapes = [ed.facts.shape(value) or () for value in (past_k, new_k, past_v, new_v)]
    # The totals are equal in any run that works, so one equal part proves the other.
    if any(len(shape) != 4 for shape in shapes) or (pk[2] != pv[2] and nk[2] != nv[2]):
        return False
    inputs = [node.inputs[0], new_k, new_v, optional(node, 3), past_k, past_v]
    new = rebuild(ed, node, inputs, present=True, **_NO_HEAD_COUNTS)
    finish(ed, node, new)
    ed.replace(k, new.outputs[1])
    ed.replace(v, new.outputs[2])
    return True


def _is_split(ed: Editor, value: ir.Value) -> bool:
    if rotary := made_by(value, "RotaryEmbedding"):
        return _is_split(ed, operand(rotary, 0))
    transpose = made_by(value, "Transpose")
    return transpose is not None and permutation(ed, transpose) == SWAP_HEADS


def _unsplit(ed: Editor, value: ir.Value, heads: int, head_dim: Size) -> ir.Value:
    """The [B, S, H·D] form of a value for which `_is_split` holds."""
    if rotary := made_by(value, "RotaryEmbedding"):
        inputs = [_unsplit(ed, operand(rotary, 0), heads, head_dim), *rotary.inputs[1:]]
        return ed.node("RotaryEmbedding", inputs, attributes_of(rotary) | {"num_heads": heads}).outputs[0]
    transpose = made_by(value, "Transpose")
    assert transpose is not None
    x = operand(transpose, 0)
    flat = (*ed.shape(x, "a head split")[:2], heads * head_dim)
    if (split := made_by(x, "Reshape")) and ed.facts.shape(operand(split, 0)) == flat:
        return operand(split, 0)
    return ed.op("Reshape", x, [0, 0, flat[2]])
