"""Small graphs that several of the operators are made of."""

from collections.abc import Sequence

import onnx_ir as ir

from rowmax.onnx.editor import Editor
from rowmax.onnx.rules.matching import SWAP_HEADS

Outputs = Sequence[ir.Value | None]


INT64 = int(ir.DataType.INT64)


def arange(ed: Editor, length: ir.Value) -> ir.Value:
    return ed.op("Range", 0, ed.op("Squeeze", length), 1)


def split_heads(ed: Editor, x: ir.Value, heads: int) -> ir.Value:
    head_dim = ed.op("Div", ed.size(x, 2), [heads])
    return ed.op("Transpose", ed.op("Reshape", x, ed.concat([0, 0, heads], head_dim)), perm=SWAP_HEADS)


def merged(ed: Editor, x: ir.Value) -> ir.Value:
    """[B, S, H, D] as [B, S, H·D]."""
    return ed.op("Reshape", x, ed.concat([0, 0], ed.op("Mul", ed.size(x, 2), ed.size(x, 3))))


def biased(ed: Editor, parts: list[ir.Value], bias: ir.Value | None) -> list[ir.Value]:
    """Each of Q, K and V plus its stretch of one long bias."""
    if bias is None:
        return parts
    results, start = [], ed.constant([0])
    for part in parts:
        stop = ed.op("Add", start, ed.size(part, -1))
        results.append(ed.op("Add", part, ed.op("Slice", bias, start, stop)))
        start = stop
    return results


def additive(ed: Editor, keep: ir.Value, bias: ir.Value | None) -> ir.Value:
    return keep if bias is None else ed.op("Where", keep, bias, ed.constant(float("-inf"), bias.dtype))
