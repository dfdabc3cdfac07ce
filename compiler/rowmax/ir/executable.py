"""IREE's executables and dispatches, for kernels that it must compile as they are written."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from rowmax.ir import tensors
from rowmax.ir.attributes import Syntax, segments
from rowmax.ir.control import when
from rowmax.ir.core import Op, create, identity, producer
from rowmax.ir.types import INDEX, Type
from rowmax.ir.value import Value, emit, minimum, select

_BINDING = Type("!stream.binding")
# IREE may place a tensor at an offset in a larger buffer, and then only a dynamic offset tells where.
_BYTES = Type("memref<1xi8, strided<[1], offset: ?>>")
# IREE's CPU workers claim this many consecutive workgroups at a time, so 17 would be shared as 16 and 1.
# A CPU's grid therefore runs along y, and x pads each workgroup with empty ones to a whole claim.
_CLAIM = 8
_MOST_PADDED = 4096
WORKGROUP_ID = "stream.dispatch.workgroup.id"
NO_PIPELINE = Syntax("#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>")
"""The `translation_info` of a CPU function that IREE must compile as it is written."""


def build(
    name: str,
    holder: Op,
    workgroup: Value,
    addresses: Sequence[Value],
    scalars: Sequence[Value],
    *,
    is_cpu: bool,
) -> Op:
    """Make an executable of the ops in `holder`, and give its function.

    It takes a tensor for each of `addresses` and then the `scalars`, which stand for these in the ops.
    """
    private = {"sym_name": name, "sym_visibility": "private"}
    with create("stream.executable", attributes=private, regions=1).add_block().build():
        settings = {"sym_name": name, "sym_visibility": "public", "function_ref": Syntax(f"@{name}")}
        export = create("stream.executable.export", attributes=settings, regions=1)
        with export.add_block([INDEX]).build() as (count,):
            # IREE skips a dispatch only if all three counts are 0; GPU drivers refuse other empty grids.
            one = minimum(count, 1)
            padding = select(count <= _MOST_PADDED, one * _CLAIM, one) if is_cpu else None
            create("stream.return", [count, one, one] if padding is None else [padding, count, one])
        inner = create("builtin.module", regions=1)
        create("stream.executable.end")
    types = [_BINDING] * len(addresses) + [scalar.type for scalar in scalars]
    with inner.add_block().build(), tensors.function(name, types) as (arguments, _):
        number = grid_value(WORKGROUP_ID, int(is_cpu))
        values = [number, *map(_address, arguments[: len(addresses)]), *arguments[len(addresses) :]]
        with when(grid_value(WORKGROUP_ID, 0).eq(0)) if is_cpu else contextlib.nullcontext():
            place = producer(tensors.index(0))
    assert place is not None
    for op in holder.body.ops[:-1]:
        op.move_before(place)
    (function,) = inner.body.ops
    replacements = dict(zip(map(identity, (workgroup, *addresses, *scalars)), values, strict=True))
    for user, position, value in function.captures():
        user.set_operand(position, replacements[identity(value)])
    return function


def grid_value(name: str, axis: int) -> Value:
    """This workgroup's number along an axis, or their count."""
    return emit(name, [], INDEX, {"dimension": Syntax(f"{axis} : index")}).to("int64")


def _address(binding: Value) -> Value:
    memory = emit("stream.binding.subspan", [binding, tensors.index(0)], _BYTES)
    base, offset, *_ = create(
        "memref.extract_strided_metadata", [memory], [Type("memref<i8>"), INDEX, INDEX, INDEX]
    ).results
    return emit("memref.extract_aligned_pointer_as_index", [base], INDEX).to("int64") + offset.to("int64")


def dispatch(
    name: str,
    workgroups: Value,
    operands: Sequence[Value],
    dynamic_sizes: Sequence[Sequence[Value]],
    scalars: Sequence[Value],
    written: int,
) -> list[Value]:
    """Run an executable that updates its last `written` tensors in place, and give their new values."""
    tied = range(len(operands) - written, len(operands))
    operands = [_own_buffer(x) if position in tied else x for position, x in enumerate(operands)]
    sizes = [size for group in dynamic_sizes for size in group]
    result_sizes = [size for position in tied for size in dynamic_sizes[position]]
    attributes = {
        "entry_points": [Syntax(f"@{name}::@{name}")],
        "tied_operands": [Syntax(f"{position} : index") for position in tied],
        "rowmax.tied": True,
        **segments(1, len(operands) + len(scalars), len(sizes), len(result_sizes)),
    }
    arguments = [workgroups.to("index"), *operands, *scalars, *sizes, *result_sizes]
    return create(
        "flow.dispatch", arguments, [operands[position].type for position in tied], attributes
    ).results


def _own_buffer(tensor: Value) -> Value:
    """CSE merges equal empty tensors, and IREE would then give all that are written one buffer."""
    source = producer(tensor)
    if source is None or source.name != "tensor.empty":
        return tensor
    return create("flow.tensor.alloca", source.operands, [tensor.type]).result
