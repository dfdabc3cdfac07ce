"""Runs under qemu, with only the runtime: loads the kernels that it is sent, and calls them."""

import functools
import io
import pickle
import sys

import ml_dtypes  # noqa: F401  (It teaches NumPy the names bfloat16 and float8.)
import numpy as np

import rowmax_runtime


class _WithLayout(pickle.Pickler):
    """NumPy's own pickles are contiguous and aligned, which would hide the kernels' handling of views."""

    def reducer_override(self, array):
        if type(array) is not np.ndarray:
            return NotImplemented
        layout = (array.shape, array.strides, array.ctypes.data % 64, array.flags.writeable)
        return laid_out, (array.tobytes(), array.dtype, *layout)


def laid_out(data, dtype, shape, strides, misalignment, is_writeable):
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    memory = np.full(sum(map(abs, reaches)) + dtype.itemsize + 64, 0xFF, np.uint8)  # The gaps hold NaN.
    start = -sum(reach for reach in reaches if reach < 0)
    start += (misalignment - memory.ctypes.data - start) % 64
    array = np.ndarray(shape, dtype, memory, start, strides)
    array[...] = np.frombuffer(data, dtype).reshape(shape)
    array.flags.writeable = is_writeable
    return array


def send(stream, message):
    whole = io.BytesIO()
    _WithLayout(whole).dump(message)
    stream.write(whole.getvalue())
    stream.flush()


def serve():
    load = functools.lru_cache(8)(rowmax_runtime.load)
    while sys.stdin.buffer.peek():
        saved, arguments, named = pickle.load(sys.stdin.buffer)
        try:
            send(sys.stdout.buffer, load(saved)(*arguments, **named))
        except rowmax_runtime.RowmaxError as error:
            send(sys.stdout.buffer, error)
