"""Attributes to and from Python data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from rowmax.ir.types import Type


@dataclass(frozen=True)
class Syntax:
    """An attribute in MLIR's own syntax. Never make one from a user's text: a `str` stays text."""

    text: str


@dataclass(frozen=True)
class Map:
    """An indexing map over `rank` loops. A result that is not a plain loop index is None."""

    rank: int
    results: tuple[int | None, ...]


UNIT = Syntax("unit")


def dense_array(values: Sequence[int], element: str = "i64") -> Syntax:
    return Syntax(f"array<{element}: {', '.join(map(str, values))}>" if values else f"array<{element}>")


def segments(*sizes: int) -> dict[str, Syntax]:
    """How an op's operands divide into its named groups."""
    return {"operandSegmentSizes": dense_array(sizes, "i32")}


def encode(value: object) -> Any:
    match value:
        case Syntax(text):
            return ir.Attribute.parse(text)
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case str():
            return ir.StringAttr.get(value)
        case Type():
            return ir.TypeAttr.get(ir.Type.parse(str(value)))
        case Map(rank, results):
            return ir.AffineMapAttr.get(ir.AffineMap.get(rank, 0, list(map(ir.AffineDimExpr.get, results))))
        case list() | tuple():
            return ir.ArrayAttr.get([encode(item) for item in value])
        case dict():
            return ir.DictAttr.get({key: encode(item) for key, item in value.items()})
    return value


def decode(attribute: Any) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.AffineMapAttr):
        results = attribute.value.results
        positions = (r.position if isinstance(r, ir.AffineDimExpr) else None for r in results)
        return Map(attribute.value.n_dims, tuple(positions))
    if isinstance(attribute, ir.ArrayAttr):
        return [decode(item) for item in attribute]
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.DictAttr):
        return {attribute[i].name: decode(attribute[i].attr) for i in range(len(attribute))}
    return Syntax(str(attribute))


def number(value: float, type: Type) -> Any:
    """The attribute of a scalar constant, or of a vector that repeats it."""
    element = ir.Type.parse(str(Type(type.dtype)))
    if type.is_float:
        scalar = ir.FloatAttr.get(element, float(value))
    else:
        scalar = ir.IntegerAttr.get(element, int(value))
    return ir.DenseElementsAttr.get_splat(ir.Type.parse(str(type)), scalar) if type.container else scalar
