"""From a description to IR that IREE can compile. Only a kernel that is not cached imports this."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from rowmax import toolchain
from rowmax.builders.signature import entry
from rowmax.descriptions.base import Description, Mlir
from rowmax.errors import CompileError
from rowmax.ir.module import Module, named, new_module, parse_beside, parse_module, run_native
from rowmax.ir.screen import as_text, screened
from rowmax.passes import bodies
from rowmax.passes.entries import publish_signature
from rowmax.passes.launch_plan import launch_plan
from rowmax.passes.native import add_native_entry
from rowmax.passes.pipeline import STAGES, Pipeline
from rowmax.report import Report, report_for
from rowmax.spec import one_of
from rowmax.target import Target
from rowmax_runtime import container


@contextlib.contextmanager
def opened(what: Description | Mlir, target: Target, stage: str = STAGES[0]) -> Iterator[Module]:
    """A fresh module, after the passes up to a stage."""
    one_of(stage, "stage", STAGES)
    with _source(what, target) as module:
        Pipeline(target, until=stage).run(module)
        yield module


@contextlib.contextmanager
def _source(what: Description | Mlir, target: Target) -> Iterator[Module]:
    if isinstance(what, Mlir):
        with screened(as_text(what.source, what.name), what.name) as module:
            yield module
        return
    with new_module() as module:
        with entry(what.declare()) as call:
            call.results += what.build(target, call.arguments)
        yield module


@contextlib.contextmanager
def _finished(what: Description | Mlir, target: Target) -> Iterator[tuple[Module, dict[str, Any]]]:
    with _source(what, target) as module:
        Pipeline(target, joins_team=True).run(module)
        signature = publish_signature(module)
        if signature["direct"] and target.arch == "x86_64":
            signature["joins_team"] = True
            signature["native"] = add_native_entry(module, signature)
        yield module, signature


def lowered(what: Description | Mlir, target: Target) -> tuple[str, dict[str, Any]]:
    """The text for iree-compile, and the signature for the runtime."""
    with _finished(what, target) as (module, signature):
        return module.text(), signature


def compiled(what: Description | Mlir, target: Target) -> bytes:
    """The saved kernel. A GPU's is finished from the very host program that its launch plan is read from."""
    with _finished(what, target) as (module, signature):
        # The diagnostic for a user's module must point into the text that `_blame` reads.
        private = bodies.set_aside(module) if signature.get("native") and not isinstance(what, Mlir) else None
        if private:
            module = parse_beside(toolchain.compile_host(module.text(), target))
            bodies.put_back(module, private)
        text = module.text()
    try:
        if target.kind == "cpu":
            return toolchain.build(
                text, target, signature, extra_flags=toolchain.FROM_SOURCES if private else ()
            )
        program = intermediates(text, target)["hal.mlir"]
    except CompileError as error:
        if isinstance(what, Mlir):
            raise CompileError(_blame(what, target, str(error)) + str(error)) from None
        raise
    held = container.unseal(toolchain.build(program, target, signature, extra_flags=toolchain.FROM_HAL))
    return dataclasses.replace(held, plan=launch_plan(program, bytes(held.vmfb), signature)).sealed()


def _blame(what: Mlir, target: Target, diagnostic: str) -> str:
    """A line that names the user's op. iree-compile's own diagnostic points into the lowered text."""
    failed = re.search(r"<stdin>(:\d+:\d+: )error: ", diagnostic)
    if not failed:
        return ""
    with _finished(what, target) as (module, _), parse_module(module.text()) as printed:
        pairs = zip(module.find(), printed.find(), strict=False)
        op = next((op for op, copy in pairs if copy.place == f"-{failed[1]}"), None)
        return "" if op is None else named(f"{op.error('cannot be compiled by IREE')}\n", what.name)


def intermediates(text: str, target: Target) -> dict[str, str]:
    return toolchain.dump_module(text, target, extra_flags=() if target.kind == "cpu" else toolchain.IN_ORDER)


def text_at(what: Description | Mlir, target: Target, stage: str) -> str:
    """This needs none of the later stages to succeed."""
    with opened(what, target, stage) as module:
        run_native(module, "cse")
        return module.text()


def report(what: Description | Mlir, target: Target, assembly: str) -> Report:
    with opened(what, target, "tiled") as module:
        return report_for(target, module, assembly)


def built(build: Callable[[], object]) -> Mlir:
    """The module of the ops that `build` emits."""
    with new_module() as module:
        build()
        return Mlir(module.text())
