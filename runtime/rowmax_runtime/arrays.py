"""Views of other libraries' arrays as NumPy's, and back, without a copy.

torch is never imported: a caller who has a tensor has imported it already. `Tensor.numpy` and
`torch.from_numpy` leave a storage that can never be resized, so no caller's tensor or result comes from them.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmax_runtime import dlpack, dtypes, linux
from rowmax_runtime.errors import ArgumentError, ArgumentTypeError

__all__ = ["Array", "as_numpy", "as_result", "describe", "like"]

Array = NDArray[Any]

_DEVICE_NAMES = {dlpack.CUDA: "a CUDA device", dlpack.ROCM: "a ROCm device"}
_USER_DEFINED = 2  # What dtype.isbuiltin says of ml_dtypes' types.


def as_numpy(value: Any, name: str, to_write: bool = False) -> Array:
    """A view of an array in host memory, or unless it is `to_write` perhaps a copy. `name` is for errors.

    The view of a torch tensor is valid only until its storage is resized, so keep the tensor instead.
    """
    if type(value) is np.ndarray:
        return value
    if is_torch(value):
        return _from_torch(plain_tensor(value, name, to_write), name)
    if isinstance(value, (np.ndarray, np.generic)):
        if type(value).__name__ == "MaskedArray":
            raise ArgumentTypeError(f"{name} is a masked array, whose mask would be lost; pass a plain array")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        got = "None" if value is None else f"a {type(value).__name__}"
        raise ArgumentTypeError(f"{name} is {got}; it must be a NumPy array or support DLPack")
    _require_host(value, name)
    capsule = dlpack.export_to_write(value, name) if to_write else dlpack.export(value, name)
    if to_write and dlpack.is_legacy(capsule):
        raise ArgumentError(
            f"{name} is read-only, as all arrays from before DLPack 1.0 are, but the kernel writes to it; "
            "pass a writable array"
        )
    dtype = dlpack.dtype_of(dlpack.tensor_in(capsule), name)
    offer: Any = dlpack.relabel(capsule, _carrier(dtype))
    return np.from_dlpack(offer).view(dtype)


def as_result(array: Array, model: Any) -> Any:
    """`like`, for an array that a caller gets. A torch tensor is a copy, since it must own its storage."""
    if not is_torch(model):
        # A model's caches are strided, which not every library's DLPack import takes.
        return like(array if namespace(model) in (None, np) else np.asarray(array, order="C"), model)
    tensor = new_tensor(array.shape, array.dtype)
    _from_torch(tensor, "the result")[...] = array
    return tensor


def new_tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An uninitialised, contiguous torch tensor in host memory. It starts on a cache line."""
    return tensor_maker(shape, dtype)()


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The byte strides of a row-major array."""
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


@functools.lru_cache(maxsize=512)
def tensor_maker(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
    """What makes a `new_tensor`."""
    strides = contiguous_strides([max(size, 1) for size in shape], 1)
    return strided_maker(shape, strides, torch_dtype(dtype))


def strided_maker(shape: tuple[int, ...], strides: tuple[int, ...], kind: Any) -> Callable[[], Any]:
    """What makes torch tensors in host memory. Inductor's function takes half the time of the public one."""
    torch = sys.modules["torch"]
    try:
        make = functools.partial(torch._C._dynamo.guards._empty_strided_cpu, shape, strides, kind)
    except AttributeError:
        make = functools.partial(torch.empty_strided, shape, strides, dtype=kind, device="cpu")
    size = math.prod(shape) * kind.itemsize
    if size < linux.MAPPED_BYTES.stop or sys.platform != "linux":
        return make

    def make_large() -> Any:
        """Its pages are new at every call, and small ones take longer to page in than to fill."""
        tensor = make()
        linux.ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    return make_large


def mark_written(value: Any) -> None:
    """Tell autograd of a write to a value, if it is a torch tensor."""
    if is_torch(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def like(array: Array, model: Any) -> Any:
    """A view of `array` of the kind that `model` is, in host memory. NumPy's where that kind is unknown."""
    if type(model) is np.ndarray:
        return array
    if is_torch(model):
        torch = sys.modules["torch"]
        if array.dtype.isbuiltin != _USER_DEFINED:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(_carrier(array.dtype))).view(torch_dtype(array.dtype))
    library = namespace(model)
    if library is None or library is np:
        return array
    if array.dtype.isbuiltin != _USER_DEFINED:
        return library.from_dlpack(array)
    return library.from_dlpack(dlpack.relabel(array.view(_carrier(array.dtype)).__dlpack__(), array.dtype))


def describe(value: Any, name: str) -> tuple[str, tuple[int, ...]]:
    """The name of the element type and the shape of an array, wherever its memory is."""
    if type(value) is not np.ndarray:
        if is_torch(value):
            return _torch_name(value.dtype), tuple(value.shape)
        if device_of(value) is not None:
            capsule = dlpack.export(value, name)
            tensor = dlpack.tensor_in(capsule)
            return dlpack.dtype_of(tensor, name).name, tuple(tensor.shape[: tensor.ndim])
        value = as_numpy(value, name)
    return _numpy_name(value.dtype), value.shape


def is_torch(value: Any) -> bool:
    """Whether a value is a torch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cuda(value: Any) -> bool:
    """Whether a value is a torch tensor on a CUDA or ROCm device."""
    return is_torch(value) and value.is_cuda


def namespace(value: Any) -> Any:
    """The module that makes arrays of this value's kind from DLPack, or None."""
    if is_torch(value):
        return sys.modules["torch"]
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__()
    package = sys.modules.get(type(value).__module__.partition(".")[0])
    return package if hasattr(package, "from_dlpack") else None


def device_of(value: Any) -> tuple[int, int] | None:
    """DLPack's type and number of the device that holds a value, or None for the host."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    if is_torch(value) and (value.is_cpu or value.is_meta):
        return None
    kind, index = value.__dlpack_device__()
    return None if kind in dlpack.HOST_DEVICES else (int(kind), int(index))


def device_name(kind: int) -> str:
    """A DLPack device type in words."""
    return _DEVICE_NAMES.get(kind, f"a device of DLPack type {kind}")


def without_grad(value: Any, name: str) -> Any:
    """Refuse a torch tensor whose gradient would silently be lost."""
    if not value.requires_grad:
        return value
    if sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"{name} requires grad, but this call computes no gradient; "
            f"pass {name}.detach() or call under torch.no_grad()"
        )
    return value.detach()


def plain_tensor(value: Any, name: str, to_write: bool) -> Any:
    """A torch tensor whose memory holds its values. DLPack cannot say that they are yet to be negated."""
    value = without_grad(value, name)
    if not value.is_neg():
        return value
    if to_write:
        raise ArgumentError(
            f"{name} is a lazily negated view, but the kernel writes to it; pass a plain tensor"
        )
    return value.resolve_neg()


def _require_host(value: Any, name: str) -> None:
    if device := device_of(value):
        raise ArgumentError(
            f"{name} is on {device_name(device[0])} but must be in host memory here; "
            "move it to the CPU, or use a kernel compiled for that device"
        )


class _TorchOffer:
    """Hands a tensor to NumPy without the checks of `Tensor.__dlpack__`, which take microseconds."""

    __slots__ = ("tensor",)
    tensor: Any

    def __dlpack__(self, **options: Any) -> Any:
        export = getattr(sys.modules["torch"]._C, "_to_dlpack_versioned", None)
        return export(self.tensor) if export else self.tensor.__dlpack__(**options)


def _from_torch(value: Any, name: str) -> Array:
    offer: Any = _TorchOffer()
    try:
        if value._python_dispatch or (not value.untyped_storage().data_ptr() and value.numel()):
            raise TypeError("it has no memory of its own, or its storage was freed")
        foreign = _foreign_to_numpy(value.dtype)
        offer.tensor = value if foreign is None else value.view(foreign[0])
        array: Array = np.from_dlpack(offer)
    except (BufferError, RuntimeError, TypeError) as error:
        _require_host(value, name)
        raise ArgumentTypeError(f"{name} must be a dense tensor in host memory: {error}") from error
    return array if foreign is None else array.view(foreign[1])


@functools.cache
def _foreign_to_numpy(kind: Any) -> tuple[Any, np.dtype[Any]] | None:
    """For a type that NumPy's importer refuses: torch's integer of that width, and ml_dtypes' type."""
    dtype = dtypes.named(_torch_name(kind))
    return (torch_dtype(_carrier(dtype)), dtype) if dtype.isbuiltin == _USER_DEFINED else None


@functools.cache
def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A type of the same width that every library knows."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.isbuiltin == _USER_DEFINED else dtype


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@functools.cache
def _torch_name(kind: Any) -> str:
    return str(kind).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy builds this text anew each time, which takes microseconds.


def _address_by_interface(array: Array) -> int:
    return array.ctypes.data


def _address_by_field(array: Array) -> int:
    # The data pointer follows the object header; NumPy's C ABI fixes that. This is ten times faster.
    return _FIELDS[id(array) // _WORD_BYTES]  # type: ignore[no-any-return]


_WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)
_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
_probe = np.empty(1)
_field_works = sys.implementation.name == "cpython" and _address_by_field(_probe) == _probe.ctypes.data
address_of = _address_by_field if _field_works else _address_by_interface
