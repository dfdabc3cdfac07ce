"""`--rowmax-decompose`: the steps of each tile's walk in the target's own instructions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rowmax.codegen.backend import Backend, backend_for
from rowmax.ir import tiles
from rowmax.ir.attention import ONLINE_ATTENTION
from rowmax.ir.core import Op, erase_unused, users
from rowmax.ir.derivatives import PULLBACK, PUSHFORWARD, WEIGHTS
from rowmax.ir.emit import SCANS
from rowmax.ir.launch import LAUNCH, THREAD, Buffer, add_scratch
from rowmax.ir.module import Module, run_native
from rowmax.passes.guard import add_guards
from rowmax.passes.outline import outline
from rowmax.passes.packing import pack_buffers
from rowmax.passes.readers.walk import STEPS, WalkReader
from rowmax.passes.tile import TARGET
from rowmax.target import Target

_PURE = frozenset({"arith", "math", "tensor", "linalg.fill", tiles.LOAD, *SCANS.values()})


@dataclass(frozen=True)
class Decompose:
    """Lower tiled attention to vector or matrix instructions, and make each launch an IREE executable."""

    target: Target

    def run(self, module: Module) -> None:
        if module.get(TARGET, self.target.name) != self.target.name:
            raise module.error(
                f"was tiled for {module.get(TARGET)}, so it cannot be decomposed for {self.target}"
            )
        for op in module.find(ONLINE_ATTENTION):
            if not op.get("rowmax.tile"):
                raise op.error("must be tiled first: run --rowmax-tile")
        for op in module.find(PULLBACK, PUSHFORWARD, WEIGHTS):
            raise op.error("must be derived first: run --rowmax-differentiate")
        if self.target.kind != "cpu":
            add_guards(module)
        launches = module.find(LAUNCH)
        for launch in launches:
            backend = backend_for(self.target)
            for step in launch.find(*STEPS):
                launch = _lower_walk(launch, step, backend)
            _lower_scalar_ops(launch, backend)
        for function in module.functions:
            for copy in pack_buffers(function, self.target):
                _lower_scalar_ops(copy, backend_for(self.target))
        if launches:
            outline(module, self.target)
            run_native(module, "cse")


def _lower_walk(launch: Op, step: Op, backend: Backend) -> Op:
    """Gives the launch, or the one that has taken its place."""
    reader = WalkReader(launch, step)
    walk = reader.walk()
    if size := backend.scratch_bytes(walk):
        launch, scratch = add_scratch(launch, size)
        walk = replace(walk, scratch=scratch)
    with reader.ops[0].before():
        backend.lower(walk, reader.buffers)
    for op in reversed(reader.ops):
        op.erase()
    erase_unused(launch, _PURE)
    return launch


def _lower_scalar_ops(launch: Op, backend: Backend) -> None:
    for op in launch.find("tensor.extract", THREAD):
        with op.before():
            if op.name == THREAD:
                op.replace(backend.thread())
                continue
            source, *indices = op.operands
            element = Buffer.of(source).at(*indices).load()
            if (
                element.dtype != source.dtype
            ):  # A narrow float, which is loaded as the f32 that its users want.
                for user in users(op.result):
                    if user.name == "arith.extf":
                        user.replace(element.to(user.result.dtype))
            op.replace(element.to(source.dtype))
