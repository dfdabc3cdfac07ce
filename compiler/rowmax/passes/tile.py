"""`--rowmax-tile`: the grid, the key loop and its bounds, and the kind of each block, for every target.

An attention becomes three launches. Decode takes the sequences that have few rows, and prefill the
others. When workgroups are few, both split the keys and leave partial states, which the third merges.
A launch that has nothing to do gets no workgroups. Over pages, a further walk leaves the partial states of
the prefixes that sequences share.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rowmax.codegen.backend import Backend, backend_for, schedule_for
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import ACC, COLUMN, KEY, PEAK, ROW, SCORE, TOTAL
from rowmax.ir import attention, tensors, tiles
from rowmax.ir.control import when
from rowmax.ir.core import Op, erase_unused, replace_uses
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Launch
from rowmax.ir.module import Module
from rowmax.ir.value import Value, as_value, ceil_div, maximum, minimum
from rowmax.passes import grid
from rowmax.passes.bundles import FIRST, PARTS, SIZE, Bundles, find_bundles
from rowmax.passes.check import check
from rowmax.passes.grid import Grid, Place
from rowmax.passes.lists import Lists
from rowmax.passes.merge import Parts, merge_splits
from rowmax.passes.prefixes import Prefixes, shared_prefixes
from rowmax.passes.readers.marks import Selection, read_attention
from rowmax.passes.readers.problem import AttentionProblem, Output
from rowmax.passes.readers.views import Access
from rowmax.passes.selection import SortedLists
from rowmax.passes.survey import surveyed
from rowmax.passes.walks import Walker, Write, launch_walks
from rowmax.schedule import Schedule, Tiling
from rowmax.target import Target

TARGET = "rowmax.target"
"""On a module, the target that it was tiled for."""

BEYOND = "rowmax.beyond"
"""On an attention that runs only for dynamic head dims over this size. A target need not have room for it."""

REPLACED = frozenset(
    {"arith", "math", "tensor", "linalg.fill", "linalg.generic", attention.ONLINE_ATTENTION}
    | {attention.PAGED, attention.RAGGED, attention.PACKED}
)


@dataclass(frozen=True)
class Tile:
    """Divide online attention among workgroups, each with a loop over blocks of keys."""

    target: Target

    def run(self, module: Module) -> None:
        for function in module.functions:
            found = [op for op in function.find(attention.ONLINE_ATTENTION) if op.get("rowmax.tile") is None]
            for op in found:
                _tile(op, self.target)
                module.set(TARGET, self.target.name)
            if found:
                erase_unused(function, REPLACED)


def _tile(op: Op, target: Target) -> None:
    problem, selection = read_attention(op)
    if problem.outputs:
        first = next(a for a in problem.epilogue if not any(b.is_before(a) for b in problem.epilogue))
        with first.before():
            _launch(op, problem, selection, target)


def _launch(op: Op, problem: AttentionProblem, selection: Selection | None, target: Target) -> None:
    """Launch the kernels at the insertion point, and put their results in place of the destinations'."""
    try:
        chosen = op.get(attention.SCHEDULE)
        schedule = Schedule.from_data(chosen) if chosen else schedule_for(target, problem.shape)
        backend_for(target).check(problem.shape, schedule)
    except (KeyError, TypeError, ValueError) as error:
        if op.get(BEYOND):
            _refuse_calls(
                problem, f"a head dim over {op.get(BEYOND)} is too large for {target.name}: {error}"
            )
            return
        raise op.error(f"cannot be scheduled for {target.name}: {error}") from None
    host = Emitter()
    require_all(host, problem.agreements)
    if selection:
        selected = SortedLists(problem, selection, target)
        verdict, lists = check(*selected.in_slots(problem.guarded), target), selected.by_rows
    else:
        verdict, lists = check(problem, problem.guarded, target), None
        problem = surveyed(problem, target)
    outputs = [_allocate(host, output) for output in problem.outputs]
    prefixes = None if lists else shared_prefixes(problem, schedule, target)
    results = _launch_all(problem, lists, prefixes, schedule, backend_for(target), host, outputs)
    verdict.enforce()
    for output, result in zip(problem.outputs, results, strict=True):
        replace_uses(output.destination.op.result, result)


def _refuse_calls(problem: AttentionProblem, message: str) -> None:
    tensors.require(as_value(False), message)
    for output in problem.outputs:
        replace_uses(output.destination.op.result, _allocate(Emitter(), output))


def require_all(host: Emitter, agreements: Sequence[tuple[Expr, str]]) -> None:
    for holds, message in agreements:
        if not holds.is_const(True):
            tensors.require(host(holds), message)


def _launch_all(
    problem: AttentionProblem,
    lists: Lists | None,
    prefixes: Prefixes | None,
    schedule: Schedule,
    backend: Backend,
    host: Emitter,
    outputs: list[Value],
) -> list[Value]:
    is_short = problem.rows <= schedule.decode.rows
    if lists:
        is_short |= lists.span <= schedule.decode.rows
    kernels = {
        "prefill": (schedule.prefill, Grid(problem, schedule.prefill, host, lists=lists), ~is_short),
        "decode": (schedule.decode, Grid(problem, schedule.decode, host, single=True, lists=lists), is_short),
    }
    counts = {
        name: tiling_grid.count
        if problem.ragged_rows and takes.op != "const"
        else ex.select(takes, tiling_grid.count, 0)
        for name, (_, tiling_grid, takes) in kernels.items()
    }
    splits = grid.on_host(host, grid.splits(schedule, ex.maximum(*counts.values()), problem.typical_keys))
    row, rows = grid.row_numbering(problem, ROW)
    parts, shared = Parts(splits, row, (splits, rows)), prefixes.shared if prefixes else ex.const(0)
    bundles = None if lists else find_bundles(problem, schedule, backend, splits, shared)
    if bundles:
        parts = parts.bundled(bundles)
    if prefixes:
        parts = prefixes.parts(parts)
    if problem.ragged_rows and (bundles or prefixes):
        most_rows = max(schedule.decode.rows if bundles else 0, prefixes.most_rows if prefixes else 0)
        parts = parts.of_short(problem, splits.eq(1), most_rows)
    if not parts.count.is_const(1):
        shape = [host(ex.select(parts.shape[0] > 1, parts.shape[0], 0)), host(parts.shape[1])]
        outputs = [*outputs, tensors.empty("float32", [*shape, problem.shape.width + 2])]
    if prefixes:
        tiling, walked = schedule.prefill, prefixes.problem
        with launch_walks("prefix", host(prefixes.workgroups), outputs[-1:], tiling) as kernel:
            place, split = prefixes.place(ex.var(kernel.workgroup))
            with when(place.emit(place.rows > 0)):
                walker = Walker(walked, tiling, place)
                state = _walk(walked, tiling, walker, place, split, prefixes.splits)
                _store_state(walker, state, kernel.outputs[0], splits + split, prefixes.in_tile(parts.row))
        outputs[-1] = kernel.results[0]
    for name, (tiling, tiling_grid, takes) in kernels.items():
        if counts[name].is_const(0):
            continue
        with launch_walks(name, host(counts[name] * splits), outputs, tiling) as kernel:
            number = ex.var(kernel.workgroup)
            place = tiling_grid.place(number // splits)
            with when(place.emit((place.rows > 0) & takes)):
                walked = replace(problem, cells=None) if name == "decode" else problem
                walker, split = Walker(walked, tiling, place), number % splits
                if prefixes:
                    walker.start = maximum(walker.start, walker.emit(prefixes.shared))
                for part in _each_head(walker, bundles if name == "decode" else None, split, splits):
                    state = _walk(walked, tiling, walker, place, part, PARTS)
                    _store(problem, walker, state, kernel, part, parts)
        outputs = kernel.results
    if parts.count.is_const(1):
        return outputs
    return merge_splits(problem, schedule, host, parts, outputs[-1], outputs[:-1])


def _each_head(walker: Walker, bundles: Bundles | None, split: Expr, splits: Expr) -> Iterator[Expr]:
    """`for part in ...`: the walker at each head of its bundle. Gives which part of the keys it takes."""
    if not bundles:
        walker.emit = walker.emit.child({PARTS: walker.emit(splits)})
        yield split
        return
    emit = bundles.bind(walker.emit)
    part = ex.var(emit((bundles.head - FIRST) * splits + split))
    with when(emit(part < PARTS)):
        for head in tiles.each_head(emit(FIRST), emit(FIRST + SIZE)):
            walker.emit = emit.child({bundles.head: head})
            yield part


def _allocate(host: Emitter, output: Output) -> Value:
    sizes = zip(output.destination.shape, output.destination.op.result.type.shape, strict=True)
    return tensors.empty(output.dtype, [host(size) if static is None else static for size, static in sizes])


def _walk(
    problem: AttentionProblem, tiling: Tiling, walker: Walker, place: Place, split: Expr, splits: Expr
) -> dict[Expr, Value]:
    """The state after one split of the walker's keys."""
    emit, shape = walker.emit, problem.shape
    share = ceil_div(ceil_div(walker.end - walker.start, emit(splits)), tiling.keys) * tiling.keys
    walker.start = walker.start + emit(split) * share
    walker.end = minimum(walker.end, walker.start + share)
    first_row, scale, q = emit(place.first_row), emit(problem.scale), walker.held(problem.q, shape.depth)

    def step(start: Value, state: list[Value]) -> Sequence[Value]:
        def score(scaled: Value, index: list[Value]) -> Value:
            at = emit.child({SCORE: scaled, ROW: index[0] + first_row, KEY: index[2] + start})
            value, retained = at(walker.in_slots(problem.score)), walker.in_slots(problem.retained)
            return value if retained.is_const(True) else attention.dropout(value, at(retained))

        k, v = walker.streamed(problem.k, shape.depth, start), walker.streamed(problem.v, shape.width, start)
        inputs = [(q, (0, 1)), (k, (2, 1)), (v, (2, 3)), (scale, ()), (walker.mask(start), (0, 2))]
        carried = list(zip(state, ((0, 3), (0,), (0,)), strict=True))
        marks = ["rowmax.tile", *[attention.NO_SOFTMAX] * (not shape.normalizes)]
        return attention.attention(inputs, carried, score, dict.fromkeys(marks, True)).results

    starts = [walker.state(0.0, shape.width), walker.state(attention.LOWEST), walker.state(0.0)]
    return dict(zip((ACC, PEAK, TOTAL), walker.walk(starts, step), strict=True))


def _store(
    problem: AttentionProblem,
    walker: Walker,
    state: dict[Expr, Value],
    kernel: Launch,
    split: Expr,
    parts: Parts,
) -> None:
    with when(walker.emit(parts.count.eq(1))):
        for target, output in zip(kernel.outputs, problem.outputs, strict=False):
            place = Access(target, output.destination.indices)
            walker.store(target, state, Write(output.value, place, output.columns))
    if not parts.count.is_const(1):
        with when(walker.emit(parts.count > 1)):
            _store_state(walker, state, kernel.outputs[-1], split, parts.row)


def _store_state(walker: Walker, state: dict[Expr, Value], partial: Value, part: Expr, row: Expr) -> None:
    width = state[ACC].type.shape[1] or 0
    walker.store(partial, state, Write(ACC, Access(partial, (part, row, COLUMN)), width))
    for column, value in enumerate((PEAK, TOTAL), start=width):
        walker.store(partial, state, Write(value, Access(partial, (part, row, ex.const(column)))))
