"""The inputs and attributes of a com.microsoft node, checked."""

import onnx_ir as ir

from rowmax.errors import LoweringError
from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor
from rowmax.onnx.loader import describe
from rowmax.onnx.rules.matching import optional


def known_inputs(node: ir.Node, count: int, *attributes: str, **inert: object) -> list[ir.Value | None]:
    """The first `count` inputs. Refuses later ones, unlisted attributes, and `inert` ones at other values."""
    for index, value in enumerate(node.inputs[count:], count):
        if value is not None:
            raise LoweringError(f"{describe(node)}: input {index} ({value.name!r}) is not supported")
    for name, attribute in node.attributes.items():
        if name not in attributes and (name not in inert or attribute.value != inert[name]):
            raise LoweringError(
                f"{describe(node)}: the attribute {name}={attribute.value!r} is not supported"
            )
    return [optional(node, index) for index in range(count)]


def needed(node: ir.Node, value: ir.Value | None, name: str) -> ir.Value:
    if value is None:
        raise LoweringError(f"{describe(node)} lacks its input {name}")
    return value


def head_count(node: ir.Node, name: str) -> int:
    if (count := node.attributes.get_int(name, 0)) <= 0:
        raise LoweringError(f"{describe(node)}: {name} is {count}; it must be positive")
    return count


def rank_of(ed: Editor, node: ir.Node, value: ir.Value, *allowed: int) -> int:
    shape = ed.facts.shape(value)
    if shape is None or len(shape) not in allowed:
        got = "an unknown rank" if shape is None else f"shape {sizes.show(shape)}"
        raise LoweringError(f"{describe(node)}: {value.name!r} has {got}; its rank must be one of {allowed}")
    return len(shape)


def scale_of(node: ir.Node) -> float | None:
    """onnxruntime takes a scale of 0 for the default."""
    if (scale := node.attributes.get_float("scale", 0.0)) < 0:
        raise LoweringError(
            f"{describe(node)}: the attribute scale={scale} is not supported; it must be positive"
        )
    return scale or None


def rotated_width(ed: Editor, node: ir.Node, cache: ir.Value) -> int:
    shape = ed.facts.shape(cache)
    if shape is None or len(shape) != 2 or not isinstance(shape[1], int):
        raise LoweringError(
            f"{describe(node)}: {cache.name!r} must be a matrix with a static number of columns"
        )
    return 2 * shape[1]
