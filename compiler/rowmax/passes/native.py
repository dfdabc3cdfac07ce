"""Gives a module its direct entry a second time, as machine code that needs nothing of IREE when it runs.

IREE's virtual machine and command buffers take several times as long as a small kernel. This function does
the host's arithmetic and calls each kernel itself. `rowmax_runtime.native` describes how it is called.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from rowmax.ir import executable, tensors
from rowmax.ir.attributes import UNIT, Syntax, segments
from rowmax.ir.control import each, when
from rowmax.ir.core import Op, create, identity, producer, replace_uses, retype
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.module import Module, same_text
from rowmax.ir.types import I64, Type, itemsize, tensor
from rowmax.ir.value import Integer, Value, as_value, emit, intrinsic, minimum, select
from rowmax.passes.team import FLUSH_DENORMALS, POINTER
from rowmax_runtime.memory import ALIGNMENT
from rowmax_runtime.native import DONE, LOCATE, REFUSED, Words

_NAME = "rowmax_native"
_BUFFER, _STAND_IN = Type("!hal.buffer"), tensor("int8", (64,))
_AS_WRITTEN = {"translation_info": executable.NO_PIPELINE}
_PRIVATE = {"sym_visibility": "private", **_AS_WRITTEN}
_DISPATCH, _IMPORT, _EXPORT, _SPLAT = (
    "flow.dispatch",
    "hal.tensor.import",
    "hal.tensor.export",
    "flow.tensor.splat",
)
_NEW = ("flow.tensor.alloca", "tensor.empty", _SPLAT)
_KNOWN = (*_NEW, _DISPATCH, _IMPORT, _EXPORT, "cf.assert", "tensor.dim", "tensor.extract")


def add_native_entry(module: Module, signature: Mapping[str, Any]) -> bool:
    """To an x86-64 module whose kernels can join a team. False if only IREE can run its direct entry."""
    (entry,) = (function for function in module.functions if function.get("sym_name") == signature["direct"])
    if not _is_straight(entry) or (kernels := _join_executables(module, entry)) is None:
        return False
    first = kernels.body.ops[0]
    for name in dict.fromkeys(map(_callee, entry.find(_DISPATCH))):
        _add_callable_copy(next(op for op in kernels.body.ops if op.get("sym_name") == name))
    ranks = [len(tensor["shape"]) for tensor in (*signature["arguments"], *signature["results"])]
    # Inside an LLVM function, which it would be inlined in, IREE does not lower every arithmetic op.
    settings = {**_PRIVATE, "no_inline": UNIT}
    with first.before(), tensors.function(f"{_NAME}_host", [POINTER] * 3, settings) as (arguments, results):
        results.append(_run(entry, ranks, *(Pointer(argument, "int64", 8) for argument in arguments)))
    _add_locator(module, kernels)
    return True


def _is_straight(entry: Op) -> bool:
    """Whether it keeps no state, and can update every tensor in place."""
    consumed: set[Hashable] = set()
    has_verdict = False
    for op in entry.body.ops[:-1]:
        if op.name not in _KNOWN and not (op.name.startswith("arith.") and not op.results[0].type.container):
            return False
        has_verdict |= op.name == "tensor.extract"
        if has_verdict and op.name in (*_NEW, _DISPATCH):
            return False
        if op.name in (_DISPATCH, "tensor.extract") and not consumed.isdisjoint(map(identity, op.operands)):
            return False
        if op.name == _DISPATCH:
            tied = [op.operands[1 + place] for place in op.get("tied_operands")]
            updated = [identity(value) for value in tied if not _is_new(value)]
            if len(set(updated)) < len(updated):
                return False
            consumed.update(updated)
    return bool(entry.find(_DISPATCH))


def _is_new(value: Value) -> bool:
    source = producer(value)
    return source is not None and source.name in _NEW


def _callee(dispatch: Op) -> str:
    return str(dispatch.get("entry_points")[0].text.rpartition("@")[2].strip('"'))


def _join_executables(module: Module, entry: Op) -> Op | None:
    """Put the entry's kernels in one executable, so that one function can call them all. Gives its module."""
    names = set(map(_callee, entry.find(_DISPATCH)))
    found = [op for op in module.body.ops if op.name == "stream.executable" and op.get("sym_name") in names]
    inner = [op.body.ops[-2] for op in found]
    symbols: dict[str, Op] = {}
    repeated = []
    for op in (op for kernels in inner for op in kernels.body.ops):
        if (same := symbols.setdefault(op.get("sym_name"), op)) != op:
            if not same_text(same, op):
                return None
            repeated.append(op)
    for op in repeated:
        op.erase()
    for other, kernels in zip(found[1:], inner[1:], strict=True):
        other.body.ops[0].move_before(inner[0])
        for op in kernels.body.ops:
            op.move_after(inner[0].body.ops[-1])
        other.erase()
    found[0].set("sym_name", _NAME)
    for dispatch in (op for function in module.functions for op in function.find(_DISPATCH)):
        if _callee(dispatch) in names:
            dispatch.set("entry_points", [Syntax(f"@{_NAME}::@{_callee(dispatch)}")])
    return inner[0]


def _add_callable_copy(kernel: Op) -> None:
    """It takes addresses for the buffers, and after its scalars a workgroup's number and their count.

    The kernel's work is in a function of its own, which both call.
    """
    with kernel.before():
        copy = kernel.copy([])
    copy.set("sym_name", f"{kernel.get('sym_name')}_native")
    copy.set("sym_visibility", "private")
    number, count = copy.body.add_argument(I64), copy.body.add_argument(I64)
    for op in copy.find(executable.WORKGROUP_ID, "stream.dispatch.workgroup.count"):
        own, other = (number, 0) if op.name == executable.WORKGROUP_ID else (count, 1)
        with op.before():
            op.replace(tensors.index(own if op.get("dimension") == 1 else other))
    for op in copy.find("memref.extract_aligned_pointer_as_index"):
        metadata = producer(op.operands[0])
        subspan = metadata and producer(metadata.operands[0])
        assert metadata is not None and subspan is not None
        with metadata.before():
            op.replace(retype(subspan.operands[0], I64).to("index"))
            replace_uses(metadata.results[1], tensors.index(0))
        metadata.erase()
        subspan.erase()
    for argument in copy.body.arguments:
        if argument.type == Type("!stream.binding"):
            retype(argument, I64)
    tensors.update_type(copy)


class _Tensor(NamedTuple):
    address: Value
    sizes: list[Value]


def _run(entry: Op, ranks: Sequence[int], session: Pointer, addresses: Pointer, layout: Pointer) -> Value:
    """Emit what the entry does, and give the status. `ranks` are those of its tensors."""
    *slots, length = itertools.accumulate((max(rank, 1) for rank in ranks), initial=0)
    words = stack("int64", 2 + length) + 2
    (words + -2).store_bits((session + Words.PARALLEL).load_bits(2))
    words.store_bits(layout.load_bits(length))
    for number, slot in enumerate(slots):
        (words + slot).store((addresses + number).load())
    table, status = emit("llvm.ptrtoint", [words.value], I64), session + Words.STATUS
    status.store(as_value(REFUSED))
    own_mode, mode = stack("int32", 1), stack("int32", 1)
    intrinsic("llvm.x86.sse.stmxcsr", [own_mode.value])
    mode.store(own_mode.load() | FLUSH_DENORMALS)
    intrinsic("llvm.x86.sse.ldmxcsr", [mode.value])
    with contextlib.ExitStack() as conditions:
        given, *sizes = (x for x in entry.body.arguments if x.type == I64)
        scalars = {identity(size): (layout + n).load() for n, size in enumerate(sizes, length)}
        host = _Host({identity(given): table, **scalars}, session, conditions)
        ops = entry.body.ops[:-1]
        verdict = next((n for n, op in enumerate(ops) if op.name == "tensor.extract"), len(ops))
        for op in ops[:verdict]:
            host.add(op)
        status.store(as_value(host.used))
        host.require(host.used <= (session + Words.SCRATCH_BYTES).load())
        status.store(as_value(REFUSED))
        for step in host.steps:
            step()
        for op in ops[verdict:]:
            host.add(op)
        status.store(as_value(DONE))
    intrinsic("llvm.x86.sse.ldmxcsr", [own_mode.value])
    return status.load()


class _Host:
    """Translates the entry's ops. What touches memory is put off, until the scratch is known to suffice."""

    def __init__(
        self, scalars: Mapping[Hashable, Value], session: Pointer, conditions: contextlib.ExitStack
    ) -> None:
        self._scalars, self._conditions = dict(scalars), conditions
        self._scratch, self._has_team = (
            (session + Words.SCRATCH).load(),
            (session + Words.PARALLEL).load().ne(0),
        )
        self._required: set[Hashable] = set()
        self._tensors: dict[Hashable, _Tensor] = {}
        self.used = as_value(0)
        self.steps: list[Callable[[], None]] = []

    def require(self, condition: Value) -> None:
        if identity(condition) not in self._required:
            self._required.add(identity(condition))
            self._conditions.enter_context(when(condition))

    def add(self, op: Op) -> None:
        if op.name.startswith("arith."):
            copy = op.copy(list(map(self._scalar, op.operands)))
            self._scalars.update(zip(map(identity, op.results), copy.results, strict=True))
        elif op.name == "cf.assert":
            self.require(self._scalar(op.operands[0]))
        elif op.name == _IMPORT:  # The kernels find the caller's tensors in the table.
            self._tensors[identity(op.result)] = _Tensor(as_value(0), [])
        elif op.name == "tensor.dim":
            source, axis = op.operands
            self._scalars[identity(op.result)] = self._sizes(source)[tensors.known(axis) or 0].to("index")
        elif op.name == "tensor.extract":
            source, *indices = op.operands
            place: Integer = 0
            for size, index in zip(self._sizes(source), indices, strict=True):
                place = size * place + self._scalar(index).to("int64")
            element = Pointer.at(self._tensor(source).address, source.dtype) + place
            self._scalars[identity(op.result)] = element.load().to(source.dtype)
        elif op.name == _DISPATCH:
            self._dispatch(op)

    def _scalar(self, value: Value) -> Value:
        return self._scalars[identity(value)]

    def _sizes(self, value: Value) -> list[Value]:
        source = producer(value)
        if source is None or source.name not in _NEW:
            return self._tensors[identity(value)].sizes
        dynamic = map(self._scalar, source.operands[source.name == _SPLAT :])
        return [next(dynamic).to("int64") if n is None else as_value(n) for n in value.type.shape]

    def _tensor(self, value: Value) -> _Tensor:
        """A new tensor gets memory at each use, since CSE has made one of all that are alike."""
        source = producer(value)
        if source is None or source.name not in _NEW:
            return self._tensors[identity(value)]
        made = _Tensor(self._scratch + self.used, self._sizes(value))
        count = as_value(tensors.product(made.sizes))
        self.used = self.used + ((count * itemsize(value.dtype) + (ALIGNMENT - 1)) & -ALIGNMENT)
        if source.name == _SPLAT:
            start = Pointer.at(made.address, value.dtype)
            self.steps.append(functools.partial(_fill, start, count, self._scalar(source.operands[0])))
        return made

    def _dispatch(self, op: Op) -> None:
        count, *operands = op.operands[: 1 + op.get("operandSegmentSizes")[1]]
        held = [self._tensor(value) for value in operands if value.type.is_tensor]
        arguments = [*(x.address for x in held), *map(self._scalar, operands[len(held) :])]
        for result, place in zip(op.results, op.get("tied_operands"), strict=True):
            self._tensors[identity(result)] = held[place]
        self.steps.append(functools.partial(self._launch, _callee(op), self._scalar(count), arguments))

    def _launch(self, name: str, workgroups: Value, arguments: Sequence[Value]) -> None:
        count = workgroups.to("int64")
        # With a team, the first workgroup does the work of all.
        for number in each(0, select(self._has_team, minimum(count, 1), count)):
            create("func.call", [*arguments, number, count], attributes={"callee": Syntax(f"@{name}_native")})


def _fill(start: Pointer, count: Value, value: Value) -> None:
    for index in each(0, count):
        (start + index).store(value.to("float32") if value.type.is_float else value)


def _add_locator(module: Module, kernels: Op) -> None:
    """IREE does not tell where it has loaded a function. So one more kernel writes the address down."""
    name = f"{_NAME}_locate"
    with kernels.before():
        settings: dict[str, object] = {"sym_name": name, "function_ref": Syntax(f"@{name}")}
        export = create("stream.executable.export", attributes=settings, regions=1)
        with export.add_block([Type("index")]).build() as (count,):
            create("stream.return", [count] * 3)
    with kernels.body.build():
        settings = {
            "sym_name": _NAME,
            "function_type": Type("!llvm.func<i64 (!llvm.ptr, !llvm.ptr, !llvm.ptr)>"),
            "linkage": Syntax("#llvm.linkage<internal>"),
        }
        # Only an LLVM function's address can be taken before IREE lowers the module.
        function = create("llvm.func", attributes=settings | _PRIVATE, regions=1)
        with function.add_block([POINTER] * 3).build() as arguments:
            create("llvm.return", [emit("func.call", arguments, I64, {"callee": Syntax(f"@{_NAME}_host")})])
        with tensors.function(name, [Type("!stream.binding"), I64], dict(_AS_WRITTEN)) as ((_, word), _):
            address = emit("llvm.mlir.addressof", [], POINTER, {"global_name": Syntax(f"@{_NAME}")})
            Pointer.at(word, "int64").store(emit("llvm.ptrtoint", [address], I64))
    settings = {"sym_visibility": "public", "iree.abi.stub": UNIT}
    with module.body.build(), tensors.function(LOCATE, [_BUFFER, I64], settings, "util") as (given, results):
        settings = {"target_encoding": _STAND_IN, "consume": UNIT, **segments(1, 0, 0, 0)}
        stand_in = emit(_IMPORT, given[:1], _STAND_IN, settings)
        (written,) = executable.dispatch(name, as_value(1), [stand_in], [[]], given[1:], 1)
        dispatch = producer(written)
        assert dispatch is not None
        dispatch.set("entry_points", [Syntax(f"@{_NAME}::@{name}")])
        results.append(emit(_EXPORT, [written], _BUFFER, {"source_encoding": _STAND_IN, **segments(1, 0)}))
