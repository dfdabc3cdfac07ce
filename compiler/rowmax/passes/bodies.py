"""Keeps a kernel's inner functions out of a module while IREE compiles its host program.

Some sixty of those passes visit every op of the module, though they change no such function. Variants that
differ only inside their kernels are also the same module then, which is compiled once.
"""

from __future__ import annotations

from rowmax.ir.core import Op, create
from rowmax.ir.module import Module


def set_aside(module: Module) -> list[Op] | None:
    """Leave only declarations of them. None unless there is one executable, since IREE merges equal ones."""
    executables = [op for op in module.body.ops if op.name == "stream.executable"]
    if len(executables) != 1:
        return None
    private = _private(executables[0])
    for op in private:
        with op.before():
            if op.name == "func.func":
                create(op.name, attributes=op.attributes, regions=1)
            else:
                op.copy([])
        op.detach()
    return private


def put_back(module: Module, private: list[Op]) -> None:
    """Into the module as IREE has left it, once it has made its `hal.executable`."""
    (executable,) = (op for op in module.body.ops if op.name == "hal.executable")
    for op in _private(executable):
        op.erase()
    with executable.find("builtin.module")[0].body.build(at_start=True):
        for op in private:
            op.attach()


def _private(executable: Op) -> list[Op]:
    kernels = next(
        op for op in executable.body.ops if op.name in ("builtin.module", "hal.executable.variant")
    )
    if kernels.name != "builtin.module":
        return _private(kernels)
    return [op for op in kernels.body.ops if op.get("sym_visibility") == "private"]
