"""Layer normalisation, a row at a time: the row comes from memory once, and then from the nearest cache."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from rowmax.codegen.cpu import streaming
from rowmax.codegen.cpu.grid import each_row
from rowmax.codegen.cpu.rows import CACHE_LINE, chunks, fold_chunks
from rowmax.codegen.vectors import across, parts, resize, splat, tree
from rowmax.ir import tensors
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import stack
from rowmax.ir.structured import broadcast_indices, static_size
from rowmax.ir.types import itemsize
from rowmax.ir.value import Integer, Value, elementwise, fma, maximum
from rowmax.target import Target

_LONGEST_KEPT_ROW = 16384


def normalize(
    target: Target,
    x: Value,
    addends: Sequence[Value],
    weight: Value,
    bias: Value | None,
    epsilon: float,
    rms: bool,
    with_sum: bool,
) -> list[Value]:
    hidden, axes = static_size(x, -1), len(x.type.shape) - 1
    step = 4 * target.lanes  # Four registers, so that a sum does not wait for the addition before it.
    outputs = [tensors.empty(x.dtype, tensors.sizes(x)) for _ in range(1 + with_sum)]
    with each_row("norm", x, axes, hidden, outputs, lambda: streaming.finish(target)) as row:
        terms = [Buffer.of(x).at(*row.indices)]
        terms += [Buffer.of(a).at(*broadcast_indices(a, [*row.indices, 0])[:-1]) for a in addends]
        out, *sums = (output.at(*row.indices) for output in row.outputs)
        writer = streaming.RowWriter(target, x, [out, *sums])
        is_worth_keeping = bool(addends) or x.dtype != "float32"
        kept = [stack("float32", hidden)] if is_worth_keeping and hidden <= _LONGEST_KEPT_ROW else []

        def read(start: Integer, count: int) -> Value:
            value = functools.reduce(operator.add, ((term + start).load(count) for term in terms))
            for total in sums:
                writer.store(total + start, value)
            for copy in kept:
                (copy + start).store(value)
            return value

        def reread(start: Integer, count: int) -> Value:
            return functools.reduce(operator.add, ((term + start).load(count) for term in kept or terms))

        def centred(start: Integer, count: int) -> Value:
            prefetch(start, count)
            return reread(start, count) - mean

        def prefetch(start: Integer, count: int) -> None:
            """Memory would be idle in the passes after the first, so ask for what the next row will need."""
            for line in range(0, count, CACHE_LINE // itemsize(x.dtype)):
                for pointer in terms:
                    (pointer + (start + line + hidden)).prefetch(2)
                for pointer in (*sums, out):
                    writer.prefetch(pointer + (start + line + hidden))

        def means(values: Callable[[Integer, int], Value], *powers: int) -> list[Value]:
            def add(start: Integer, count: int, totals: list[Value]) -> list[Value]:
                value = resize(values(start, count), step)
                return [
                    fma(value, value, t) if p == 2 else t + value for p, t in zip(powers, totals, strict=True)
                ]

            totals = fold_chunks(hidden, step, [splat(0.0, step)] * len(powers), add)
            return [_sum(total, target.lanes) * (1 / hidden) for total in totals]

        if rms:
            (variance,) = means(read, 2)
        else:
            # A large mean does not fit one f32 finely enough, so it is kept as an estimate and its error.
            (mean,) = means(read, 1)
            error, square = means(centred, 1, 2)
            variance = maximum(0.0, square - error * error)
        factor = 1.0 / elementwise("math.sqrt", variance + epsilon)
        for start, count in chunks(hidden, step):
            value = reread(start, count) if rms else reread(start, count) - mean - error
            value = value * factor * Buffer.of(weight).at(start).load(count)
            writer.store(
                out + start, value if bias is None else value + Buffer.of(bias).at(start).load(count)
            )
    return row.results


def _sum(value: Value, lanes: int) -> Value:
    return across(operator.add, tree(operator.add, parts(value, lanes)))[0]
