"""What each kind of target provides to the passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from rowmax.codegen.cpu.backend import CpuBackend
from rowmax.codegen.keyloop import KeyLoop
from rowmax.ir.core import Op
from rowmax.ir.launch import Buffer
from rowmax.ir.value import Value
from rowmax.schedule import Schedule, Shape
from rowmax.target import Target


class Backend(Protocol):
    def schedule(self, shape: Shape) -> Schedule:
        """The default schedule. Raises a ValueError that names what the target cannot do."""

    def check(self, shape: Shape, schedule: Schedule) -> None:
        """Raise a ValueError unless `schedule` can be lowered."""

    def lower(self, loop: KeyLoop, buffers: Mapping[Value, Buffer]) -> None:
        """Emit one workgroup's work at the insertion point."""

    def thread(self) -> Value:
        """The number of this thread in its workgroup, an i64."""

    def finish(self, function: Op, threads: int) -> None:
        """Last touches to a kernel's function, which include its `translation_info`."""


def backend_for(target: Target) -> Backend:
    if target.kind != "cpu":
        raise ValueError(f"there is no back end for {target.kind}")
    return CpuBackend(target)
