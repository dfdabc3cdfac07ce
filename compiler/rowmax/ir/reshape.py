"""A tensor's elements under any other shape, which moves nothing."""

from __future__ import annotations

from collections.abc import Sequence

from rowmax.ir import tensors
from rowmax.ir.attributes import segments
from rowmax.ir.value import Integer, Value, emit


def reshape(source: Value, shape: Sequence[Integer]) -> Value:
    """The caller sees to it that the number of elements stays the same."""
    type, new = tensors.shaped(source.dtype, shape)
    _, old = tensors.shaped(source.dtype, tensors.sizes(source))
    return emit("flow.tensor.reshape", [source, *old, *new], type, segments(1, len(old), len(new)))
