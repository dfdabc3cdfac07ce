"""Linux's calls for memory, where Python's own do not serve."""

import ctypes
import functools
import mmap
import os
from typing import Any

_CLOSE_ON_EXEC = 1
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_HUGE_PAGES = 14  # MADV_HUGEPAGE
MAPPED_BYTES = range(128 << 10, (32 << 20) - (64 << 10))
"""glibc first maps each block from the lower size on, and never raises that threshold past the higher."""


def map_pages(size: int, kind: int, descriptor: int = -1) -> int:
    """The address of a new mapping that can be read and written."""
    return _call("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, kind, descriptor, 0)


def unmap_pages(address: int, size: int) -> None:
    _call("munmap", address, size)


def move_pages(address: int, size: int, destination: int) -> None:
    """Put a mapping in place of another, in one step."""
    _call("mremap", address, size, size, _MOVE_TO_ADDRESS, destination)


def memory_file() -> int:
    """The descriptor of a new file in memory. conda's `os` lacks memfd_create."""
    name = ctypes.create_string_buffer(b"rowmax")
    return _call("memfd_create", ctypes.addressof(name), _CLOSE_ON_EXEC)


def allocate_and_free(size: int) -> None:
    _function("free")(ctypes.c_ssize_t(_function("malloc")(ctypes.c_size_t(size))))


def ask_for_huge_pages(address: int, size: int) -> None:
    """For the whole pages in a range. A system that has none declines, which does no harm."""
    skipped = -address % mmap.PAGESIZE
    whole = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _function("madvise")(*map(ctypes.c_ssize_t, (address + skipped, whole, _HUGE_PAGES)))


def _call(name: str, *words: int) -> int:
    if (result := _function(name)(*map(ctypes.c_ssize_t, words))) == -1:
        raise OSError(code := ctypes.get_errno(), f"{name} failed: {os.strerror(code)}")
    return int(result)


@functools.cache
def _function(name: str) -> Any:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_ssize_t if name in ("mmap", "mremap", "malloc") else ctypes.c_int
    return function
