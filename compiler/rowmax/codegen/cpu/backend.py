"""The CPU's side of the passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rowmax.codegen.cpu.attention import schedule as schedules
from rowmax.codegen.cpu.attention.decode import Decode
from rowmax.codegen.cpu.attention.decode_schedule import most_heads
from rowmax.codegen.cpu.attention.instructions import ARM_BF16, X86_BF16, words_of
from rowmax.codegen.cpu.attention.pointwise import Pointwise
from rowmax.codegen.cpu.attention.prefill import Prefill
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.steps import PointwiseStep
from rowmax.codegen.walk import Walk
from rowmax.expr.nodes import Expr
from rowmax.ir import tensors
from rowmax.ir.core import Op
from rowmax.ir.executable import NO_PIPELINE
from rowmax.ir.launch import Buffer
from rowmax.ir.value import Value, as_value
from rowmax.schedule import Schedule, ScheduleInputs, Tiling, WalkInputs
from rowmax.target import Target, host_cores


@dataclass(frozen=True)
class CpuBackend:
    target: Target

    crosses: ClassVar[bool] = True

    @property
    def has_bf16_dot(self) -> bool:
        return not self.target.features.isdisjoint((X86_BF16, ARM_BF16))

    @property
    def _cores(self) -> int | None:
        return host_cores() if self.target.name == "cpu" else None

    @property
    def workgroups(self) -> int:
        return schedules.busy_workgroups(self._cores)

    def schedule(self, shape: ScheduleInputs) -> Schedule:
        return schedules.default_schedule(
            shape, self.target.lanes, self.target.registers, self._cores, self.has_bf16_dot
        )

    def alternatives(self, shape: ScheduleInputs) -> list[Schedule]:
        """The default schedule, and then others that are worth timing."""
        return schedules.alternatives(shape, self.schedule(shape), self.target.registers)

    def check(self, shape: ScheduleInputs, schedule: Schedule) -> None:
        schedules.check_schedule(shape, schedule)

    def tiling(self, inputs: WalkInputs) -> Tiling:
        return schedules.pointwise_tiling(inputs, self.target.lanes, self.target.registers)

    def most_heads(self, shape: ScheduleInputs, tiling: Tiling, rows: Expr) -> Expr:
        return most_heads(shape, tiling, rows)

    def scratch_bytes(self, walk: Walk) -> int:
        return 0

    def lower(self, walk: Walk, buffers: Mapping[Value, Buffer]) -> None:
        step, emit = walk.step, KernelEmitter(buffers)
        if isinstance(step, PointwiseStep):
            Pointwise(walk, step, emit).run()
        elif walk.name == "decode":
            Decode(walk, step, emit).run()
        else:
            Prefill(walk, step, emit, words_of(walk.tiling, self.target.features)).run()

    def thread(self) -> Value:
        return as_value(0)

    def finish(self, function: Op, threads: int) -> None:
        function.set("translation_info", NO_PIPELINE)
        # LLVM allocates a stack array once, and at a fixed place, only if it is in the entry block.
        first = function.body.ops[0]
        for array in function.find("llvm.alloca"):
            (length,) = array.operands
            with first.before():
                array.set_operand(0, as_value(tensors.known(length) or 1))
            array.move_before(first)
