"""Lets a CPU kernel run on a team of OpenMP threads, in place of IREE's workers.

The two words before the direct entry's table hold the address of `GOMP_parallel` and a thread count. If
they are set, the first workgroup starts a parallel region whose threads claim all workgroups in short runs,
and the others do nothing. If they are zero, each workgroup does its own work, as without this pass.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from rowmax.ir import tensors
from rowmax.ir.attributes import UNIT, Syntax, dense_array, segments
from rowmax.ir.control import branch, repeat_while, when
from rowmax.ir.core import Block, Op, create, identity, producer
from rowmax.ir.executable import NO_PIPELINE, WORKGROUP_ID, grid_value
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.module import Module
from rowmax.ir.types import I32, I64, Type
from rowmax.ir.value import Value, as_value, constant, emit, intrinsic, maximum, minimum, select
from rowmax.passes.entries import has_direct_entry

POINTER = Type("!llvm.ptr")
FLUSH_DENORMALS = 0x8040  # The FTZ and DAZ bits of MXCSR, which IREE sets while a kernel runs.
# The words that a team shares. The counter has a cache line to itself.
_COUNTER, _END, _SIZE, _FLOAT_MODE, _CAPTURES = 0, 8, 9, 10, 11
# Neighbouring workgroups share K and V, or weights, so a thread takes several at a time.
_LONGEST_RUN, _RUNS_PER_THREAD = 8, 4
_ATOMIC_ADD = {
    "bin_op": Syntax("1 : i64"),
    "ordering": Syntax("2 : i64"),
}  # Relaxed: the region's end orders.


@dataclass(frozen=True)
class JoinTeam:
    """Rewrite the executables of a decomposed x86-64 module."""

    def run(self, module: Module) -> None:
        for executable in module.find("stream.executable") if has_direct_entry(module) else ():
            if executable.get("sym_name").startswith("rowmax_"):
                _join_team(*executable.find("func.func"))


def _join_team(function: Op) -> None:
    name = f"{function.get('sym_name')}_member"
    settings = {"sym_visibility": "private", "translation_info": NO_PIPELINE, "no_inline": UNIT}
    *ops, end = function.body.ops
    with function.before(), tensors.function(name, [POINTER], settings) as ((argument,), _):
        shared = Pointer(argument, "int64", 8)
        # IREE flushes denormals on the calling thread, and a row must not depend on who computes it.
        own_mode = stack("int32", 1)
        intrinsic("llvm.x86.sse.stmxcsr", [own_mode.value])
        intrinsic("llvm.x86.sse.ldmxcsr", [(shared + _FLOAT_MODE).value])
        last, shares = (shared + _END).load(), (shared + _SIZE).load() * _RUNS_PER_THREAD

        def claim(done: Value) -> list[Value]:
            """The start and the end of a run. Runs shrink, so that the threads end together."""
            count = minimum(maximum((last - done) // shares, 1), _LONGEST_RUN)
            first = emit("llvm.atomicrmw", [(shared + _COUNTER).value, count], I64, _ATOMIC_ADD)
            return [first, first + count]

        def work(state: list[Value]) -> list[Value]:
            numbers.append(state[0].to("index"))
            following = [state[0] + 1, state[1]]
            return branch(following[0].eq(state[1]), following, lambda: claim(state[1]))

        numbers: list[Value] = []
        finished, _ = repeat_while(claim(as_value(0)), lambda state: state[0] < last, work)
        intrinsic("llvm.x86.sse.ldmxcsr", [own_mode.value])
    loop = producer(finished)
    assert loop is not None and loop.parent is not None
    member, next_claim = loop.parent, loop.blocks[1].ops[1]

    # All but what only the entry point can ask IREE for moves into the member's loop.
    stays = {op for op in ops if op.name.startswith(("stream.", "memref."))}
    for op in ops:
        if op in stays:
            _own_constants(op)
        elif op.name == "llvm.alloca":
            _own_constants(op).move_before(loop)
            op.move_before(loop)
        else:
            op.move_before(next_claim)
    captured: dict[Hashable, tuple[Value, Value]] = {}
    for user, position, value in member.captures():
        source = producer(value)
        if source and source.name == WORKGROUP_ID and source.get("dimension") == 1:
            user.set_operand(position, numbers[0])
            continue
        if identity(value) not in captured:
            with loop.before():
                word = shared + (_CAPTURES + len(captured))
                captured[identity(value)] = (
                    value,
                    emit("llvm.load", [word.value], _stored(value)).to(value.dtype),
                )
        user.set_operand(position, captured[identity(value)][1])
    with function.before():
        _add_glue(name)
    with end.before():
        table = next(value for value in function.body.arguments if value.type == I64)
        _start(name, table, [value for value, _ in captured.values()])


def _add_glue(member: str) -> None:
    def function(name: str, arguments: list[Type], **settings: object) -> Block:
        settings |= {
            "sym_name": name,
            "sym_visibility": "private",
            "function_type": Type(f"!llvm.func<void ({', '.join(map(str, arguments))})>"),
            "linkage": Syntax("#llvm.linkage<internal>"),
            "translation_info": NO_PIPELINE,
        }
        return create("llvm.func", attributes=settings, regions=1).add_block(arguments)

    # Only an LLVM function's address can be taken before IREE lowers the module.
    with function(f"{member}_callback", [POINTER]).build() as arguments:
        create("func.call", arguments, attributes={"callee": Syntax(f"@{member}")})
        create("llvm.return")
    # IREE refuses indirect calls. This passes its first four arguments to the function that the fifth is.
    types = [POINTER, POINTER, I32, I32, I64]
    with function(f"{member}_jump", types, no_inline=UNIT, passthrough=Syntax('["naked"]')).build():
        create(
            "llvm.inline_asm",
            attributes={"asm_string": "jmp *%r8", "constraints": "", "has_side_effects": UNIT},
        )
        create("llvm.unreachable")


def _own_constants(op: Op) -> Op:
    """Give `op` copies of the constants that it shares with others, and return the last copy."""
    last = op
    for position, operand in enumerate(op.operands):
        source = producer(operand)
        if source and source.name == "arith.constant":
            with op.before():
                last = source.copy([])
            op.set_operand(position, last.result)
    return last


def _stored(value: Value) -> Type:
    return I64 if value.dtype == "index" else value.type


def _start(member: str, table: Value, captured: list[Value]) -> None:
    shared, mode = stack("int64", _CAPTURES + len(captured)), stack("int32", 1)
    number, count = (grid_value(name, 1) for name in (WORKGROUP_ID, "stream.dispatch.workgroup.count"))
    header = Pointer.at(table, "int64")
    parallel, size = branch(
        table.ne(0), [as_value(0), as_value(0)], lambda: [(header + -2).load(), (header + -1).load()]
    )
    has_team = parallel.ne(0)
    with when(grid_value(WORKGROUP_ID, 0).eq(0) & (~has_team | number.eq(0))):
        (shared + _COUNTER).store(number)
        (shared + _END).store(select(has_team, count, number + 1))
        (shared + _SIZE).store(maximum(size, 1))
        intrinsic("llvm.x86.sse.stmxcsr", [(shared + _FLOAT_MODE).value])
        for word, value in enumerate(captured, _CAPTURES):
            (shared + word).store_bits(value.to(_stored(value).dtype))
        is_parallel = has_team & (minimum(count, size) > 1)
        with when(is_parallel):
            # A thread that the region has to start inherits this one's mode, and keeps it for good.
            mode.store((shared + _FLOAT_MODE).as_type("int32").load() & ~FLUSH_DENORMALS)
            intrinsic("llvm.x86.sse.ldmxcsr", [mode.value])
            operands = [
                emit("llvm.mlir.addressof", [], POINTER, {"global_name": Syntax(f"@{member}_callback")}),
                shared.value,
                size.to("int32"),  # Always the whole team: libgomp ends the threads that a region leaves out.
                constant(0, I32),
                parallel,
            ]
            create(
                "llvm.call",
                operands,
                attributes={
                    "callee": Syntax(f"@{member}_jump"),
                    "op_bundle_sizes": dense_array([], "i32"),
                    **segments(5, 0),
                },
            )
            intrinsic("llvm.x86.sse.ldmxcsr", [(shared + _FLOAT_MODE).value])
        with when(~is_parallel):
            create("func.call", [shared.value], attributes={"callee": Syntax(f"@{member}")})
