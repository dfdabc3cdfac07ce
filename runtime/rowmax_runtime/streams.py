"""Orders a kernel after the work that produces its inputs.

IREE's bindings do not expose the stream that it launches on, so a producer cannot be told to signal that
one. Instead the producer orders its work before the default stream, as DLPack provides, and the host waits
for the device. A call returns when its results are complete, so any stream may then read them.
"""

import ctypes
import functools
import sys
from typing import Any

from rowmax_runtime.errors import RowmaxError

DEFAULT_STREAM = {"cuda": 1, "hip": 0}  # DLPack's numbers for it.
_LIBRARIES = {
    "cuda": ["nvcuda.dll"] if sys.platform == "win32" else ["libcuda.so.1", "libcuda.so"],
    "hip": ["amdhip64.dll"] if sys.platform == "win32" else ["libamdhip64.so"],
}


def wait_for_producers(driver: str, index: int) -> None:
    """Block until a device has finished all that was queued on it."""
    library = _library(driver)
    if driver == "cuda":
        _call(library, "cuCtxPushCurrent_v2", _primary_context(index))
        try:
            _call(library, "cuCtxSynchronize")
        finally:
            _call(library, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
    else:
        previous = ctypes.c_int()
        _call(library, "hipGetDevice", ctypes.byref(previous))
        _call(library, "hipSetDevice", index)
        try:
            _call(library, "hipDeviceSynchronize")
        finally:
            _call(library, "hipSetDevice", previous.value)


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that IREE and the array libraries share."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call(_library("cuda"), "cuDeviceGet", ctypes.byref(device), index)
    _call(_library("cuda"), "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@functools.cache
def _library(driver: str) -> Any:
    for name in _LIBRARIES[driver]:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise RowmaxError(f"the {driver} driver's library, {_LIBRARIES[driver][0]}, cannot be loaded")


def _call(library: Any, function: str, *arguments: Any) -> None:
    if status := getattr(library, function)(*arguments):
        raise RowmaxError(f"{function} failed with status {status}")
