"""IREE's HAL operations on a device whose memory is NumPy arrays and whose queue runs at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from rowmax.errors import ArgumentError
from rowmax.testing.emulator.errors import MemoryAccessError, UnsupportedError
from rowmax.testing.emulator.host_ir import Op, constant_bytes, dtype_of
from rowmax.testing.emulator.interpreter import segments, wrap
from rowmax.testing.emulator.machine import Bytes

__all__ = ["Device", "View", "allocate"]

# The kernel's name, the grid, the bindings and the constants.
Dispatch = Callable[[str, list[int], list[Bytes], list[int]], None]
# A recorded command. It gets the binding table of the submission.
_Command = Callable[[list[Bytes]], None]

_ALIGNMENT = 64
_WITHOUT_EFFECT = {
    "hal.buffer_usage",
    "hal.command_buffer.execution_barrier",
    "hal.command_buffer.finalize",
    "hal.device.allocator",
    "hal.device.queue.barrier",
    "hal.device.queue.dealloca",
    "hal.devices.get",
    "hal.encoding_type",
    "hal.executable.create",
    "hal.fence.create",
    "hal.fence.join",
    "hal.fence.signal",
    "hal.memory_type",
    "hal.buffer.allocation.preserve",
    "hal.buffer.allocation.discard",
}


@dataclass(frozen=True)
class View:
    """A `!hal.buffer_view`."""

    data: Bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: npt.NDArray[Any]) -> "View":
        view = View(allocate(array.nbytes), array.shape, array.dtype)
        view.array()[...] = array
        return view

    def array(self) -> npt.NDArray[Any]:
        return (
            _span(self.data, 0, math.prod(self.shape) * self.dtype.itemsize)
            .view(self.dtype)
            .reshape(self.shape)
        )


def allocate(size: int) -> Bytes:
    """Aligned memory full of 0xFF, so that what no kernel wrote is a NaN."""
    if size < 0:
        raise MemoryAccessError(f"the host program allocated {size} bytes")
    padded = np.full(size + _ALIGNMENT, 0xFF, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:size]


def _span(buffer: Bytes, offset: int, length: int) -> Bytes:
    """A length of -1 means the rest."""
    end = buffer.size if length == -1 else offset + length
    if not 0 <= offset <= end <= buffer.size:
        raise MemoryAccessError(f"the host program used bytes {offset} to {end} of a buffer of {buffer.size}")
    return buffer[offset:end]


def _bind(table: list[Bytes], buffer: Bytes | int, offset: int, length: int) -> Bytes:
    return _span(table[buffer] if isinstance(buffer, int) else buffer, offset, length)


def _fill(target: Bytes, pattern: Any, kind: str) -> None:
    target.view(dtype_of(kind))[:] = pattern


class Device:
    """Call it with an operation and its operands to get the results."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch

    def __call__(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        if op.name in _WITHOUT_EFFECT:
            return [object() for _ in op.results]
        if op.name == "hal.command_buffer.create":
            return [[]]
        if op.name.startswith("hal.command_buffer."):
            operands[0].append(self._command(op, operands))
            return []
        if op.name.startswith("hal.device.queue.") and not op.results:
            self._submit(op, operands[4:])  # After the device, the affinity and two fences.
            return []
        match op.name, operands:
            case "hal.devices.count", _:
                return [1]
            case "hal.device.query", _ if op.attributes["category"] in (
                "hal.device.id",
                "hal.executable.format",
            ):
                return [1, 1]
            case "hal.fence.await", _:
                return [0]
            case "hal.executable.lookup.function", _:
                return [op.attributes["entry_point"]]
            case "hal.element_type", _:
                return [dtype_of(op.attributes["type"])]
            case "hal.device.queue.alloca" | "hal.allocator.allocate", [*_, size]:
                return [allocate(size)]
            case "util.buffer.constant", _:
                return [View.of(np.frombuffer(constant_bytes(op.attributes["value"]), np.uint8)).data]
            case "hal.allocator.import", [*_, source, offset, length]:
                return [1, _span(source, offset, length)]
            case "hal.buffer.subspan", _:
                return [_span(*operands)]
            case "hal.buffer.length", [buffer]:
                return [buffer.size]
            case "hal.buffer.assert", [buffer, _, length]:
                _span(buffer, 0, length)
                return []
            case "hal.buffer.load", [buffer, offset]:
                dtype = dtype_of(op.result_types[0])
                return [wrap(_span(buffer, offset, dtype.itemsize).view(dtype)[0], op.result_types[0])]
            case "hal.buffer.store", [value, buffer, offset]:
                _fill(
                    _span(buffer, offset, dtype_of(op.operand_types[0]).itemsize), value, op.operand_types[0]
                )
                return []
            case "hal.buffer_view.create", [buffer, offset, length, dtype, _, *shape]:
                return [View(_span(buffer, offset, length), tuple(shape), dtype)]
            case "hal.buffer_view.buffer", [view]:
                return [view.data]
            case "hal.buffer_view.rank", [view]:
                return [len(view.shape)]
            case "hal.buffer_view.dim", [view]:
                if op.attributes["index"] >= len(view.shape):
                    raise ArgumentError(f"an input has shape {view.shape}; the function takes more axes")
                return [view.shape[op.attributes["index"]]]
            case "hal.buffer_view.assert", [view, dtype, _, *shape]:
                _check(op.attributes["message"], view, dtype, tuple(shape))
                return []
        raise UnsupportedError(f"the emulator does not know the host operation {op.name}")

    def _command(self, op: Op, operands: list[Any]) -> _Command:
        match op.name.removeprefix("hal.command_buffer."), operands[1:]:
            case "dispatch", _:
                _, _, (name,), x, y, z, constants, *bindings = segments(op, operands)
                spans = list(zip(*bindings, strict=True))
                return lambda table: self._dispatch(
                    name, x + y + z, [_bind(table, *s) for s in spans], constants
                )
            case "fill_buffer", [target, offset, length, pattern]:
                return lambda table: _fill(
                    _bind(table, target, offset, length), pattern, op.operand_types[-1]
                )
            case "copy_buffer", [source, start, target, offset, length]:
                return lambda table: np.copyto(
                    _bind(table, target, offset, length), _bind(table, source, start, length)
                )
        raise UnsupportedError(f"the emulator does not know the host operation {op.name}")

    def _submit(self, op: Op, operands: list[Any]) -> None:
        match op.name.removeprefix("hal.device.queue."), operands:
            case "execute" | "execute.indirect", [commands, *rest]:
                count = len(rest) // 3
                table = [_span(*rest[i::count]) for i in range(count)]
                for command in commands:
                    command(table)
            case "fill", [target, offset, length, pattern]:
                _fill(_span(target, offset, length), pattern, op.operand_types[-1])
            case "copy" | "update", [source, start, target, offset, length]:
                np.copyto(_span(target, offset, length), _span(source, start, length))
            case _:
                raise UnsupportedError(f"the emulator does not know the host operation {op.name}")


def _check(name: str, view: View, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    # MLIR's integers have no sign.
    integers = {view.dtype.kind, dtype.kind} <= set("iub") and view.dtype.itemsize == dtype.itemsize
    if view.shape != shape or not (integers or view.dtype == dtype):
        raise ArgumentError(
            f"{name} is {view.dtype}{list(view.shape)}; the function takes {dtype}{list(shape)}"
        )
