"""The direct function as machine code, which is called with none of IREE in between.

It takes three arrays of int64: the `Words` of its session; the address of each tensor; and the direct
function's table, whose addresses it ignores, followed by the dynamic sizes. It returns its status too.
"""

import ctypes
import enum
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rowmax_runtime import devices, memory
from rowmax_runtime.arrays import address_of
from rowmax_runtime.bindings import rt
from rowmax_runtime.team import Team

LOCATE = "__locate"
"""The module's function that takes an unused buffer and an address, and writes the code's address there."""
DONE, REFUSED = 0, -1
IS_CALLABLE = os.name == "posix"  # Windows passes arguments in other registers.
BRIEF_COST = 1 << 19 if getattr(sys, "_is_gil_enabled", lambda: True)() else 0
"""In the units of a plan. A call below it takes some microseconds, and may keep the interpreter's lock."""

# A call that needs more is long enough for IREE's own cost not to matter, and IREE frees what it takes.
_MOST_SCRATCH_BYTES = 1 << 20
_BRIEF_SCRATCH_BYTES = 1 << 15
_Function, _LockedFunction = ctypes.CFUNCTYPE(None), ctypes.PYFUNCTYPE(ctypes.c_int64)


class Words(enum.IntEnum):
    STATUS = 0
    """`DONE`; `REFUSED` if an assertion failed; or else the bytes of scratch that it needs and lacks."""
    PARALLEL = 1
    TEAM_SIZE = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4


class Session(devices.CpuSession):
    """One whose `context.invoke` is that code, so that its calls take turns and stop like any other."""

    def __init__(self, program: devices.Program, team: Team | None) -> None:
        super().__init__(program, LOCATE, 1, team.size if team else 1)
        found, inputs = np.zeros(1, np.uint64), rt.VmVariantList(2)
        inputs.push_ref(self.placeholder())
        inputs.push_int(address_of(found))
        self.context.invoke(self.function, inputs, rt.VmVariantList(1))
        self.address = int(found[0])
        # IREE's context keeps the code loaded.
        self.context = types.SimpleNamespace(invoke=_Function(self.address), owner=self.context)
        self.function = (ctypes.c_int64 * len(Words))(DONE, *team or ())
        self.words = memoryview(self.function).cast("B").cast("q")

    def make_room(self) -> bool:
        """After a call that was not `DONE`. False if it is left to IREE, which also explains a failure."""
        needed = self.words[Words.STATUS]
        if not 0 < needed <= _MOST_SCRATCH_BYTES:
            return False
        self.reserve(needed)
        return True

    def reserve(self, size: int) -> None:
        self.scratch = memory.aligned_empty((size,), np.dtype(np.uint8))
        self.words[Words.SCRATCH], self.words[Words.SCRATCH_BYTES] = address_of(self.scratch), size


class Brief(NamedTuple):
    """The code, for calls that keep the interpreter's lock. They cannot overlap, so all threads share one."""

    function: Callable[[Any, bytes, bytes], int]
    words: Any
    session: Session
    """No other call may use it, since Ctrl-C during that one would stop these too."""

    @staticmethod
    def of(session: Session) -> "Brief":
        session.reserve(_BRIEF_SCRATCH_BYTES)
        return Brief(_LockedFunction(session.address), session.function, session)
