"""The way into a kernel's plain function, which takes and returns ordinary contiguous tensors."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rowmax_runtime import appends, arguments, buffers, devices, memory
from rowmax_runtime.arrays import Array, address_of
from rowmax_runtime.checks import Check
from rowmax_runtime.signature import Parameter, Signature, Sizes

# Gets one contiguous, aligned array for each argument, and the value of each symbol. Returns the results,
# then the new values of the written arguments. It may update those in place, and must change no others.
# A model's caches come as they lie.
Executor = Callable[[list[Array], Sizes], Sequence[Array]]


class PlainEntry:
    """Checks host arrays, and hands them to an executor."""

    def __init__(self, signature: Signature, checks: Sequence[Check], executor: Executor) -> None:
        self._signature, self._checks, self._executor = signature, checks, executor

    def __call__(self, values: Sequence[Any], out: Any) -> list[Array]:
        """The results. With `out`, the first has been copied to it."""
        signature = self._signature
        arrays = list(map(arguments.accept, signature.arguments, values))
        target = None if out is None else arguments.writable(out, "out")
        sizes = arguments.prepare(signature, self._checks, arrays, target)
        destinations = arguments.separate_written(signature, arrays)
        shapes = signature.result_shapes(sizes) if signature.results_are_known else None
        arguments.note_writes(signature, values, out)
        if appends.is_append(signature):  # The executor may work on copies.
            appends.by_staging(signature, arrays, sizes, self._append)
            return []
        if shapes and all(0 in shape for shape in shapes) and not destinations:
            results = list(map(np.empty, shapes, [result.dtype for result in signature.results]))
        else:
            results = self._execute(arrays, sizes, destinations.values())
        if target is not None:
            arguments.check_out(signature, target.dtype, target.shape, results[0].shape)
            target[...] = results[0]
        return results

    def _append(self, arrays: list[Array]) -> None:
        self._execute(arrays, self._signature.bind([array.shape for array in arrays]), arrays[:2])

    def _execute(self, arrays: list[Array], sizes: Sizes, destinations: Iterable[Array]) -> list[Array]:
        signature = self._signature
        inputs = [
            array if index in signature.caches else memory.packed(compact(parameter, array))
            for index, (parameter, array) in enumerate(zip(signature.arguments, arrays, strict=True))
        ]
        returned = list(self._executor(inputs, sizes))
        results, updates = returned[: len(signature.results)], returned[len(signature.results) :]
        for destination, update in zip(destinations, updates, strict=True):
            destination[...] = update.reshape(destination.shape)  # NumPy skips a copy onto itself.
        return results


def compact(parameter: Parameter, array: Array) -> Array:
    """A view at the parameter's rank, in which the axes that are and may be broadcast have size 1."""
    shape, _ = parameter.collapsed(array.shape, array.strides)
    if shape == array.shape:
        return array
    return array[(None,) * (len(shape) - array.ndim)][tuple(map(slice, shape))]


def returned_by(signature: Signature) -> list[Parameter]:
    """What the plain function returns."""
    return [*signature.results, *(signature.arguments[index] for index in signature.written)]


class CpuExecutor:
    """Runs the plain function on this machine's CPU, on the arrays' own memory."""

    def __init__(self, program: devices.Program, signature: Signature, most_threads: int | None) -> None:
        self._signature, self._returned = signature, returned_by(signature)
        session = functools.partial(devices.CpuSession, program, signature.function)
        most = most_threads or devices.MAX_THREADS
        self._pools = [
            devices.Pool(lambda: session(1)),
            devices.Pool(lambda: session(min(most, devices.get_num_threads())), threaded=True),
        ]
        first = self._pools[signature.work is None]
        first.idle.append(first.create())  # So that `load` meets any failure.

    def __call__(self, inputs: list[Array], sizes: Sizes) -> list[Array]:
        input_bytes = sum(array.nbytes for array in inputs)
        pool = self._pools[devices.deserves_threads(devices.cost(self._signature, sizes, input_bytes))]
        return pool.run(lambda session: self._run(session, inputs))

    def _run(self, session: devices.Session, inputs: list[Array]) -> list[Array]:
        device = session.device
        distinct = {id(array): array for array in inputs}
        lent = {key: buffers.borrow(device, address_of(x), x.shape, x.dtype) for key, x in distinct.items()}
        views = [lent[id(array)] for array in inputs]
        outputs = buffers.invoke(session, views, self._returned, may_stop=not self._signature.written)
        arrays = [
            buffers.mapped(device, view, p.dtype) for view, p in zip(outputs, self._returned, strict=True)
        ]
        if any(array.base is not None for array in arrays):
            self._unshare(list(distinct.values()), outputs, arrays)
        return arrays

    def _unshare(self, inputs: list[Array], outputs: list[Any], arrays: list[Array]) -> None:
        """A function may return its argument, a constant, or one tensor twice. Such results are copied."""
        results = arrays[: len(self._signature.results)]
        # All these are contiguous, so two overlap exactly if their spans do. Arguments have the number -1.
        spans = [(address_of(array), array.nbytes, -1) for array in inputs]
        spans += [(address_of(a), a.nbytes, number) for number, a in enumerate(results) if a.base is not None]
        shared, end, furthest = set(), 0, -1
        for start, size, number in sorted(spans):
            if start < end:
                shared |= {number, furthest}
            if start + size > end:
                end, furthest = start + size, number
        for _, _, number in spans[len(inputs) :]:
            if number in shared or buffers.is_constant(outputs[number]):
                arrays[number] = arrays[number].copy()
