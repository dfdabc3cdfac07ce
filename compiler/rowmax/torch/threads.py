"""Sharing the cores with torch.

After each parallel op torch's OpenMP workers spin for milliseconds, and would halve the speed of ours.
So a short call stays on the calling thread, and during a long one torch's workers are put to sleep.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable

import torch

from rowmax_runtime.devices import MAX_THREADS
from rowmax_runtime.direct import DirectEntry, Plan

# Waking our workers and then torch's takes about as long as this much of a plan's cost.
_INLINE_COST = 8 << 20
_Semaphore = ctypes.c_int64 * 8  # Room for a sem_t on every Linux.


def _find_openmp() -> ctypes.CDLL | None:
    """The OpenMP runtime and the C library that torch is linked to, whatever their files are called."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    library = ctypes.CDLL(torch._C.__file__)
    needed = ("GOMP_parallel_start", "GOMP_parallel_end", "sem_init", "sem_wait", "sem_post")
    return library if all(hasattr(library, name) for name in needed) else None


_openmp = _find_openmp()


def launch(entry: DirectEntry, plan: Plan, addresses: Iterable[int]) -> None:
    """Run a kernel on at most `torch.get_num_threads()` threads."""
    if plan.cost <= _INLINE_COST or (threads := torch.get_num_threads()) == 1:
        return entry.launch(plan, addresses, 1)
    if _openmp is None:
        return entry.launch(plan, addresses, min(threads, MAX_THREADS))
    # A parallel region in which each of torch's workers only waits. The caller's share is the kernel.
    semaphore = _Semaphore()
    _openmp.sem_init(semaphore, 0, 0)
    try:
        _openmp.GOMP_parallel_start(_openmp.sem_wait, semaphore, threads)
        entry.launch(plan, addresses, min(threads, MAX_THREADS))
    finally:
        # One expression of C calls, so that a KeyboardInterrupt cannot leave the region open.
        [*map(_openmp.sem_post, [semaphore] * (threads - 1)), *map(_openmp.GOMP_parallel_end, [None])]
