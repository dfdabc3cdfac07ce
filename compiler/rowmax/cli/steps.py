"""Pass flags and textual pipelines, as a list of steps in which our passes and IREE's are mixed."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass

from rowmax.errors import ArgumentError, LoweringError
from rowmax.ir.module import Module, implicitly_nested, run_native
from rowmax.passes.pipeline import PASSES, Pipeline
from rowmax.target import Target


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[Module], None]


def from_flag(flag: str, target: str) -> list[Step]:
    """The steps of `--name` or `--name="option=value ..."`."""
    name, _, options = flag.lstrip("-").partition("=")
    if not re.fullmatch(r"[\w-]+", name):
        raise ArgumentError(f"{flag} is neither an option nor a pass")
    if options.startswith("{") and options.endswith("}"):
        options = options[1:-1]
    return _steps(f"{name}{{{options}}}" if options else name, target)


def from_pipeline(pipeline: str, target: str) -> list[Step]:
    """The steps of `builtin.module(pass, pass{option=value}, func.func(pass), ...)`."""
    anchored = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", pipeline, re.DOTALL)
    if not anchored:
        raise ArgumentError(f"--pass-pipeline is {pipeline!r}; it must have the form 'builtin.module(...)'")
    return [step for element in _elements(anchored[1]) for step in _steps(element, target)]


def _elements(pipeline: str) -> list[str]:
    """Split at the commas that are outside all brackets and quotes."""
    elements, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", pipeline, re.DOTALL):
        depth += (token in ("(", "{")) - (token in (")", "}"))
        if depth < 0:
            break
        if token == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += token
    if depth:
        raise ArgumentError("the brackets of --pass-pipeline do not match")
    return [element.strip() for element in elements if element.strip()]


def _steps(element: str, target: str) -> list[Step]:
    name, _, options = (part.strip() for part in element.removesuffix("}").partition("{"))
    if name not in PASSES:
        return [_native(name, element)]
    for option in options.split():
        key, _, value = option.partition("=")
        if key != "target":
            raise ArgumentError(f"{name} has no option {key!r}; its one option is target=")
        target = value.strip("\"'")
    machine = Target.parse(target)
    chosen = PASSES[name](machine)
    if not isinstance(chosen, Pipeline):
        return [Step(name, chosen.run)]
    names = {type(make(machine)): flag for flag, make in PASSES.items()}
    return [Step(names.get(type(inner), type(inner).__name__), inner.run) for inner in chosen.passes]


def _native(name: str, element: str) -> Step:
    try:
        nested = implicitly_nested(element)
    except LoweringError as error:
        unknown = re.match(r"'(.*)' does not refer to a registered pass", str(error))
        if not unknown:
            raise ArgumentError(f"{name}: {error}") from None
        if unknown[1] in PASSES:
            raise ArgumentError(
                f"{unknown[1]} runs on the module; put it directly in builtin.module(...)"
            ) from None
        close = difflib.get_close_matches(unknown[1], PASSES, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}?" if close else "see --help"
        raise ArgumentError(f"{unknown[1]} is neither an option nor a pass; {hint}") from None

    def run(module: Module) -> None:
        try:
            run_native(module, nested)
        except LoweringError as error:
            # A pass on any kind of function names no op to nest in. This error comes before it has run.
            if "unable to schedule pass" not in str(error) or "(" in name:
                raise
            for function in module.functions:
                run_native(function, nested)

    return Step(element, run)
