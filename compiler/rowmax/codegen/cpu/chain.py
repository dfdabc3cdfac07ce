"""The kernel of `pointwise(a @ b) @ c`.

A workgroup has a block of rows. For each block of keys it makes that part of the intermediate on its
stack, and adds its product with c to the rows' sums. When rows are few the keys are split among
workgroups too, and the last one to finish adds up the parts, always in the same order.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rowmax.codegen.chain import Chain, Result
from rowmax.codegen.cpu.elements import PLACE, Elements, Formula
from rowmax.codegen.cpu.left import Left, is_read_in_place
from rowmax.codegen.cpu.products import RegisterTile, RowPointers, Span, cores_of, share, shifted
from rowmax.codegen.cpu.right import Block, Panels, Right
from rowmax.codegen.cpu.schedule import STACK_BYTES
from rowmax.ir import counters, tensors
from rowmax.ir.control import each, loop, when
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer, launch
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.value import Integer, Value, as_value, ceil_div, maximum, minimum, select
from rowmax.target import Target
from rowmax.trace import expr as ex
from rowmax.trace.expr import Expr
from rowmax.trace.variables import ACC, COLUMN, KEY, SCORE

_KEYS = 128
"""The keys of a block, and the most columns of c that are packed at once."""
_DEPTH = 128
"""The most rows of b that are packed at once."""
_SPLIT_FROM = 512
"""Keys are split only if the depth and the width add up to this. Less is over too soon to share."""


@dataclass(frozen=True)
class _Work:
    """A workgroup's share."""

    batch: dict[Expr, Expr]
    rows: Span
    keys: Span
    block: Value
    """The number of its rows' block among all batches."""
    split: Value


class ChainKernel:
    def __init__(self, chain: Chain, target: Target) -> None:
        self._chain, self._tile, self._cores = chain, RegisterTile.of(target), cores_of(target)
        depth, width = (int(n.value) if n.op == "const" else _SPLIT_FROM for n in (chain.depth, chain.width))
        self._may_split = depth + width >= _SPLIT_FROM
        self._depth = max(min(depth, _DEPTH), 1)
        self._columns = min(max(-(-width // self._tile.columns), 1) * self._tile.columns, _KEYS)
        # The two packed blocks share their room.
        self._packed = max(self._depth * _KEYS, _KEYS * self._columns)
        exprs = (chain.a, chain.pointwise, *(r.value for r in (chain.output, *chain.intermediates)))
        tables = 2 + len(chain.intermediates) + sum(node.op == "load" for node in ex.walk(*exprs))
        per_row = 4 * (_KEYS + (0 if is_read_in_place(chain.a) else self._depth)) + 8 * tables
        self._most_rows = (STACK_BYTES - 4 * self._packed) // per_row // self._tile.rows * self._tile.rows
        output = chain.output
        self._sums_in_output = (
            is_read_in_place(ex.load(output, *output.indices))
            and chain.width.op == "const"
            and width % self._tile.columns == 0
        )

    def launch(self, outputs: Sequence[Value]) -> list[Value]:
        """Fill the tensors of the output and of the intermediates."""
        chain, host, tile = self._chain, Emitter(), self._tile
        rows, keys, width = map(host, (chain.rows, chain.keys, chain.width))
        sizes = [host(size) for size in chain.batch.values()]
        batches = as_value(tensors.product(sizes))
        blocks, splits = ceil_div(rows, self._most_rows), as_value(1)
        for_each_core = ceil_div(as_value(self._cores), maximum(batches, 1))
        if self._may_split:
            # Packing b and c once in all is better than once on each core.
            wanted = ceil_div(for_each_core, maximum(blocks, 1))
            splits = maximum(minimum(wanted, keys // _KEYS), 1)
        # Whole rounds of the cores, so that none waits at the end.
        turn = ceil_div(for_each_core, splits)
        blocks = minimum(ceil_div(blocks, turn) * turn, ceil_div(rows, tile.rows))

        scratch = []
        if self._may_split or not self._sums_in_output:
            shape = [
                splits - int(self._sums_in_output),
                batches * rows,
                ceil_div(width, tile.columns) * tile.columns,
            ]
            scratch.append(tensors.empty("float32", shape))
        if self._may_split:
            scratch.append(counters.zeros(select(splits > 1, batches * blocks, 0)))
        with launch("gemm_gemm", batches * blocks * splits, [*outputs, *scratch]) as kernel:
            block, split = kernel.workgroup // splits, kernel.workgroup % splits
            number, batch = block // blocks, {}
            first_sum = number * rows
            for index, size in reversed(list(zip(chain.batch, sizes, strict=True))):
                batch[index], number = ex.var(number % size), number // size
            own_rows, own_keys = (
                share(rows, blocks, block % blocks, tile.rows),
                share(keys, splits, split, _KEYS),
            )
            work = _Work(batch, own_rows, own_keys, block, split)
            self._workgroup(work, kernel.outputs, first_sum + work.rows.start, splits)
        return kernel.results[: len(outputs)]

    def _workgroup(self, work: _Work, outputs: Sequence[Value], first_sum: Value, splits: Value) -> None:
        chain, count = self._chain, 1 + len(self._chain.intermediates)
        elements = Elements(work.rows, self._most_rows, self._tile.lanes)

        def stored(result: Result, tensor: Value, along: Expr) -> tuple[Formula, Formula]:
            place, value = (
                ex.substitute(e, work.batch) for e in (ex.load(tensor, *result.indices), result.value)
            )
            return elements.formula(place, along), elements.formula(value, along)

        destination, value = stored(chain.output, outputs[0], COLUMN)
        extras = [stored(r, tensor, KEY) for r, tensor in zip(chain.intermediates, outputs[1:], strict=False)]
        scratch = Buffer.of(outputs[count]) if len(outputs) > count else None

        def sums(split: Value, place: Value) -> Pointer:
            """The first split's sums are the output itself, where that can hold them."""
            address = scratch and scratch.address_of(split - int(self._sums_in_output), first_sum + place)
            if self._sums_in_output:
                own = elements.at({PLACE: place}, COLUMN, 0)(destination.expr.args[0])
                address = own if address is None else select(split.eq(0), own, address)
            assert address is not None
            return Pointer.at(address, "float32")

        self._multiply(work, elements, extras, lambda place: sums(work.split, place))
        is_last = splits.eq(1)
        if self._may_split:
            counter = Buffer.of(outputs[-1]).at(work.block)
            is_last = counters.arrive(counter, splits)
        is_done = splits.eq(1) & (self._sums_in_output and value.expr is ACC)

        def total(place: Value, column: Integer, lanes: int) -> Value:
            def part(split: Value) -> Value:
                return (sums(split, place) + column).load(lanes)

            return loop(1, splits, 1, [part(as_value(0))], lambda split, state: [state[0] + part(split)])[0]

        with when(is_last & ~is_done):
            for place in each(0, work.rows.count):
                for column, lanes in elements.spans(Emitter()(chain.width), vectors=destination.is_dense):
                    point = elements.at(
                        {PLACE: place, ACC: total(place, column, lanes)}, COLUMN, column, lanes
                    )
                    point.pointer(destination).store(point.value(value))

    def _multiply(
        self, work: _Work, elements: Elements, extras: Sequence[tuple[Formula, Formula]], sums: RowPointers
    ) -> None:
        chain, tile = self._chain, self._tile
        a, b, c, pointwise = (
            ex.substitute(e, work.batch) for e in (chain.a, chain.b, chain.c, chain.pointwise)
        )
        depth, width = map(Emitter(), (chain.depth, chain.width))
        room = stack("float32", self._packed + _KEYS * 4)
        b_panels, c_panels = Panels(tile, room, self._depth), Panels(tile, room, _KEYS)
        left, function = Left(elements, a, self._depth), elements.formula(pointwise, KEY)
        first, second = Right(elements, b, COLUMN, KEY, b_panels), Right(elements, c, KEY, COLUMN, c_panels)
        between, end = stack("float32", self._most_rows * _KEYS), work.keys.start + work.keys.count

        def intermediate(place: Value) -> Pointer:
            return between + place * _KEYS

        def activate(keys: Span, is_complete: Value, rows: Span) -> None:
            is_dense = all(destination.is_dense for destination, _ in extras)
            for place in each(rows.start, rows.start + select(is_complete, rows.count, 0)):
                for key, lanes in elements.spans(keys.count, vectors=is_dense):
                    pointer = intermediate(place) + key
                    bound = {PLACE: place, SCORE: pointer.load(lanes)}
                    point = elements.at(bound, KEY, keys.start + key, lanes)
                    for destination, value in extras:
                        point.pointer(destination).store(point.value(value))
                    pointer.store(point.value(function))

        zero, rows = as_value(0), work.rows.count
        # An empty sum still takes one step, which writes its zeros.
        for keys in _blocks(work.keys.start, end, _KEYS):
            for summed in _blocks(zero, depth, self._depth):
                is_last = summed.start + self._depth >= depth
                following = [
                    (~is_last, Block(first, _next(summed, depth, self._depth), keys)),
                    (is_last, Block(second, keys, _block(zero, width, self._columns))),
                ]
                is_fresh = None if chain.depth.is_const(self._depth) else summed.start.eq(0)
                done = (
                    functools.partial(activate, keys, is_last) if extras or pointwise is not SCORE else None
                )
                rows_of_a = left.rows(summed.start, summed.count)
                Block(first, summed, keys).multiply(rows, rows_of_a, intermediate, is_fresh, following, done)
            for columns in _blocks(zero, width, self._columns):
                is_last = columns.start + self._columns >= width
                following = [
                    (~is_last, Block(second, keys, _next(columns, width, self._columns))),
                    (is_last, Block(first, _block(zero, depth, self._depth), _next(keys, end, _KEYS))),
                ]
                is_fresh, totals = keys.start.eq(work.keys.start), shifted(sums, columns.start)
                Block(second, keys, columns).multiply(rows, intermediate, totals, is_fresh, following)


def _block(start: Value, end: Value, size: int) -> Span:
    return Span(start, minimum(end - start, size))


def _next(block: Span, end: Value, size: int) -> Span:
    return _block(block.start + size, end, size)


def _blocks(start: Value, end: Value, size: int) -> Iterator[Span]:
    """A loop over at least one block."""
    return (_block(first, end, size) for first in each(start, maximum(end, start + 1), size))
