"""The kernel that joins the partial states of split keys, and then applies the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.positions import flatten, product
from rowmax.expr.variables import ACC, COLUMN, PEAK, ROW, TOTAL
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import each, loop, when
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer, launch, thread
from rowmax.ir.types import vector
from rowmax.ir.value import Value, as_value, constant, elementwise, fma, maximum, select
from rowmax.passes.bundles import PARTS, Bundles
from rowmax.passes.grid import Grid, Place, on_host
from rowmax.passes.readers.problem import AttentionProblem, Output
from rowmax.schedule import Schedule, ScheduleInputs, Tiling


@dataclass(frozen=True)
class Parts:
    """Where the partial states of the rows lie. A sequence that has only one needs no merge."""

    count: Expr
    """Of the batch indices."""
    row: Expr
    """Of those and ROW: a number that no other row with several states has."""
    shape: tuple[Expr, Expr]
    """On the host, limits to both."""
    short: tuple[Expr, int] | None = None
    """Of a ragged batch: if, on the host, only sequences with at most so many rows can have several."""
    bundles: Bundles | None = None
    """If `count` is of their PARTS."""

    def bundled(self, bundles: Bundles) -> Parts:
        return replace(self, count=PARTS, shape=(bundles.most_parts, self.shape[1]), bundles=bundles)

    def of_short(self, problem: AttentionProblem, is_so: Expr, most_rows: int) -> Parts:
        """Without room for a long chunk of prefill, if on the host only short sequences have several."""
        sizes, (most, rows) = [*problem.batch.values(), ex.const(most_rows)], self.shape
        is_short = on_host(Emitter(), is_so & (product(sizes) < rows))
        row = ex.select(is_short, flatten([*problem.batch, ROW], sizes), self.row)
        shape = most, ex.select(is_short, product(sizes), rows)
        return replace(self, row=row, shape=shape, short=(is_short, most_rows))


def merge_splits(
    problem: AttentionProblem,
    schedule: Schedule,
    host: Emitter,
    parts: Parts,
    partial: Value,
    outputs: Sequence[Value],
) -> list[Value]:
    """`partial` is [split, row, column], where a row holds the accumulator, the maximum and the sum."""
    threads, width = schedule.decode.threads, problem.shape.width
    # A lone thread takes long runs of a row, to compute each split's weight seldom. Many take short ones.
    longest = (64 if threads == 1 else 4) if all(map(_is_dense, problem.outputs)) else 1
    lanes = next(n for n in range(longest, 0, -1) if width % n == 0)
    rows = 16 if threads == 1 else max(threads * lanes // width, 1)
    count, locate = _tiles(problem, Tiling(rows, keys=1, row_step=rows), host, parts)
    with launch("merge", host(ex.select(parts.shape[0] > 1, count, 0)), outputs, threads=threads) as kernel:
        place = locate(ex.var(kernel.workgroup))
        if parts.bundles:
            place = replace(place, emit=parts.bundles.bind(place.emit))
        states, targets = Buffer.of(partial), [Buffer.of(output) for output in kernel.outputs]
        runs, first_row = width // lanes, place.emit(place.first_row)
        for item in each(thread(), place.emit(ex.select(parts.count > 1, place.rows, 0)) * runs, threads):
            column = item % runs * lanes
            emit = place.emit.child({ROW: first_row + item // runs, COLUMN: column})
            state = _join(states, emit(parts.count), emit(parts.row), column, problem.shape, lanes)
            for target, output in zip(targets, problem.outputs, strict=True):
                with when(column < output.columns):
                    finish = emit.child(dict(zip((ACC, PEAK, TOTAL), state, strict=True)))
                    target.at(*map(finish, output.destination.indices)).store(finish(output.value))
    return kernel.results


def _tiles(
    problem: AttentionProblem, tiling: Tiling, host: Emitter, parts: Parts
) -> tuple[Expr, Callable[[Expr], Place]]:
    """How many there are, and where each is. A long sequence that needs no merge gets few."""
    whole = Grid(problem, tiling, host)
    if parts.short is None:
        return whole.count, whole.place
    is_short, most_rows = parts.short
    few = Grid(replace(problem, ragged_rows=None, rows=ex.const(most_rows)), tiling, host)

    def locate(number: Expr) -> Place:
        a, b = few.place(number), whole.place(ex.select(is_short, 0, number))

        def either(of_few: Expr, of_whole: Expr) -> Value:
            return select(a.emit(is_short), a.emit(of_few), b.emit(of_whole))

        emit = Emitter({index: either(index, index) for index in problem.batch})
        first = ex.var(either(a.first_row, b.first_row))
        return Place(emit, first, ex.minimum(tiling.rows, problem.rows - first))

    return ex.select(is_short, few.count, whole.count), locate


def _is_dense(output: Output) -> bool:
    """Whether a run of columns is one vector, computed alike."""
    *leading, last = output.destination.indices or [COLUMN]
    is_last = last is COLUMN and not any(ex.depends(expr, COLUMN) for expr in (*leading, output.value))
    return output.columns == 1 or is_last


def _join(
    states: Buffer, splits: Value, row: Value, column: Value, shape: ScheduleInputs, lanes: int
) -> list[Value]:
    width = shape.width

    def highest(split: Value, state: list[Value]) -> list[Value]:
        return [maximum(states.at(split, row, width).load(), state[0])]

    (peak,) = loop(0, splits, 1, [as_value(LOWEST)], highest)
    lanes = lanes if lanes > 1 else 0

    def add(split: Value, state: list[Value]) -> list[Value]:
        part = states.at(split, row)
        weight = elementwise("math.exp", (part + width).load() - peak) if shape.normalizes else 1.0
        acc, total = (part + column).load(lanes), (part + (width + 1)).load()
        return [fma(acc, weight, state[0]), fma(total, weight, state[1])]

    acc, total = loop(0, splits, 1, [constant(0.0, vector("float32", lanes)), as_value(0.0)], add)
    return [acc, peak, total]
