"""Loads and calls kernels that rowmax compiled. It needs IREE's runtime and NumPy, and no compiler."""

from rowmax_runtime.devices import get_num_threads, set_num_threads
from rowmax_runtime.errors import ArgumentError, ArgumentTypeError, LoadError, RowmaxError
from rowmax_runtime.kernel import Kernel, load

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Kernel",
    "LoadError",
    "RowmaxError",
    "get_num_threads",
    "load",
    "set_num_threads",
]
