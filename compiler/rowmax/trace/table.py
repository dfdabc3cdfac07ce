"""Arrays that a mod may index."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.trace.expr import MAX_EXTENT, Kind
from rowmax_runtime.arrays import without_grad

__all__ = ["Table", "table"]

traced_lookup: ContextVar[Callable[[Any, tuple[Any, ...]], Any] | None] = ContextVar("lookup", default=None)
"""While a mod is traced, what turns an array and its indices into a traced value."""

_AS_THEY_ARE = {
    np.dtype(element): np.dtype(element).name
    for element in (
        np.bool_,
        np.int8,
        np.int16,
        np.int32,
        np.int64,
        np.float16,
        ml_dtypes.bfloat16,
        np.float32,
    )
}


def table(array: Any) -> Table:
    """Let a mod index `array`, a NumPy array or a tensor.

    The contents are read at each call, so changing them in place takes effect and never recompiles.
    A negative index counts from the end; one that is still out of range gives the nearest element.
    """
    if isinstance(array, Table):
        return array
    if not (is_tensor(array) or isinstance(array, np.ndarray)):
        array = np.from_dlpack(array) if hasattr(array, "__dlpack__") else np.asarray(array)
    contents(array)
    return Table(array)


class Table:
    """An array, or the part of it that some leading indices pick. Made by `table`."""

    __slots__ = ("_array", "_indices")

    def __init__(self, array: Any, indices: tuple[Any, ...] = ()) -> None:
        self._array, self._indices = array, indices

    def __repr__(self) -> str:
        return f"table(shape={self.shape}, dtype={self._array.dtype})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)[len(self._indices) :]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a table with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        # No index is out of range, so Python's own iteration would never stop.
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[np.indices(self.shape, sparse=True)], dtype)

    def __getitem__(self, key: Any) -> Any:
        indices = self._indices + (key if isinstance(key, tuple) else (key,))
        rank = self._array.ndim
        if len(indices) > rank or any(i is None or i is ... or isinstance(i, slice) for i in indices):
            raise ArgumentTypeError(
                f"a table of shape {tuple(self._array.shape)} takes one integer for each axis, and no slices"
            )
        if len(indices) < rank:
            return Table(self._array, indices)
        return (traced_lookup.get() or _look_up)(self._array, indices)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def contents(source: Any) -> tuple[NDArray[Any], str]:
    """What an array or a tensor holds now, and its type's name. Only unusual types are copied."""
    array = _from_tensor(source) if is_tensor(source) else np.asarray(source)
    if not all(0 < size <= MAX_EXTENT for size in array.shape):
        raise ArgumentError(
            f"a table has shape {array.shape}; each axis must hold 1 to {MAX_EXTENT} elements"
        )
    if array.dtype not in _AS_THEY_ARE:
        if array.dtype.kind not in "iuf" and not array.dtype.name.startswith("float"):
            raise ArgumentTypeError(f"a table holds {array.dtype}; it must hold booleans, integers or floats")
        array = array.astype(np.int64) if array.dtype.kind in "iu" else as_float32(array)
    return array, _AS_THEY_ARE[array.dtype]


def as_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    """Finite numbers stay finite, so that the lowest float64 is an ordinary mask as the lowest float32 is."""
    if array.dtype.itemsize > 4:
        largest = np.finfo(np.float32).max
        array = np.where(np.isinf(array), array, np.clip(array, -largest, largest))
    return array.astype(np.float32, copy=False)


def _from_tensor(tensor: Any) -> NDArray[Any]:
    torch, tensor = sys.modules["torch"], without_grad(tensor, "table")
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16))
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def _look_up(source: Any, indices: tuple[Any, ...]) -> Any:
    """The lookup that a kernel does, on plain integers or arrays of them."""
    array, dtype = contents(source)
    clamped = []
    for index, size in zip(map(np.asarray, indices), array.shape, strict=True):
        if index.dtype.kind not in "iu":
            raise ArgumentTypeError(f"a table was indexed with {index.dtype}; indices must be integers")
        clamped.append(np.clip(index.astype(np.int64, copy=False), -size, size - 1))
    found = array[tuple(clamped)].astype(Kind.of(dtype).value)
    # Like a ufunc, keep the class of an index that extends NumPy's.
    subclass = next(
        (type(i) for i in indices if isinstance(i, np.ndarray) and type(i) is not np.ndarray), None
    )
    return found if subclass is None else np.asarray(found).view(subclass)
