"""The fast way into a CPU kernel: a table of addresses and strides, so that no view is ever copied.

The direct function takes one unused buffer for each tensor (arguments, then results), the address of the
table, and every dynamic size of every argument. The table holds, for each tensor, its address and the byte
strides of all its axes but the last, as int64. The two words before it are a `Team`, or zeros.
"""

import contextlib
import functools
import math
import operator
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmax_runtime import appends, arguments, devices, interrupts, invocation, memory, native, team
from rowmax_runtime.arrays import Array, address_of, as_numpy, contiguous_strides, is_torch, new_tensor
from rowmax_runtime.bindings import rt
from rowmax_runtime.checks import Check
from rowmax_runtime.lazy import lazy
from rowmax_runtime.signature import Shape, Signature, Sizes
from rowmax_runtime.team import Team

_MAX_PLANS = 512
# Aligning a result costs a microsecond, which split cache lines cost only in a larger one.
_ALIGN_FROM_BYTES = 16384


class Plan(NamedTuple):
    """All that follows from the shapes and strides of a call."""

    sizes: Sizes
    scattered: list[int]  # The arguments to copy, because their last axis is not dense.
    results: list[tuple[Callable[[Shape, Any], Array], Shape, np.dtype[Any]]]
    layout: bytes  # The table with no addresses, and then the dynamic sizes.
    dynamic_sizes: list[int]
    cost: float
    threads: int | None  # 1 for the calling thread, None for the workers.
    idle: bool  # There is nothing to write.
    may_stop: bool  # Ctrl-C may end it early.


class Repeatable(NamedTuple):
    """A call that passed, as far as it holds for other arrays of the same types, shapes and strides."""

    plan: Plan
    accepted: list[Array]
    inspected: list[int]  # The arguments that must be converted, or whose contents must be checked.
    written: tuple[int, ...]  # No other argument may overlap these, nor `out`.


Threads = Team | int | None
Lender = Callable[[Plan], Threads]
"""Chooses the threads of a call, for a caller that has its own."""


class _Session(devices.CpuSession):
    """A context and its call frame, which stays filled in while the plan stays the same."""

    def __init__(
        self, program: devices.Program, name: str, threads: Threads, tensors: int, words: int
    ) -> None:
        super().__init__(program, name, *((1, threads.size) if isinstance(threads, Team) else (threads,)))
        self.placeholders = [self.placeholder() for _ in range(tensors)]
        header = threads if isinstance(threads, Team) else Team(0, 0)
        self.storage = np.array([*header, *[0] * words], np.int64)[len(header) :]
        self.raw = self.storage.data.cast("B")
        self.table = self.raw.cast("Q")
        self.inputs: Any = None
        self.outputs = rt.VmVariantList(tensors)
        self.plan: Plan | None = None

    def adopt(self, plan: Plan) -> None:
        self.raw[:] = plan.layout[: len(self.raw)]
        self.inputs = rt.VmVariantList(len(self.placeholders) + 1 + len(plan.dynamic_sizes))
        for placeholder in self.placeholders:
            self.inputs.push_ref(placeholder)
        push = self.inputs.push_int
        push(address_of(self.storage))
        for size in plan.dynamic_sizes:
            push(size)
        self.plan = plan


def _is_direct(out: Array, inputs: Sequence[Array]) -> bool:
    """Whether a kernel can write its result straight to `out`."""
    is_dense = out.dtype.isnative and memory.has_dense_rows(out)
    return is_dense and not any(memory.overlap(out, array) for array in inputs)


class DirectEntry:
    """Calls a kernel's direct function."""

    def __init__(
        self,
        program: devices.Program,
        signature: Signature,
        checks: Sequence[Check],
        read: Sequence[set[int]],
    ) -> None:
        """`read` has the arguments whose contents each check reads."""
        assert signature.direct is not None
        self._signature, self._checks = signature, checks
        self._read: set[int] = set().union(*read)
        self._plans: OrderedDict[tuple[Shape, ...], Plan] = OrderedDict()
        self._slots, words = [], 0
        for tensor in (*signature.arguments, *signature.results):
            self._slots.append(words)
            words += max(len(tensor.dims), 1)
        sizes = sum(len(argument.dynamic_axes) for argument in signature.arguments)
        self._pack = struct.Struct(f"{words + sizes}q").pack
        self.pack_addresses = struct.Struct(f"{len(self._slots)}Q").pack
        self._session = functools.partial(
            _Session, program, signature.direct, tensors=len(self._slots), words=words
        )
        self._pools: dict[Threads, devices.Pool[_Session]] = {}
        self._program, self._is_native = program, signature.native and native.IS_CALLABLE
        self._native_pools: dict[Threads, devices.Pool[native.Session]] = {}
        first: devices.Pool[Any] = self._add_native_pool(1) or self._add_pool(1)
        first.idle.append(first.create())  # So that `load` meets any failure.

    def _add_pool(self, threads: Threads) -> devices.Pool[_Session]:
        pool = devices.Pool(functools.partial(self._session, threads), threads is None)
        return self._pools.setdefault(threads, pool)

    def _add_native_pool(self, threads: Threads) -> devices.Pool[native.Session] | None:
        """None if only IREE can make a call on these threads."""
        if not self._is_native or not (threads == 1 or isinstance(threads, Team)):
            return None
        team = threads if isinstance(threads, Team) else None
        pool = devices.Pool(functools.partial(native.Session, self._program, team))
        return self._native_pools.setdefault(threads, pool)

    def _team(self) -> Team | None:
        count = devices.get_num_threads()
        return team.of_size(count) if self._signature.joins_team and count > 1 else None

    def __call__(self, values: Sequence[Any], out: Any, lend: Lender | None = None) -> list[Any]:
        """The results: torch tensors if the first value is one, else arrays. The first goes to `out`."""
        signature = self._signature
        arrays = [
            value
            if type(value) is np.ndarray and value.dtype is parameter.dtype
            else arguments.accept(parameter, value)
            for parameter, value in zip(signature.arguments, values)  # noqa: B905  (a keyword costs time)
        ]
        if out is None and not signature.written:
            return self._run(arrays, self._plan(arrays, None), None, values[0], lend)
        return self._run_in_place(values, arrays, out, lend)

    def repeatable(self, values: Sequence[Any], out: Any) -> Repeatable | None:
        """For a call that passed. None if it copies an array because of where or how that lies."""
        signature = self._signature
        accepted = list(map(arguments.accept, signature.arguments, values))
        targets = {index: accepted[index] for index in signature.written}
        if out is not None:
            targets[len(accepted)] = arguments.writable(out, "out")
        views = [None if isinstance(value, list) else as_numpy(value, "an argument") for value in values]
        for index, target in targets.items():
            if not _is_direct(target, [x for n, x in enumerate(views) if n != index and x is not None]):
                return None
        used = list(accepted)
        plan = self._plan(used, targets.get(len(accepted)))
        if any(map(operator.is_not, accepted, used)):
            return None
        inspected = [
            index
            for index, (array, view) in enumerate(zip(accepted, views, strict=True))
            if index in self._read or view is None or address_of(array) != address_of(view)
        ]
        return (
            None if targets.keys() & inspected else Repeatable(plan, accepted, inspected, signature.written)
        )

    @lazy
    def brief(self) -> native.Brief | None:
        """For a front end that repeats calls below `native.BRIEF_COST`, while no other call is running."""
        pool = self._native_pools.get(1)
        if pool is None:
            return None
        try:
            return native.Brief.of(pool.idle.pop())
        except IndexError:
            return native.Brief.of(pool.create())

    def accept(self, index: int, value: Any) -> Array:
        """An argument in the type that the kernel takes."""
        return arguments.accept(self._signature.arguments[index], value)

    def check(self, plan: Plan, arrays: Sequence[Array]) -> None:
        """Check the contents of accepted arrays that have the shapes of those that `plan` came from."""
        for check in self._checks:
            check(arrays, plan.sizes)

    def _run_in_place(
        self, values: Sequence[Any], arrays: list[Array], out: Any, lend: Lender | None
    ) -> list[Any]:
        signature = self._signature
        destinations = arguments.separate_written(signature, arrays) if signature.written else {}
        for index, destination in destinations.items():
            if not (destination.dtype.isnative and memory.has_dense_rows(destination)):
                if out is None and appends.is_append(signature):
                    return self._append_by_staging(values, arrays)
                arrays[index] = destination.astype(signature.arguments[index].dtype, order="C")
        target = direct = None
        if out is not None:
            target = arguments.writable(out, "out")
            arguments.check_out(signature, target.dtype, target.shape, None)
            direct = target if _is_direct(target, arrays) else None
        plan = self._plan(arrays, direct)
        if target is not None and target.shape != plan.results[0][1]:
            arguments.check_out(signature, target.dtype, target.shape, plan.results[0][1])
        results = self._run(arrays, plan, direct, values[0], lend, (values, out))
        for index, destination in destinations.items():
            if arrays[index] is not destination:
                destination[...] = arrays[index]
        if target is not None and direct is None:
            target[...] = as_numpy(results[0], "the result")
        return results

    def _append_by_staging(self, values: Sequence[Any], arrays: list[Array]) -> list[Any]:
        sizes = arguments.prepare(self._signature, self._checks, arrays, None)
        arguments.note_writes(self._signature, values, None)
        appends.by_staging(self._signature, arrays, sizes, lambda staged: self(staged, None))
        return []

    def _plan(self, arrays: list[Array], out: Array | None) -> Plan:
        """The plan for these arrays, some of which it may replace by copies."""
        layout = []
        for array in arrays:
            layout.append(array.shape)
            layout.append(array.strides)
        if out is not None:
            layout.append(out.strides)
        key = tuple(layout)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                with contextlib.suppress(KeyError):  # Other threads may have emptied it.
                    self._plans.popitem(last=False)
            plan = self._plans[key] = self._make_plan(arrays, out)
        if not plan.scattered:
            return plan
        for index in plan.scattered:
            arrays[index] = memory.dense_copy(arrays[index], arrays[index].dtype)
        return self._plan(arrays, out)

    def _make_plan(self, arrays: list[Array], out: Array | None) -> Plan:
        signature = self._signature
        sizes = signature.bind([array.shape for array in arrays])
        table: list[int] = []
        dynamic_sizes, scattered = [], []
        input_bytes = result_bytes = 0
        for index, parameter in enumerate(signature.arguments):
            array = arrays[index]
            shape, strides = array.shape, array.strides
            if parameter.rank_is_free or parameter.broadcast_axes:
                shape, strides = parameter.collapsed(shape, strides)
            if shape and strides[-1] != array.itemsize and shape[-1] > 1 and array.size:
                scattered.append(index)
            table += (0, *strides[:-1])
            for axis in parameter.dynamic_axes:
                dynamic_sizes.append(shape[axis])
            input_bytes += array.nbytes
        results: list[tuple[Callable[[Shape, Any], Array], Shape, np.dtype[Any]]] = []
        idle = not (signature.written and any(arrays[index].size for index in signature.written))
        for index, shape in enumerate(signature.result_shapes(sizes)):
            dtype = signature.results[index].dtype
            if index == 0 and out is not None and out.ndim == len(shape):
                table += (0, *out.strides[:-1])
            else:
                table += (0, *contiguous_strides(shape, dtype.itemsize)[:-1])
            size = math.prod(shape) * dtype.itemsize
            results.append((memory.aligned_empty if size >= _ALIGN_FROM_BYTES else np.empty, shape, dtype))
            idle, result_bytes = idle and not size, result_bytes + size
        memory.keep_when_freed(result_bytes)
        cost = devices.cost(signature, sizes, input_bytes)
        is_long = devices.deserves_threads(cost) or (cost > team.LEAST_COST and self._team() is not None)
        threads = None if is_long else 1
        may_stop = cost > interrupts.LEAST_COST and not signature.written
        layout = self._pack(*table, *dynamic_sizes)
        return Plan(sizes, scattered, results, layout, dynamic_sizes, cost, threads, idle, may_stop)

    def _run(
        self,
        arrays: list[Array],
        plan: Plan,
        out: Array | None,
        model: Any,
        lend: Lender | None,
        written: tuple[Sequence[Any], Any] | None = None,
    ) -> list[Any]:
        """The results are torch tensors if `model` is one. `written` is the caller's values and `out`."""
        self.check(plan, arrays)
        if written:
            arguments.note_writes(self._signature, *written)
        results: list[Any] = [] if out is None else [out]
        threads = plan.threads if lend is None else lend(plan)
        if type(model) is np.ndarray or not is_torch(model):
            for allocate, shape, dtype in plan.results[len(results) :]:
                results.append(allocate(shape, dtype))
            self.launch(plan, threads, *map(address_of, arrays + results))
            return results
        tensors = [new_tensor(shape, dtype) for _, shape, dtype in plan.results[len(results) :]]
        addresses = [*map(address_of, arrays + results), *[tensor.data_ptr() for tensor in tensors]]
        self.launch(plan, threads, *addresses)
        return results + tensors

    def launch(self, plan: Plan, threads: Threads, *addresses: int) -> None:
        """Run a plan on the arguments and results at these addresses. Nothing is checked."""
        if plan.idle:
            return
        if threads is None and (threads := self._team()) is not None and not team.is_the_callers():
            threads = None if devices.deserves_threads(plan.cost) else 1
        pool = self._native_pools.get(threads) or self._add_native_pool(threads)
        if pool is not None:
            idle = pool.idle  # This is Pool.run, written out to save two calls.
            try:
                session = idle.pop()
            except IndexError:
                session = pool.create()
            while True:
                invocation.invoke(session, self.pack_addresses(*addresses), plan.layout, plan.may_stop)
                is_done = not session.words[0]
                if is_done or not session.make_room():
                    break
            idle.append(session)
            if is_done:
                return
        self._launch_by_iree(plan, threads, addresses)

    def _launch_by_iree(self, plan: Plan, threads: Threads, addresses: Iterable[int]) -> None:
        def run(session: _Session) -> None:
            if session.plan is not plan:
                session.adopt(plan)
            for slot, address in zip(self._slots, addresses, strict=True):
                session.table[slot] = address
            invocation.invoke(session, session.inputs, session.outputs, plan.may_stop)

        (self._pools.get(threads) or self._add_pool(threads)).run(run)
