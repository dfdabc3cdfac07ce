"""A GPU kernel's launch plan: its host program, reduced to what it queues for given sizes and strides.

The compiler saves it as JSON, with these keys:

    kernels    The name, block and dynamic shared memory of each, and where its image is in the vmfb.
    values     Unsigned integers, each from earlier ones: ["constant", n], ["size", argument, axis],
               ["stride", tensor, axis], ["assert", message, value], or [operation, bits of the first
               operand, bits of the result, operands...].
    scratch    The value that is the size of each scratch buffer.
    steps      ["launch", places, kernel, grid, constants], ["fill", places, bytes, pattern, bits] or
               ["copy", places, bytes]. A place is a buffer and the value of an offset. Buffers are numbered:
               the arguments, the results, the record of faults, and then scratch.
    shapes     The values that are each result's shape, or null if the signature tells.
    alignment  What every address must be a multiple of.
    units      For each argument and the first result: for each axis but the last, what its stride must be
               a multiple of, or null if it must be the dense tensor's.
    faults     The message for each code that the kernels may report.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rowmax_runtime import arrays
from rowmax_runtime.errors import ArgumentError
from rowmax_runtime.signature import Shape

DENSE = -1
"""In place of a stride: that of the dense tensor, which may not fit a word."""

_WORD = 2**32 - 1
_SCRATCH_ALIGNMENT = 256
_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


def _quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_UNSIGNED: dict[str, Callable[..., int]] = {
    **{f"u{name}": function for name, function in _ORDERS.items()},
    "eq": operator.eq,
    "ne": operator.ne,
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << b % 64,
    "shrui": operator.rshift,
    "divui": operator.floordiv,
    "remui": operator.mod,
    "ceildivui": lambda a, b: -(-a // b),
    "minui": min,
    "maxui": max,
    "extui": operator.pos,
    "select": lambda condition, a, b: a if condition else b,
    "util.align": lambda a, b: (a + b - 1) & -b,
}
_SIGNED: dict[str, Callable[..., int]] = {
    **{f"s{name}": function for name, function in _ORDERS.items()},
    "shrsi": lambda a, b: a >> b % 64,
    "divsi": _quotient,
    "remsi": lambda a, b: a - b * _quotient(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "minsi": min,
    "maxsi": max,
    "extsi": operator.pos,
}
OPERATIONS = _UNSIGNED.keys() | _SIGNED.keys()
"""MLIR's names for them."""

Place = tuple[int, int]
"""A buffer's number and an offset. All scratch is one buffer, which follows the record of faults."""


class Kernel(NamedTuple):
    name: str
    image: tuple[int, int]
    """Its start and its size in the vmfb."""
    block: Shape
    shared_bytes: int


class Launch(NamedTuple):
    places: list[Place]
    kernel: Kernel
    grid: list[int]
    constants: list[int]


class Fill(NamedTuple):
    places: list[Place]
    size: int
    pattern: int
    bits: int


class Copy(NamedTuple):
    places: list[Place]
    """The source, and then the target."""
    size: int


Step = Launch | Fill | Copy


class Work(NamedTuple):
    """What a call queues."""

    steps: list[Step]
    scratch_bytes: int
    shapes: list[Shape] | None


class Plan:
    """The parsed form. `tensors` counts the kernel's arguments and results."""

    def __init__(self, text: Mapping[str, Any], tensors: int) -> None:
        self.kernels = {
            x["name"]: Kernel(x["name"], tuple(x["image"]), tuple(x["block"]), x["shared_bytes"])
            for x in text["kernels"]
        }
        self.alignment: int = text["alignment"]
        self.faults = {int(code): str(message) for code, message in text["faults"].items()}
        self._units, self._scratch, self._steps = text["units"], text["scratch"], text["steps"]
        self._shapes, self._first_scratch = text["shapes"], tensors + 1
        self._start = [value[1] if value[0] == "constant" else 0 for value in text["values"]]
        self._inputs = [(n, *x) for n, x in enumerate(text["values"]) if x[0] in ("size", "stride")]
        self._formulas = [
            (n, _formula(*value))
            for n, value in enumerate(text["values"])
            if value[0] not in ("constant", "size", "stride")
        ]

    def words(self, tensor: int, shape: Shape, strides: Shape, itemsize: int) -> list[int] | None:
        """What the kernels take for a tensor's strides in bytes, or None if they cannot use it as it lies."""
        words = [DENSE] * len(shape)
        if 0 in shape:
            return words
        units = self._units[tensor] if tensor < len(self._units) else ()
        for axis, dense in enumerate(arrays.contiguous_strides(shape, itemsize)):
            if strides[axis] != dense and shape[axis] != 1:
                unit = units[axis] if axis < len(units) else None
                if unit is None or strides[axis] % unit or not 0 <= strides[axis] // unit < _WORD:
                    return None
                words[axis] = strides[axis] // unit
        return words

    def work(self, shapes: Sequence[Shape], words: Mapping[int, Sequence[int]]) -> Work:
        """For arguments of these shapes. A tensor that is not in `words` is dense."""
        values = self._start.copy()
        for number, kind, tensor, axis in self._inputs:
            if kind == "size":
                values[number] = shapes[tensor][axis]
            else:
                values[number] = (words[tensor][axis] if tensor in words else DENSE) & _WORD
        for number, formula in self._formulas:
            values[number] = formula(values)
        starts, end = [], 0
        for size in self._scratch:
            starts.append(end + -end % _SCRATCH_ALIGNMENT)
            end = starts[-1] + values[size]
        steps: list[Step] = []
        read, first = values.__getitem__, self._first_scratch
        for kind, where, *rest in self._steps:
            if not all(map(read, rest[1] if kind == "launch" else rest[:1])):
                continue
            places = [
                (buffer, values[offset])
                if buffer < first
                else (first, starts[buffer - first] + values[offset])
                for buffer, offset in where
            ]
            if kind == "launch":
                steps.append(Launch(places, self.kernels[rest[0]], *(list(map(read, x)) for x in rest[1:])))
            elif kind == "fill":
                steps.append(Fill(places, read(rest[0]), read(rest[1]), rest[2]))
            else:
                steps.append(Copy(places, read(rest[0])))
        return Work(steps, end, self._shapes and [tuple(map(read, shape)) for shape in self._shapes])


def _formula(name: str, *rest: Any) -> Callable[[list[int]], int]:
    if name == "assert":

        def require(values: list[int]) -> int:
            if not values[rest[1]]:
                raise ArgumentError(rest[0])
            return 0

        return require
    bits, result_bits, *operands = rest
    mask, half = 2**result_bits - 1, 2 ** (bits - 1)
    if name in _SIGNED:
        function = _SIGNED[name]
        return lambda values: function(*[(values[n] ^ half) - half for n in operands]) & mask
    function = _UNSIGNED[name]
    if len(operands) != 2:
        return lambda values: function(*[values[n] for n in operands]) & mask
    a, b = operands
    return lambda values: function(values[a], values[b]) & mask
