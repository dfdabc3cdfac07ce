"""Reads and edits DLPack capsules, for the element types and devices that NumPy's importer refuses."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from rowmax_runtime.errors import ArgumentTypeError

CPU, CUDA, ROCM = 1, 2, 10
HOST_DEVICES = (CPU, 3, 11)  # With the pinned host memory of CUDA and ROCm.
_CODES = {
    0: (np.int8, np.int16, np.int32, np.int64),
    1: (np.uint8, np.uint16, np.uint32, np.uint64),
    2: (np.float16, np.float32, np.float64),
    4: (ml_dtypes.bfloat16,),
    5: (np.complex64, np.complex128),
    6: (np.bool_,),
    10: (ml_dtypes.float8_e4m3fn,),
    11: (ml_dtypes.float8_e4m3fnuz,),
    12: (ml_dtypes.float8_e5m2,),
    13: (ml_dtypes.float8_e5m2fnuz,),
}
_CODE_OF = {np.dtype(kind): code for code, kinds in _CODES.items() for kind in kinds}
_DTYPE_OF: dict[tuple[int, int], np.dtype[Any]] = {
    (code, dtype.itemsize * 8): dtype for dtype, code in _CODE_OF.items()
}
# DLManagedTensorVersioned has a version, a context, a deleter and flags before its tensor.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_LEGACY_NAME = b"dltensor"


class Tensor(ctypes.Structure):
    """DLTensor. Its strides count elements, and may be absent when it is contiguous."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class ManagedTensor(ctypes.Structure):
    """DLManagedTensor."""

    _fields_ = (("tensor", Tensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own, since other libraries set the argument types of ctypes.pythonapi's.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_name_of = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_pointer_of = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_new = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)


class Offer:
    """Hands a capsule that we hold to a `from_dlpack`."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule
        tensor = tensor_in(capsule)
        self._device = tensor.device_type, tensor.device_id

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


def export(value: Any, name: str, **options: Any) -> Any:
    """The capsule of a value."""
    try:
        try:
            return value.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # A producer from before DLPack 1.0.
            return value.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be shared through DLPack: {error}") from error


def tensor_in(capsule: Any) -> Tensor:
    """The description in a capsule. It is valid until the capsule is consumed or dropped."""
    label = _name_of(capsule)
    return Tensor.from_address(_pointer_of(capsule, label) + _TENSOR_OFFSETS[label])


def lend(managed: ManagedTensor) -> Any:
    """A capsule that owns nothing."""
    return _new(ctypes.addressof(managed), _LEGACY_NAME, None)


def dtype_of(tensor: Tensor, name: str) -> np.dtype[Any]:
    """The element type of a tensor, as NumPy and ml_dtypes know it."""
    dtype = _DTYPE_OF.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise ArgumentTypeError(
            f"{name} has an element type that rowmax does not know (DLPack code {tensor.code}, "
            f"{tensor.bits} bits); convert it to one such as float32, float16 or bfloat16"
        )
    return dtype


def relabel(capsule: Any, dtype: np.dtype[Any]) -> Offer:
    """Offer a capsule's bits as another element type of the same width."""
    tensor_in(capsule).code = _CODE_OF[dtype]
    return Offer(capsule)
