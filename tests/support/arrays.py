"""Inputs, and comparing results with the reference."""

import ctypes
import mmap

import ml_dtypes  # noqa: F401  (It teaches NumPy the names bfloat16 and float8.)
import numpy as np

TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
"""Absolute plus relative, against float64, on unit-normal inputs. A copy, which code cannot loosen."""
LOWEST = np.finfo(np.float32).min


def normal(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return (np.clip(values * 32, -127, 127) if dtype == "int8" else values).astype(dtype)


def qkv(
    batch, kv_heads, queries, keys, dtype="float32", *, group=2, depth=32, width=24, kv_dtype=None, seed=0
):
    """The defaults are the same for most tests, so that they share kernels."""
    return (
        normal((batch, kv_heads * group, queries, depth), dtype, seed),
        normal((batch, kv_heads, keys, depth), kv_dtype or dtype, seed + 1),
        normal((batch, kv_heads, keys, width), kv_dtype or dtype, seed + 2),
    )


def coin(shape, chance=0.7, seed=3):
    return np.random.default_rng(seed).random(shape) < chance


def assert_close(actual, expected, dtype=None):
    """Compare an output, or (output, log-sum-exp). NaN and infinities must be in the same places."""
    if isinstance(expected, tuple):
        assert actual[1].dtype == np.float32
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, dtype or actual[0].dtype.name)
        return
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[dtype or actual.dtype.name]
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance)


def assert_same(actual, expected):
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours.astype(np.float64), theirs.astype(np.float64), strict=True)


def unaligned(array):
    """A copy that starts at an odd address."""
    memory = np.empty(array.nbytes + 2, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, offset=1 + memory.ctypes.data % 2)
    copy[...] = array
    return copy


def forbid(part):
    """Make the whole pages of a contiguous part of a `guarded` array unreadable."""
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    start = part.ctypes.data + -part.ctypes.data % mmap.PAGESIZE
    size = (part.ctypes.data + part.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    assert part.flags.c_contiguous and size > 0 and protect(start, size, 0) == 0


def guarded(array, side="after"):
    """A copy that touches an unreadable page on one side, so that straying by one byte crashes."""
    array, page = np.asarray(array), mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    forbid(memory[:page])
    forbid(memory[page + size :])
    start = page + size - array.nbytes if side == "after" else page
    copy = np.ndarray(array.shape, array.dtype, memory, offset=start)
    copy[...] = array
    return copy


def sparse(shape, dtype):
    """Zeros that take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, flags=flags), dtype).reshape(shape)
