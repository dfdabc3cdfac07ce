"""Stand-ins for the outputs of a dispatch that have a static size of 0, on which IREE's compiler crashes."""

from __future__ import annotations

from iree.compiler import ir

from rowmax.ir.core import Op, create, producer, replace_uses
from rowmax.ir.types import tensor


def replace_empty_outputs(module: Op) -> None:
    for dispatch in module.find("flow.dispatch"):
        with dispatch.before():
            _replace_empty_outputs(dispatch)


def _replace_empty_outputs(dispatch: Op) -> None:
    """The kernel has nothing to write, so it never touches the stand-in."""
    for result, tied in zip(dispatch.results, dispatch.get("tied_operands"), strict=True):
        source = producer(dispatch.operands[1 + tied])
        if 0 in result.type.shape and source and source.name == "flow.tensor.alloca":
            replace_uses(result, create("tensor.empty", source.operands, [result.type]).result)
            type = tensor(result.dtype, tuple(1 if size == 0 else size for size in result.type.shape))
            dispatch.set_operand(1 + tied, create("flow.tensor.alloca", source.operands, [type]).result)
            result.raw.set_type(ir.Type.parse(str(type)))
