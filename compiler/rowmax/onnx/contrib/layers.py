"""RotaryEmbedding and the skip normalisations as their standard relatives."""

import onnx_ir as ir

from rowmax.errors import LoweringError
from rowmax.onnx.contrib.pieces import Outputs, arange, merged
from rowmax.onnx.contrib.reading import known_inputs, needed, rank_of, rotated_width
from rowmax.onnx.editor import Editor
from rowmax.onnx.loader import describe
from rowmax.onnx.rules.matching import SWAP_HEADS, is_used, operand


def rotary(ed: Editor, node: ir.Node) -> Outputs:
    given = known_inputs(
        node, 4, "interleaved", "num_heads", "rotary_embedding_dim", scale=1.0, is_packed_batching=0
    )
    x, positions, cos, sin = map(
        needed, [node] * 4, given, ("input", "position_ids", "cos_cache", "sin_cache")
    )
    rank, width = rank_of(ed, node, x, 3, 4), rotated_width(ed, node, cos)
    if (dim := node.attributes.get_int("rotary_embedding_dim", 0)) not in (0, width):
        raise LoweringError(f"{describe(node)}: rotary_embedding_dim is {dim}, but cos_cache is for {width}")
    if rank_of(ed, node, positions, 0, 1, 2) < 2:  # the position of the first token
        positions = ed.op("Add", positions, arange(ed, ed.size(x, -2)))
        positions = ed.op("Expand", positions, ed.concat(ed.size(x, 0), [1]))
    attributes = {
        "interleaved": node.attributes.get_int("interleaved", 0),
        "rotary_embedding_dim": dim or None,
    }
    heads = node.attributes.get_int("num_heads", 0)
    if rank == 4 or (heads and dim):
        attributes["num_heads"] = heads if rank == 3 else None
        return ed.node("RotaryEmbedding", [x, cos, sin, positions], attributes).outputs
    if isinstance(hidden := ed.shape(x, "the input")[2], int):
        attributes["num_heads"] = hidden // width
        return ed.node("RotaryEmbedding", [x, cos, sin, positions], attributes).outputs
    split = ed.op("Transpose", ed.op("Reshape", x, [0, 0, -1, width]), perm=SWAP_HEADS)
    rotated = ed.node("RotaryEmbedding", [split, cos, sin, positions], attributes).outputs[0]
    return [merged(ed, ed.op("Transpose", rotated, perm=SWAP_HEADS))]


def skip_norm(ed: Editor, node: ir.Node) -> Outputs:
    centred = node.op_type == "SkipLayerNormalization"
    _, skip, gamma, *beta, bias = known_inputs(node, 5 if centred else 4, "epsilon")
    total = ed.op("Add", operand(node, 0), needed(node, skip, "skip"))
    total = total if bias is None else ed.op("Add", total, bias)
    attributes = {"axis": -1, "epsilon": node.attributes.get_float("epsilon", 1e-12)}
    inputs = [total, needed(node, gamma, "gamma"), *beta]
    if not centred:
        return [ed.node("RMSNormalization", inputs, attributes).outputs[0], None, None, total]
    statistics = any(map(is_used, node.outputs[1:3]))
    outputs = ed.node("LayerNormalization", inputs, attributes, outputs=3 if statistics else 1).outputs
    return [*outputs, total] if statistics else [outputs[0], None, None, total]
