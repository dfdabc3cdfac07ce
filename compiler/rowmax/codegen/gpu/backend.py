"""A GPU's side of the passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rowmax.codegen.gpu.flash import Workgroup
from rowmax.codegen.gpu.machine import Machine
from rowmax.codegen.gpu.plan import Plan
from rowmax.codegen.gpu.schedule import (
    alternative_schedules,
    best_tiling,
    busy_workgroups,
    check_plan,
    default_schedule,
)
from rowmax.codegen.walk import Walk
from rowmax.expr.nodes import Expr, const
from rowmax.ir import gpu
from rowmax.ir.attributes import Syntax
from rowmax.ir.core import Op
from rowmax.ir.launch import Buffer
from rowmax.ir.value import Value
from rowmax.schedule import Schedule, ScheduleInputs, Tiling, WalkInputs


@dataclass(frozen=True)
class GpuBackend:
    machine: Machine

    crosses: ClassVar[bool] = False

    @property
    def workgroups(self) -> int:
        return busy_workgroups(self.machine)

    def schedule(self, shape: ScheduleInputs) -> Schedule:
        return default_schedule(self.machine, shape)

    def alternatives(self, shape: ScheduleInputs) -> list[Schedule]:
        return alternative_schedules(self.machine, shape)

    def check(self, shape: ScheduleInputs, schedule: Schedule) -> None:
        if min(schedule.workgroups, schedule.split_keys) < 1:
            raise ValueError("a schedule needs that workgroups and split_keys are positive")
        for tiling in (schedule.prefill, schedule.decode):
            check_plan(Plan(self.machine, shape.walk, tiling))

    def tiling(self, inputs: WalkInputs) -> Tiling:
        return best_tiling(self.machine, inputs)

    def most_heads(self, shape: ScheduleInputs, tiling: Tiling, rows: Expr) -> Expr:
        return const(1)

    def scratch_bytes(self, walk: Walk) -> int:
        return 0

    def lower(self, walk: Walk, buffers: Mapping[Value, Buffer]) -> None:
        Workgroup(walk, Plan(self.machine, walk.inputs, walk.tiling), buffers).run()

    def thread(self) -> Value:
        return gpu.thread_id().to("int64")

    def finish(self, function: Op, threads: int) -> None:
        attributes = ", ".join(
            f'"{key}" = "{value}"' for key, value in self.machine.annotate(function).items()
        )
        info = (
            f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1] "
            f"subgroup_size = {self.machine.lanes}, {{llvm_func_attrs = {{{attributes}}}}}"
        )
        function.set("translation_info", Syntax(f"#iree_codegen.translation_info<{info}>"))
        gpu.settle_pointers(function, self.machine.private_space)
