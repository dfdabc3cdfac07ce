"""Restates the masks of fused nodes so that onnxruntime reads them as the standard does."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rowmax.onnx.editor import Editor
from rowmax.onnx.rules.heads import finish, rebuild
from rowmax.onnx.rules.matching import is_op, operand, optional
from rowmax.onnx.rules.sdpa import FROM_SOFTMAX


def make_portable(ed: Editor, node: ir.Node) -> bool:
    """Give the mask a row for each query, and keep it above the lowest float."""
    if not is_op(node, "Attention") or not node.meta.get(FROM_SOFTMAX) or (mask := optional(node, 3)) is None:
        return False
    if mask.dtype is not None and mask.dtype != ir.DataType.BOOL:
        # onnxruntime takes the lowest float for -inf, and zeroes a row of it. Softmax averages such a row.
        lowest = np.array(ml_dtypes.finfo(mask.dtype.numpy()).min, mask.dtype.numpy())
        above = np.nextafter(lowest, np.zeros_like(lowest))
        at_lowest = ed.op("Equal", mask, ed.constant(lowest, mask.dtype))
        mask = ed.op("Where", at_lowest, ed.constant(above, mask.dtype), mask)
    q = operand(node, 0)
    if ed.shape(mask, "the mask")[-2] != ed.shape(q, "Q")[-2]:
        # onnxruntime does not broadcast a mask over the queries.
        mask = ed.op("Expand", mask, ed.concat(ed.size(q, -2), [1]))
    finish(ed, node, rebuild(ed, node, [*node.inputs[:3], mask, *node.inputs[4:]]))
    return True
