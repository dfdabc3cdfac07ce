"""onnxruntime's com.microsoft operators, restated with the standard Attention and its relatives."""

from collections.abc import Callable

import onnx_ir as ir

from rowmax.errors import LoweringError
from rowmax.onnx.contrib.group_query import group_query_attention
from rowmax.onnx.contrib.layers import rotary, skip_norm
from rowmax.onnx.contrib.multi_head import multi_head_attention, packed_multi_head_attention
from rowmax.onnx.contrib.pieces import Outputs
from rowmax.onnx.editor import Editor
from rowmax.onnx.loader import MICROSOFT, describe
from rowmax.onnx.rules.matching import is_used

_OPERATORS: dict[str, Callable[[Editor, ir.Node], Outputs]] = {
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": multi_head_attention,
    "PackedMultiHeadAttention": packed_multi_head_attention,
    "RotaryEmbedding": rotary,
    "SkipLayerNormalization": skip_norm,
    "SkipSimplifiedLayerNormalization": skip_norm,
}


def standardize(ed: Editor, node: ir.Node) -> bool:
    """Rewrite one com.microsoft node. Raises LoweringError for what has no standard equivalent."""
    if node.domain != MICROSOFT or node.op_type not in _OPERATORS:
        return False
    outputs = _OPERATORS[node.op_type](ed, node)
    for index, old in enumerate(node.outputs):
        if is_used(old):
            if index >= len(outputs) or (new := outputs[index]) is None:
                raise LoweringError(f"{describe(node)}: output {index} ({old.name!r}) is not supported")
            ed.replace(old, new)
    return True
