"""A module and its context: parsing, printing, verifying, and running IREE's own passes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir, passmanager

from rowmax.errors import LoweringError
from rowmax.ir import interrupts
from rowmax.ir.attributes import Syntax
from rowmax.ir.core import Op, place_of

FUNCTIONS = ("func.func", "util.func")


class Module(Op):
    """The top-level op. Open one with `new_module` or `parse_module`."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._owner = module

    @property
    def functions(self) -> list[Op]:
        """The host functions that have a body."""
        return [op for op in self.body.ops if op.name in FUNCTIONS and op.blocks]

    def function(self, symbol: Syntax) -> Op | None:
        """The one with a body that a symbol refers to."""
        name = symbol.text.removeprefix("@").strip('"')
        return next((op for op in self.functions if op.get("sym_name") == name), None)

    def text(self, *, generic: bool = False, locations: bool = False) -> str:
        return str(self.raw.get_asm(print_generic_op_form=generic, enable_debug_info=locations))

    def verify(self) -> None:
        with diagnostics():
            self.raw.verify()

    def unique_name(self, wanted: str) -> str:
        """`wanted`, numbered if a symbol has that name already."""
        taken = {op.get("sym_name") for op in self.body.ops}
        names = (wanted, *(f"{wanted}_{number}" for number in range(1, len(taken) + 1)))
        return next(name for name in names if name not in taken)


def run_native(op: Op, pipeline: str) -> None:
    """Run IREE's or MLIR's passes, given as a textual pipeline, on `op`."""
    with diagnostics():
        try:
            manager = passmanager.PassManager.parse(f"{op.name}({pipeline})")
        except ValueError as error:
            raise LoweringError(str(error).strip()) from None
        manager.run(op.raw)


def insert_text(text: str) -> None:
    """Add the top-level ops of `text` at the insertion point."""
    parsed = parse_beside(text)
    for op in parsed.body.ops:
        op.copy([])


def parse_beside(text: str) -> Module:
    """A module in the context of the one that is open, so that ops can move between them."""
    return Module(ir.Module.parse(text))


def same_text(first: Op, second: Op) -> bool:
    texts = (op.raw.get_asm(use_local_scope=True, assume_verified=True) for op in (first, second))
    return len(set(texts)) == 1


def implicitly_nested(element: str) -> str:
    """An element of a module's pipeline, nested in the op that its pass is restricted to, if any."""
    with context():
        try:
            passmanager.PassManager.parse(f"builtin.module({element})")
        except ValueError as error:
            if anchor := re.search(r"restricted to '([\w.]+)'", str(error)):
                return implicitly_nested(f"{anchor[1]}({element})")
            reason = str(error).strip().partition("\n")[0]
            raise LoweringError(re.sub(r"^(.*error|<Pass-Options-Parser>): ", "", reason)) from None
    return element


@contextlib.contextmanager
def diagnostics() -> Iterator[None]:
    """Turn MLIR's diagnostics into our error."""
    try:
        yield
    except ir.MLIRError as error:
        lines = [line for found in error.error_diagnostics for line in _describe(found, "error")]
        raise LoweringError("\n".join(lines) or str(error)) from None


def _describe(diagnostic: Any, severity: str) -> Iterator[str]:
    """A diagnostic and its notes, as compilers print them. The dump of the whole op is left out."""
    if not diagnostic.message.startswith("see current operation"):
        yield f"{place_of(diagnostic.location)}{severity}: {diagnostic.message}"
    for note in diagnostic.notes:
        yield from _describe(note, "note")


@contextlib.contextmanager
def context() -> Iterator[None]:
    with interrupts.kept(), ir.Context() as current, ir.Location.unknown():
        current.allow_unregistered_dialects = True  # The rowmax.* ops.
        current.enable_multithreading(False)
        yield


@contextlib.contextmanager
def new_module() -> Iterator[Module]:
    """An empty module, which receives the ops made in this context."""
    with context():
        module = Module(ir.Module.create())
        with module.body.build():
            yield module


@contextlib.contextmanager
def parse_module(text: str, name: str = "<input>") -> Iterator[Module]:
    """The module in `text`. Diagnostics give `name` as its file."""
    with context():
        try:
            with diagnostics():
                module = ir.Module.parse(text)
            yield Module(module)
        except LoweringError as error:
            raise LoweringError(named(str(error), name)) from None


def named(diagnostic: str, name: str) -> str:
    """With `name` for the file of parsed text, which the bindings call "-"."""
    placed = re.sub(r"^(?=error: )", "-:0:0: ", diagnostic)
    return re.sub(r'(?<!\S)-:(?=\d)|"-":', lambda _: f"{name}:", placed)
