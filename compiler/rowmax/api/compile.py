"""Compiling ahead of a call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rowmax.builders import attention, variant
from rowmax.builders.variant import Mods
from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.ir.screen import screen
from rowmax.kernel import Kernel, from_builder, from_text
from rowmax.passes.tile import SCHEDULE
from rowmax.schedule import Schedule
from rowmax.spec import AttentionSpec
from rowmax.target import Target
from rowmax.trace.expr import Kind
from rowmax.trace.tracer import Tables, trace
from rowmax.trace.variables import SCORE

Mod = Callable[..., Any]


def compile(spec: AttentionSpec | str | os.PathLike[str], target: str = "cpu") -> Kernel:
    """Compile a spec, MLIR text, or the path of an .mlir file."""
    machine = Target.parse(target)
    if isinstance(spec, AttentionSpec):
        mods, tables = trace_mods(spec.score_mod, spec.mask_mod)
        return attention_kernel(spec, mods, machine, tables=tables)
    if isinstance(spec, str) and ("\n" in spec or "{" in spec) and not spec.endswith(".mlir"):
        text, name = spec, "<input>"
    elif isinstance(spec, str | os.PathLike):
        text, name = read_mlir(spec), os.fspath(spec)
    else:
        raise ArgumentTypeError(
            f"cannot compile a {type(spec).__name__}; give an AttentionSpec, MLIR or its path"
        )
    screen(text, name)
    return Kernel(from_text(text, name), machine)


def read_mlir(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {os.fspath(path)}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{os.fspath(path)} is not MLIR text in UTF-8") from None
    except ValueError as error:
        raise ArgumentError(f"cannot read {os.fspath(path)!r}: {error}") from None


def trace_mods(score_mod: Mod | None, mask_mod: Mod | None) -> tuple[Mods, Tables]:
    """The mods as expressions, and their tables."""
    tables, indices = Tables(), (variant.BATCH, variant.HEAD, variant.QUERY, variant.KEY)
    for name, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if mod is not None and not callable(mod):
            raise ArgumentTypeError(f"{name} is a {type(mod).__name__}, not a function")
    score = None if score_mod is None else trace(score_mod, (SCORE, *indices), Kind.F32, tables, "score_mod")
    keep = None if mask_mod is None else trace(mask_mod, indices, Kind.BOOL, tables, "mask_mod")
    return Mods(score, keep, tuple(tables.slots)), tables


def attention_kernel(
    spec: AttentionSpec,
    mods: Mods,
    target: Target,
    *,
    tables: Mapping[str, np.ndarray] | None = None,
    schedule: Schedule | None = None,
) -> Kernel:
    attributes = {} if schedule is None else {SCHEDULE: schedule.to_data()}
    return Kernel(from_builder(lambda: attention.build(spec, mods, attributes)), target, tables)
