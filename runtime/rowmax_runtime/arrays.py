"""Views of other libraries' arrays as NumPy's, and back, without a copy.

torch is never imported: a caller who has a tensor has imported it already.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmax_runtime import dlpack
from rowmax_runtime.errors import ArgumentError, ArgumentTypeError

__all__ = ["Array", "as_numpy", "describe", "like"]

Array = NDArray[Any]

_DEVICE_NAMES = {dlpack.CUDA: "a CUDA device", dlpack.ROCM: "a ROCm device"}
_USER_DEFINED = 2  # What dtype.isbuiltin says of ml_dtypes' types.


def as_numpy(value: Any, name: str) -> Array:
    """A view of an array in host memory. `name` names it in errors."""
    if type(value) is np.ndarray:
        return value
    if is_torch(value):
        return _from_torch(value, name)
    if isinstance(value, (np.ndarray, np.generic)):
        if type(value).__name__ == "MaskedArray":
            raise ArgumentTypeError(f"{name} is a masked array, whose mask would be lost; pass a plain array")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        got = "None" if value is None else f"a {type(value).__name__}"
        raise ArgumentTypeError(f"{name} is {got}; it must be a NumPy array or support DLPack")
    _require_host(value, name)
    capsule = dlpack.export(value, name)
    dtype = dlpack.dtype_of(dlpack.tensor_in(capsule), name)
    offer: Any = dlpack.relabel(capsule, _carrier(dtype))
    return np.from_dlpack(offer).view(dtype)


def like(array: Array, model: Any) -> Any:
    """`array` as the kind of array that `model` is, in host memory. NumPy's where that kind is unknown."""
    if type(model) is np.ndarray:
        return array
    if is_torch(model):
        torch = sys.modules["torch"]
        if array.dtype.isbuiltin != _USER_DEFINED:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(_carrier(array.dtype))).view(_torch_dtype(array.dtype))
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
    if not hasattr(value, "__dlpack_device__") or (is_torch(value) and (value.is_cpu or value.is_meta)):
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
            f"{name} requires grad, but rowmax computes no gradients; "
            f"pass {name}.detach() or call under torch.no_grad()"
        )
    return value.detach()


def _require_host(value: Any, name: str) -> None:
    if device := device_of(value):
        raise ArgumentError(
            f"{name} is on {device_name(device[0])} but must be in host memory here; "
            "move it to the CPU, or use a kernel compiled for that device"
        )


def _from_torch(value: Any, name: str) -> Array:
    value = without_grad(value, name)
    try:
        foreign = _foreign_to_numpy(value.dtype)
        if foreign is None:
            array: Array = (value.resolve_neg() if value.is_neg() else value).numpy()
        else:
            array = value.resolve_neg().view(foreign[0]).numpy().view(foreign[1])
    except (RuntimeError, TypeError) as error:
        _require_host(value, name)
        raise ArgumentTypeError(f"{name} must be a dense tensor in host memory: {error}") from error
    return array


@functools.cache
def _foreign_to_numpy(torch_dtype: Any) -> tuple[Any, np.dtype[Any]] | None:
    """For a type that Tensor.numpy refuses: torch's integer of that width, and ml_dtypes' type."""
    dtype = np.dtype(_torch_name(torch_dtype))
    return (_torch_dtype(_carrier(dtype)), dtype) if dtype.isbuiltin == _USER_DEFINED else None


@functools.cache
def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A type of the same width that every library knows."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.isbuiltin == _USER_DEFINED else dtype


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@functools.cache
def _torch_name(torch_dtype: Any) -> str:
    return str(torch_dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy builds this text anew each time, which takes microseconds.


def _address_by_interface(array: Array) -> int:
    return array.ctypes.data


def _address_by_field(array: Array) -> int:
    # The data pointer follows the object header; NumPy's C ABI fixes that. This is seven times faster.
    return _word_at(id(array) + _HEADER_BYTES).value


_word_at = ctypes.c_size_t.from_address
_HEADER_BYTES = object.__basicsize__
_probe = np.empty(1)
_field_works = sys.implementation.name == "cpython" and _address_by_field(_probe) == _probe.ctypes.data
address_of = _address_by_field if _field_works else _address_by_interface
