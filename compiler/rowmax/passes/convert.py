"""`--rowmax-convert-to-online-attention`: IREE's conversion, with an epilogue that is right for empty rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rowmax.builders.variant import normalised
from rowmax.ir import tensors
from rowmax.ir.attention import ATTENTION, FINISH, ONLINE_ATTENTION
from rowmax.ir.core import Op, erase_unused, users
from rowmax.ir.emit import Emitter
from rowmax.ir.module import Module, run_native
from rowmax.ir.read import Reader
from rowmax.ir.value import Value
from rowmax.trace import expr as ex
from rowmax.trace.expr import Expr
from rowmax.trace.variables import ACC, PEAK, TOTAL

CONVERTED = "rowmax.natural_max"
"""Marks an op whose maximum is in the units of the scores. IREE's own is times log2(e)."""


@dataclass(frozen=True)
class ConvertToOnlineAttention:
    """Rewrite attention as online attention with an f32 accumulator, maximum and sum."""

    def run(self, module: Module) -> None:
        for function in module.functions:
            found = function.find(ATTENTION)
            for op in found:
                _require_convertible(op)
                op.set(CONVERTED, False)
            if not found:
                continue
            run_native(function, "iree-linalg-ext-convert-attention-to-online-attention")
            for op in function.find(ONLINE_ATTENTION):
                if op.get(CONVERTED) is False:
                    op.set(CONVERTED, True)
                    _replace_epilogue(op)
            erase_unused(function, frozenset({"tensor", "arith"}))


def _require_convertible(op: Op) -> None:
    """IREE's conversion aborts the process on these."""
    if not op.results or any(value.type.dtype.startswith("memref") for value in op.operands):
        raise op.error("must work on tensors, not memrefs")
    for indexing in op.get("indexing_maps"):
        if None in indexing.results or len(set(indexing.results)) != len(indexing.results):
            raise op.error("has an indexing map that is not a permutation of some of its loops")
    if not all(value.type.is_float for value in (op.operands[0], op.operands[3], op.result)):
        raise op.error("must have a query, a scale and a result of floats")


def _replace_epilogue(online: Op) -> None:
    acc = online.results[0]
    for division in users(acc):
        axes = [ex.var(("axis", axis)) for axis in range(len(acc.type.shape))]
        consumers = users(division.result)
        if [consumer.name for consumer in consumers] == [FINISH]:
            finish = consumers[0]
            values = Reader().region(finish, [ACC, PEAK, TOTAL, *axes])
            with finish.before():
                results = [
                    _epilogue(online, value, [axes[axis] for axis in kept], axes, old.dtype)
                    for value, kept, old in zip(values, finish.get("axes"), finish.results, strict=True)
                ]
            finish.replace(*results)
            division.erase()
        else:
            with division.before():
                result = _epilogue(online, normalised(ACC, TOTAL), axes, axes, division.result.dtype)
            division.replace(result)


def _epilogue(online: Op, value: Expr, loops: Sequence[Expr], axes: Sequence[Expr], dtype: str) -> Value:
    """`value` at every point of `loops`, which are some of the accumulator's `axes`."""
    maps = online.get("indexing_maps")[-3:]
    axis_of = dict(zip(maps[0].results, axes, strict=True))
    state = {
        variable: (result, [loops.index(axis_of[loop]) for loop in indexing.results])
        for variable, result, indexing in zip((ACC, PEAK, TOTAL), online.results, maps, strict=True)
        if ex.depends(value, variable)
    }
    reader, host = Reader(), Emitter()
    start = online.operands[-3]
    shape = [reader.size(start, axes.index(loop)) for loop in loops]
    static = [start.type.shape[axes.index(loop)] for loop in loops]
    output = tensors.empty(
        dtype, [host(size) if n is None else n for size, n in zip(shape, static, strict=True)]
    )

    def body(*elements: Value) -> list[Value]:
        indices = {loop: tensors.loop_index(i).to("int64") for i, loop in enumerate(loops)}
        return [Emitter({**dict(zip(state, elements, strict=False)), **indices})(value).to(dtype)]

    return tensors.generic(list(state.values()), [(output, range(len(loops)))], body).result
