"""Expressions on a CPU, where the scan of a box is a nest of loops with vectors along the last axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from rowmax.codegen.cpu.vectors import across
from rowmax.codegen.emitter import KernelEmitter
from rowmax.ir.control import branch, loop
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Value, maximum, minimum, select


class CpuEmitter(KernelEmitter):
    def scan(self, op: str, buffer: Buffer, first: Sequence[Value], last: Sequence[Value]) -> Value:
        pick = minimum if op == "least" else maximum
        count = last[-1] - first[-1] + 1

        def read(pointer: Pointer, lanes: int) -> list[Value]:
            """The elements, and for floats which of them are NaN."""
            if buffer.dtype == "bool":
                return [pointer.load(lanes).to("int8")]
            value = pointer.load(lanes)
            return [value, -value.ne(value).to("int32")] if value.type.is_float else [value]

        def nest(indices: list[Value], state: list[Value], lanes: int) -> list[Value]:
            axis = len(indices)
            if axis < len(first) - 1:
                return loop(first[axis], last[axis] + 1, 1, state, lambda i, s: nest([*indices, i], s, lanes))
            row, step = buffer.at(*indices, first[-1]), max(lanes, 1)

            def fold(offset: Value, state: list[Value]) -> list[Value]:
                # The last vector overlaps the one before it, which does not change an extreme.
                new = read(row + minimum(offset, count - step), lanes)
                return [
                    combine(a, b) for combine, a, b in zip((pick, operator.or_), new, state, strict=False)
                ]

            return loop(0, count, step, state, fold)

        def by_vectors() -> list[Value]:
            found = nest([], [value.splat(lanes) for value in start], lanes)
            return [across(combine, v)[0] for combine, v in zip((pick, operator.or_), found, strict=False)]

        lanes = 16 if buffer.dtype in ("bool", "int8") else 8
        start = read(buffer.at(*first), 0)
        extreme, *nan = branch(count >= lanes, start, by_vectors, lambda: nest([], start, 0))
        return select(nan[0].ne(0), math.nan, extreme) if nan else extreme
