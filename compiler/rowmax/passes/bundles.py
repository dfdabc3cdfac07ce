"""Which key heads a decode workgroup walks together, a block of each in turn.

In a `[keys, heads, D]` cache, or in short pages, one head's keys are small pieces far apart, and memory
gives those slowly. In a short sequence, much of a walk is its start, for which nothing was prefetched.
So neighbouring heads form a *bundle*. Each of their workgroups takes all those heads and a part of the keys,
or nothing if fewer parts will do. The grid stays as it is, which lets the kernel choose for each sequence,
from the strides and the length that it finds. The merge chooses alike.
"""

from __future__ import annotations

from rowmax.codegen.backend import Backend
from rowmax.codegen.matrix import key_bytes
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.positions import product
from rowmax.expr.variables import COLUMN
from rowmax.ir.control import branch
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer
from rowmax.ir.value import Value, as_value
from rowmax.passes.blocks import Blocks
from rowmax.passes.grid import all_keys, ceil_div, on_host
from rowmax.passes.readers.problem import AttentionProblem
from rowmax.passes.readers.views import Access
from rowmax.schedule import Schedule

FIRST, SIZE, PARTS = map(ex.var, ("first_head", "heads", "parts"))
"""Of a workgroup's bundle: its first head, how many it has, and the parts of its keys."""

_LONGEST_RUN = 32
"""Heads are *near* if memory turns to the next after at most so many keys."""
_FEW_BLOCKS = 12
"""A walk of so many gains from a bundle wherever its keys lie."""
_PART_BYTES = 8 << 20
"""The most K and V of a part, so that one long sequence among short ones still keeps all threads busy."""


def find_bundles(
    problem: AttentionProblem, schedule: Schedule, backend: Backend, splits: Expr, shared: Expr
) -> Bundles | None:
    """None if no call can have any. `shared` is how many of a sequence's keys the prefix walk takes."""

    def room(rows: Expr) -> Expr:
        most = backend.most_heads(problem.shape, schedule.decode, ex.maximum(rows, 1))
        return ex.select((rows > 0) & (rows <= schedule.decode.rows), most, 1)

    most = room(problem.rows_per_position if problem.ragged_rows else problem.rows)
    head = next((index for index in reversed(problem.k.indices) if index in problem.batch), None)
    if most.is_const(1) or head is None or problem.batch[head].is_const(1):
        return None
    if (
        not all(_has_axis(x, head) for x in (problem.k, problem.v))
        or any(ex.depends(extent, head) for extent in (problem.rows, problem.keys, shared))
        or _blocks(problem).range_depends(head, problem.keys)
    ):
        return None
    return Bundles(problem, schedule, head, splits, most, ex.select(shared > 0, 1, room(problem.rows)))


def _has_axis(access: Access, head: Expr) -> bool:
    """Whether its rows are dense, and a fixed distance from those of the next head."""
    found = [index for index in access.indices if ex.depends(index, head, COLUMN)]
    return len(found) == 2 and found[0] is head and access.indices[-1] is COLUMN


def _blocks(problem: AttentionProblem) -> Blocks:
    return Blocks(problem.keep, problem.bias, (ex.const(0), problem.rows - 1))


class Bundles:
    """`room` limits the heads of one sequence's bundles, and `most`, on the host, those of any."""

    def __init__(
        self, problem: AttentionProblem, schedule: Schedule, head: Expr, splits: Expr, most: Expr, room: Expr
    ) -> None:
        self.head, self._problem, self._schedule = head, problem, schedule
        self._splits, self._room, host = splits, room, Emitter()
        self._row_bytes = key_bytes(problem.shape)
        self._tiles = on_host(host, ex.maximum(product(list(problem.batch.values())), 1))
        self._busy = max(schedule.workgroups // 2, 1)
        """Fewer than other launches aim at, since every further part must be merged."""
        longest = all_keys(problem)
        self.most_parts = on_host(host, self._parts(self._size(most, longest, ex.const(True)), longest))

    def _size(self, room: Expr, keys: Expr, is_near: Expr) -> Expr:
        """As many heads as leave enough workgroups, with parts that are not too short."""
        schedule, is_short = self._schedule, keys <= _FEW_BLOCKS * self._schedule.decode.keys
        by_parts = ex.select(is_near, keys // (self._splits * schedule.split_keys), 1)
        by_batch = ex.select(is_near | is_short, self._tiles // self._busy, 1)
        most = ex.minimum(room, self._problem.batch[self.head])
        return ex.maximum(ex.minimum(ex.maximum(by_parts, by_batch), most), 1)

    def _parts(self, size: Expr, keys: Expr) -> Expr:
        by_bytes = ceil_div(size * keys * sum(self._row_bytes), _PART_BYTES)
        wanted = ex.maximum(ceil_div(size * self._busy, self._tiles), by_bytes)
        return ex.clamp(wanted, self._splits, size * self._splits)

    def bind(self, emit: Emitter) -> Emitter:
        """Inside a kernel, add FIRST, SIZE and PARTS to an emitter that knows the batch indices."""
        problem, heads = self._problem, self._problem.batch[self.head]
        k_is_near, v_is_near = map(self._is_near, (problem.k, problem.v), self._row_bytes)
        is_near = k_is_near & v_is_near

        def choose() -> list[Value]:
            inside = emit.child()
            start, end = _blocks(problem).inner_range(inside, problem.keys)
            keys = ex.var(end - start)
            even = ceil_div(heads, ceil_div(heads, self._size(self._room, keys, is_near)))
            first = self.head // even * even
            size = ex.minimum(even, heads - first)
            return list(map(inside, (first, size, ex.minimum(self._parts(size, keys), self.most_parts))))

        may_gain = (self._room > 1) & (is_near | (self._tiles >= 2 * self._busy))
        found = branch(emit(may_gain), [emit(self.head), as_value(1), emit(self._splits)], choose)
        return emit.child(dict(zip((FIRST, SIZE, PARTS), found, strict=True)))

    def _is_near(self, access: Access, row_bytes: int) -> Expr:
        axis = next(axis for axis, index in enumerate(access.indices) if index is self.head)
        step = ex.var(Buffer.of(access.tensor).strides[axis])
        return (step >= -_LONGEST_RUN * row_bytes) & (step <= _LONGEST_RUN * row_bytes)
