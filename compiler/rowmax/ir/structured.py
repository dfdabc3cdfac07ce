"""Whole-tensor formulas in standard linalg ops, which IREE compiles for any target. Arithmetic is in f32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from rowmax.ir import tensors
from rowmax.ir.attributes import dense_array, segments
from rowmax.ir.value import Integer, Value, as_value, emit, minimum, select

Body = Callable[..., Value]


def static_size(source: Value, axis: int) -> int:
    size = source.type.shape[axis]
    if size is None:
        raise ValueError(f"axis {axis} of {source.type} must be static")
    return size


def broadcast_indices(source: Value, indices: Sequence[Integer]) -> list[Integer]:
    """The indices into `source` that these become when it is broadcast as in NumPy."""
    shape = source.type.shape
    return [
        0 if shape[axis] == 1 else index if shape[axis] else _at_most_last(index, source, axis)
        for axis, index in enumerate(indices[len(indices) - len(shape) :])
    ]


def _at_most_last(index: Integer, source: Value, axis: int) -> Value:
    return minimum(as_value(index).to("int64"), tensors.extent(source, axis) - 1)


def element(source: Value, *indices: Integer) -> Value:
    """One element, as f32 if it is a float."""
    return _widened(tensors.extract(source, indices))


def _widened(value: Value) -> Value:
    return value.to("float32") if value.type.is_float else value


def zeros(shape: Sequence[Integer]) -> Value:
    return tensors.filled(as_value(0.0), shape)


def tabulate(dtype: str, shape: Sequence[Integer], body: Body) -> Value:
    """The tensor of `body(*indices)`. The indices are i64."""
    loops = range(len(shape))
    return tensors.generic(
        [],
        [(tensors.empty(dtype, shape), loops)],
        lambda _: [body(*(tensors.loop_index(loop).to("int64") for loop in loops)).to(dtype)],
    ).result


class _Formula:
    """Subscripts as in einsum, such as "ik,kj->ij"."""

    def __init__(self, text: str, operands: Sequence[Value]) -> None:
        left, _, self._result = text.partition("->")
        self._operands = list(zip(operands, left.split(","), strict=True))
        self.loops = list(dict.fromkeys(self._result + left.replace(",", "")))

    def shape(self) -> list[Integer]:
        places = {letter: (x, axis) for x, letters in self._operands for axis, letter in enumerate(letters)}
        return [tensors.size(*places[letter]) for letter in self._result]

    def apply(self, output: Value, body: Body) -> Value:
        """`body` gets the output's element, and then those of the operands."""
        *inputs, written = [
            (x, [self.loops.index(letter) for letter in letters])
            for x, letters in (*self._operands, (output, self._result))
        ]
        return tensors.generic(
            inputs, [written], lambda *xs: [body(xs[-1], *map(_widened, xs[:-1])).to(output.dtype)]
        ).result


def pointwise(formula: str, operands: Sequence[Value], body: Body, dtype: str = "float32") -> Value:
    """`body` of the operands' elements, which the subscripts of `formula` line up."""
    parsed = _Formula(formula, operands)
    return parsed.apply(tensors.empty(dtype, parsed.shape()), lambda _, *elements: body(*elements))


def contract(
    formula: str,
    operands: Sequence[Value],
    term: Body = lambda *factors: functools.reduce(operator.mul, factors),
    *,
    shape: Sequence[Integer] | None = None,
    where: tuple[str, Body] | None = None,
) -> Value:
    """einsum in f32: the sum of `term` over the subscripts that the result lacks.

    `shape` is needed if only the result has one of its subscripts.
    `where` is some subscripts and a test of their indices. Terms that fail it are left out, NaN or not.
    """
    parsed = _Formula(formula, operands)

    def add(total: Value, *elements: Value) -> Value:
        value = term(*elements)
        if where is not None:
            indices = (tensors.loop_index(parsed.loops.index(letter)).to("int64") for letter in where[0])
            value = select(where[1](*indices), value, 0.0)
        return total + value

    return parsed.apply(zeros(shape or parsed.shape()), add)


def leading(source: Value, start: Value, count: Integer) -> Value:
    """`source[start : start + count]`."""
    shape = [count, *tensors.sizes(source)[1:]]
    type, dynamic = tensors.shaped(source.dtype, shape)
    operands = [source, tensors.index(start), *dynamic]
    return emit("tensor.extract_slice", operands, type, _window(type.shape, 1))


def with_leading(target: Value, start: Value, part: Value) -> Value:
    """`target` with `part` in place of as many of its first axis's entries, from `start` on."""
    dynamic = tensors.shaped(part.dtype, tensors.sizes(part))[1]
    operands = [part, target, tensors.index(start), *dynamic]
    return emit("tensor.insert_slice", operands, target.type, _window(part.type.shape, 1, 1))


def _window(shape: Sequence[int | None], *tensor_operands: int) -> dict[str, object]:
    return {
        "static_offsets": dense_array([tensors.DYNAMIC] + [0] * (len(shape) - 1)),
        "static_sizes": dense_array([tensors.DYNAMIC if n is None else n for n in shape]),
        "static_strides": dense_array([1] * len(shape)),
        **segments(*tensor_operands, 1, list(shape).count(None), 0),
    }
