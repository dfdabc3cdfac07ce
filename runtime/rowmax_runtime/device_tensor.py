"""Another library's tensor in GPU memory. That library makes and owns every copy and every result."""

import math
from typing import Any

import numpy as np

from rowmax_runtime import arrays, dlpack, memory, streams
from rowmax_runtime.errors import ArgumentError, ArgumentTypeError
from rowmax_runtime.signature import Shape


class DeviceTensor:
    """What DLPack says of a tensor, whose memory is alive as long as this is."""

    def __init__(self, value: Any, name: str, driver: str, to_write: bool = False, stream: int = 0) -> None:
        """Its library orders its work before `stream`."""
        self.value = arrays.plain_tensor(value, name, to_write) if arrays.is_torch(value) else value
        self.name, self._driver, self._stream = name, driver, stream
        export = dlpack.export_to_write if to_write else dlpack.export
        self._capsule = export(self.value, name, stream=stream or streams.DEFAULT_STREAM[driver])
        tensor = dlpack.tensor_in(self._capsule)
        self.dtype = dlpack.dtype_of(tensor, name)
        self.address: int = tensor.data + tensor.byte_offset
        self.shape: Shape = tuple(tensor.shape[: tensor.ndim])
        self.strides = arrays.contiguous_strides(self.shape, self.dtype.itemsize)
        if tensor.strides:
            self.strides = tuple(step * self.dtype.itemsize for step in tensor.strides[: tensor.ndim])

    @property
    def is_packed(self) -> bool:
        """Whether IREE can use the memory as it is."""
        contiguous = memory.is_contiguous(self.shape, self.strides, self.dtype.itemsize)
        return 0 in self.shape or (contiguous and self.address % memory.ALIGNMENT == 0)

    def overlaps(self, other: "DeviceTensor") -> bool:
        """Whether two tensors may have an element in common."""
        layouts = [(x.address, x.shape, x.strides, x.dtype.itemsize) for x in (self, other)]
        return memory.overlap(*(memory.phantom(*layout) for layout in layouts))

    def packed(self, shape: Shape) -> "DeviceTensor":
        """The corner of this tensor that `shape` covers, copied if it is not contiguous and aligned."""
        shape = shape[len(shape) - len(self.shape) :]
        corner = self if shape == self.shape else self._wrap(self.value[tuple(map(slice, shape))])
        return corner if corner.is_packed else corner.copy()

    def copy(self) -> "DeviceTensor":
        """A contiguous, aligned copy."""
        library = self._library()
        # Flattening forces row-major order, which a plain copy would not.
        flat = self._wrap(library.reshape(self.value, (math.prod(self.shape),)))
        values = flat.value
        if flat.address == self.address:
            values = library.asarray(values, copy=True)
        return self._wrap(library.reshape(values, self.shape))._require_packed()

    def new(self, shape: Shape, dtype: np.dtype[Any]) -> "DeviceTensor":
        """An uninitialised tensor of the same kind on the same device."""
        library = self._library()
        kind = getattr(library, dtype.name, dtype)
        return self._wrap(library.empty(shape, dtype=kind, device=self.value.device))._require_packed()

    def _wrap(self, value: Any) -> "DeviceTensor":
        return DeviceTensor(value, self.name, self._driver, stream=self._stream)

    def _require_packed(self) -> "DeviceTensor":
        if not self.is_packed:
            raise ArgumentError(
                f"the library of {self.name} makes tensors that are not contiguous and aligned to "
                f"{memory.ALIGNMENT} bytes; pass host arrays instead"
            )
        return self

    def _library(self) -> Any:
        library = arrays.namespace(self.value)
        if library is None:
            raise ArgumentTypeError(
                f"{self.name} is a {type(self.value).__name__}, which has no __array_namespace__ to make "
                "device tensors with; pass one that has, or a host array"
            )
        return library
