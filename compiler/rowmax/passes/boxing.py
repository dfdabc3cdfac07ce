"""The runtime passes tensors only, so a user's function with scalars gets a caller that boxes them."""

from __future__ import annotations

from rowmax.ir import tensors
from rowmax.ir.attributes import Syntax, segments
from rowmax.ir.core import Op, create
from rowmax.ir.module import Module
from rowmax.ir.types import ELEMENTS, Type, itemsize, tensor
from rowmax.ir.value import Value, emit


def boxed(module: Module, function: Op) -> Op:
    """`function` if it has no scalar arguments or results, or else a new one with tensors of rank 0."""
    arguments, returned = function.body.arguments, function.blocks[-1].yielded
    if not any(_is_scalar(value.type) for value in (*arguments, *returned)):
        return function
    dialect = function.name.partition(".")[0]
    name = module.unique_name(f"__boxed_{function.get('sym_name')}")
    types = [_box_type(value.type) for value in arguments]
    with (
        function.before(),
        tensors.function(name, types, {"sym_visibility": "public"}, dialect) as (given, results),
    ):
        operands = [
            _unbox(new, old.dtype) if _is_scalar(old.type) else new
            for new, old in zip(given, arguments, strict=True)
        ]
        escaped = "".join(f"\\{byte:02X}" for byte in function.get("sym_name").encode())
        callee = Syntax(f'@"{escaped}"')
        call = create(f"{dialect}.call", operands, [value.type for value in returned], {"callee": callee})
        results += map(_box, call.results)
    return next(op for op in module.functions if op.get("sym_name") == name)


def _is_scalar(type: Type) -> bool:
    return not type.container and type.dtype in (*ELEMENTS, "index")


def _box_type(type: Type) -> Type:
    return tensor("int64" if type.dtype == "index" else type.dtype, ()) if _is_scalar(type) else type


def _unbox(box: Value, dtype: str) -> Value:
    if box.type.is_float and itemsize(dtype) == 2:  # IREE's host code cannot load these whole.
        halves = emit("flow.tensor.bitcast", [box], tensor("int8", (2,)), segments(1, 0, 0))
        low, high = (tensors.extract(halves, [n]).to("int32", signed=False) for n in range(2))
        return (low | high << 8).to("int16").bitcast(dtype)
    return tensors.extract(box, []).to(dtype)


def _box(value: Value) -> Value:
    type = _box_type(value.type)
    return emit("tensor.from_elements", [value.to(type.dtype)], type) if _is_scalar(value.type) else value
