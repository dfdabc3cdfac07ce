"""Questions about where arrays lie in memory."""

import math
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowmax_runtime import linux
from rowmax_runtime.arrays import Array, address_of, contiguous_strides

LOW_ADDRESSES = 1 << 40
"""A tensor whose address is below this may be a view of a storage that was freed."""
ALIGNMENT = 64  # A cache line, and what IREE's own kernels assume of a buffer.
# Deciding overlap exactly is NP-hard; real views are decided in a few steps.
_OVERLAP_EFFORT = 100_000


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new contiguous array that starts on a cache line."""
    storage = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage.data, -address_of(storage) % ALIGNMENT)


def keep_when_freed(size: int) -> None:
    """Let the next call's results, of this many bytes in all, have the pages of the last one's.

    Paging memory in takes several times as long as filling it. glibc gives the system back what is free
    beyond twice the largest block that the process has freed. So free a large one, which is never touched.
    """
    if size >= linux.MAPPED_BYTES.start and sys.platform == "linux":
        linux.allocate_and_free(min(4 * size, linux.MAPPED_BYTES.stop))


def packed(array: Array) -> Array:
    """`array` if it is contiguous, aligned and in this machine's byte order, else such a copy."""
    is_native = array.dtype.isnative
    if is_native and array.flags.c_contiguous and address_of(array) % ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype if is_native else array.dtype.newbyteorder())
    copy[...] = array
    return copy


def dense_copy(array: Array, dtype: np.dtype[Any], keep_last: bool = False) -> Array:
    """A copy in row-major order in which broadcast axes stay broadcast, the last only if `keep_last`."""
    axes = array.strides if keep_last else array.strides[:-1]
    if 0 not in axes or not array.size:
        return array.astype(dtype, order="C")
    distinct = array[tuple(slice(None if stride else 1) for stride in axes)]
    return np.broadcast_to(distinct.astype(dtype, order="C"), array.shape)


def has_dense_rows(array: Array) -> bool:
    """Whether the elements along the last axis are adjacent."""
    return not array.ndim or array.strides[-1] == array.itemsize or array.shape[-1] == 1 or not array.size


def is_contiguous(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether byte strides are those of a row-major array."""
    axes = zip(shape, strides, contiguous_strides(shape, itemsize), strict=True)
    return 0 in shape or all(size == 1 or stride == expected for size, stride, expected in axes)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether two elements may share memory. Only hand-made interleaved strides are judged too harshly."""
    if 0 in shape:
        return False
    extent = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def phantom(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Array:
    """An array that stands for memory on a device, for `overlap`. Its elements must never be read."""
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"V{itemsize}", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__={"data": (address or 1, True), **layout}))


def overlap(first: Array, second: Array) -> bool:
    """Whether two arrays may have an element in common. Interleaved views of one buffer do not."""
    try:
        return np.shares_memory(first, second, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
