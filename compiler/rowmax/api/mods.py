"""Tracing the mods of an attention."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from rowmax.descriptions.variant import BATCH, HEAD, KV_IDX, Q_IDX, Mods
from rowmax.errors import ArgumentTypeError
from rowmax.expr.nodes import Kind
from rowmax.expr.variables import SCORE
from rowmax.trace.tracer import Tables, trace

Mod = Callable[..., Any]

_INDICES = (BATCH, HEAD, Q_IDX, KV_IDX)


class TracedMods(NamedTuple):
    mods: Mods
    tables: Tables
    words: tuple[int, ...]
    """The numbers that they read when the kernel runs."""

    def _rowmax_options(self) -> Hashable:
        return self.mods, self.words

    def _rowmax_arrays(self) -> list[Any]:
        return self.tables.sources


def trace_mods(
    score_mod: Mod | None, mask_mod: Mod | None, *, numbers_are_inputs: bool = False
) -> TracedMods:
    for name, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if mod is not None and not callable(mod):
            raise ArgumentTypeError(f"{name} is a {type(mod).__name__}, not a function")
    for is_last in (False, True):
        tables = Tables(numbers_are_inputs)
        score = (
            None if score_mod is None else trace(score_mod, (SCORE, *_INDICES), Kind.F32, tables, "score_mod")
        )
        keep = None if mask_mod is None else trace(mask_mod, _INDICES, Kind.BOOL, tables, "mask_mod")
        if is_last or tables.is_settled():
            break
    return TracedMods(Mods(score, keep, tables.slots, len(tables.words)), tables, tables.words)


def with_traced_mods(options: dict[str, Any]) -> dict[str, Any]:
    """The options of one call, with both mods traced into `score_mod`."""
    score_mod, mask_mod = options.get("score_mod"), options.get("mask_mod")
    if score_mod is None and mask_mod is None:
        return options
    return {
        **options,
        "score_mod": trace_mods(score_mod, mask_mod, numbers_are_inputs=True),
        "mask_mod": None,
    }
