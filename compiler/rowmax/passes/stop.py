"""Lets Ctrl-C stop a CPU kernel: before each workgroup, and before each step of its main loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rowmax import stops
from rowmax.ir.attributes import Syntax, dense_array, segments
from rowmax.ir.control import branch
from rowmax.ir.core import Block, Op
from rowmax.ir.executable import NO_PIPELINE
from rowmax.ir.module import insert_text
from rowmax.ir.types import Type
from rowmax.ir.value import Value, emit

_MUST_STOP = "rowmax_must_stop"
_AS_WRITTEN = f", translation_info = {NO_PIPELINE.text}"


def add_stops(function: Op) -> None:
    """The function of an executable skips its work once it must stop. The runtime discards the results."""
    with function.before():
        insert_text(stops.must_stop(_MUST_STOP, _AS_WRITTEN))
    workgroup = function.body.ops[-2]
    # One workgroup may take all the keys of a long sequence. An innermost loop's steps are too short to ask.
    loop = max(_outermost_loops(workgroup), key=lambda op: len(op.find()), default=None)
    if loop is not None and loop.find("scf.for"):
        _skip_if_stopped(loop.body, loop.body.arguments[1:])
    _skip_if_stopped(workgroup.body, [])


def _outermost_loops(op: Op) -> Iterator[Op]:
    for inner in (inner for block in op.blocks for inner in block.ops):
        yield from [inner] if inner.name == "scf.for" else _outermost_loops(inner)


def _skip_if_stopped(block: Block, unchanged: Sequence[Value]) -> None:
    *ops, end = block.ops
    settings = {
        "callee": Syntax(f"@{_MUST_STOP}"),
        "op_bundle_sizes": dense_array([], "i32"),
        **segments(0, 0),
    }
    with end.before():
        goes_on = ~emit("llvm.call", [], Type("i1"), settings)
        results = branch(goes_on, unchanged, lambda: end.operands)
    work = block.ops[-2].body.ops[-1]
    for op in ops:
        op.move_before(work)
    for position, result in enumerate(results):
        end.set_operand(position, result)
