"""What each kind of target provides to the passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from rowmax import tuning
from rowmax.codegen.cpu.backend import CpuBackend
from rowmax.codegen.cuda.hopper.backend import HopperBackend
from rowmax.codegen.cuda.hopper.plan import is_for_wgmma
from rowmax.codegen.cuda.machine import Nvidia
from rowmax.codegen.gpu.backend import GpuBackend
from rowmax.codegen.gpu.machine import Machine
from rowmax.codegen.rocm.machine import Amd
from rowmax.codegen.walk import Walk
from rowmax.expr.nodes import Expr
from rowmax.ir.core import Op
from rowmax.ir.launch import Buffer
from rowmax.ir.value import Value
from rowmax.schedule import Schedule, ScheduleInputs, Tiling, WalkInputs
from rowmax.target import Target


class Backend(Protocol):
    crosses: ClassVar[bool]
    """Whether a step may have `Crossed` products."""

    @property
    def workgroups(self) -> int:
        """How many keep the machine busy."""

    def tiling(self, inputs: WalkInputs) -> Tiling:
        """For a pointwise step. Raises a ValueError that names what the target cannot do."""

    def schedule(self, shape: ScheduleInputs) -> Schedule:
        """The default schedule. Raises a ValueError that names what the target cannot do."""

    def alternatives(self, shape: ScheduleInputs) -> list[Schedule]:
        """The default schedule, and then others that are worth timing, the most promising first."""

    def check(self, shape: ScheduleInputs, schedule: Schedule) -> None:
        """Raise a ValueError unless `schedule` can be lowered."""

    def most_heads(self, shape: ScheduleInputs, tiling: Tiling, rows: Expr) -> Expr:
        """How many key heads, each with so many rows, one decode workgroup can walk together."""

    def scratch_bytes(self, walk: Walk) -> int:
        """The global memory that each workgroup needs for itself."""

    def lower(self, walk: Walk, buffers: Mapping[Value, Buffer]) -> None:
        """Emit one tile's walk at the insertion point."""

    def thread(self) -> Value:
        """The number of this thread in its workgroup, an i64."""

    def finish(self, function: Op, threads: int) -> None:
        """Last touches to a kernel's function, which include its `translation_info`."""


def backend_for(target: Target) -> Backend:
    if target.kind == "cpu":
        return CpuBackend(target)
    return (HopperBackend if target.chip == "sm_90" else GpuBackend)(machine_for(target))


def schedule_for(target: Target, shape: ScheduleInputs) -> Schedule:
    """The one in the tuning file, or else the default."""
    backend = backend_for(target)
    is_tunable = tuning.applies_to(target) and shape.normalizes and shape.most_rows is None
    found = tuning.find(shape, target, backend.check) if is_tunable else None
    return found or backend.schedule(shape)


def derivative_backend(target: Target, shape: ScheduleInputs, chosen: Mapping[str, Any] | None) -> Backend:
    """An attention whose schedule avoids `wgmma` avoids it in its derivatives too. `chosen` is its own."""
    backend = backend_for(target)
    if not isinstance(backend, HopperBackend):
        return backend
    schedule = Schedule.from_data(chosen) if chosen else schedule_for(target, shape)
    return backend if is_for_wgmma(schedule.prefill) else GpuBackend(backend.machine)


def machine_for(target: Target) -> Machine:
    return (Nvidia if target.kind == "cuda" else Amd)(target.chip)
