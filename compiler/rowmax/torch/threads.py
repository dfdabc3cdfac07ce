"""Kernels that run on torch's own threads.

After each parallel op torch's OpenMP workers spin for milliseconds, and would take the cores from any
other pool. So our workgroups run on those very workers, which are awake and start at once. Where that
cannot be done, as many of IREE's workers run them.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from collections.abc import Iterable

import torch

from rowmax.api.compile import attention_kernel
from rowmax.builders.variant import Mods
from rowmax.spec import AttentionSpec
from rowmax.target import Target
from rowmax_runtime.devices import MAX_THREADS
from rowmax_runtime.direct import DirectEntry, Plan
from rowmax_runtime.kernel import load_direct
from rowmax_runtime.team import LEAST_COST, Team


def _find_parallel() -> int | None:
    """The address of GOMP_parallel in the OpenMP runtime that torch is linked to, whatever its name."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return None
    if "ATen parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


_parallel = _find_parallel()
_team = functools.cache(Team)


@functools.lru_cache(maxsize=256)
def entry_for(spec: AttentionSpec, mods: Mods) -> DirectEntry:
    return load_direct(attention_kernel(spec, mods, Target.parse("cpu")).to_bytes())


def launch(entry: DirectEntry, plan: Plan, addresses: Iterable[int]) -> None:
    """Run a kernel on at most `torch.get_num_threads()` threads."""
    if plan.cost <= LEAST_COST or (count := torch.get_num_threads()) == 1:
        entry.launch(plan, addresses, 1)
    elif _parallel is not None:
        entry.launch(plan, addresses, _team(_parallel, count))
    else:
        entry.launch(plan, addresses, plan.threads or min(count, MAX_THREADS))
