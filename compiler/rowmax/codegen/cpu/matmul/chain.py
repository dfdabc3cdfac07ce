"""The kernel of `pointwise(a @ b) @ c`.

A workgroup has a block of rows. For each block of keys it makes that part of the intermediate on its
stack, and adds its product with c to the rows' sums. When rows are few the keys are split among
workgroups too, and the last one to finish adds up the parts, always in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rowmax.codegen.chain import Chain, Result
from rowmax.codegen.cpu.matmul.chain_steps import Blocking, Steps
from rowmax.codegen.cpu.matmul.elements import PLACE, Elements, Formula
from rowmax.codegen.cpu.matmul.left import is_read_in_place
from rowmax.codegen.cpu.matmul.products import RegisterTile, Span, cores_of, share
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import ACC, COLUMN, KEY
from rowmax.ir import counters, tensors
from rowmax.ir.control import each, loop, when
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer, launch
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, as_value, ceil_div, maximum, minimum, select
from rowmax.target import Target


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
    """`panels` are b and c, if they come packed."""

    def __init__(self, chain: Chain, target: Target, panels: tuple[Value, Value] | None = None) -> None:
        self._chain, self._tile, self._cores = chain, RegisterTile.of(target), cores_of(target)
        self._panels, self._blocking = panels, Blocking.of(chain, self._tile, is_packed=panels is not None)
        self._may_split = self._blocking.is_large
        self._sums_in_output = (
            is_read_in_place(ex.load(chain.output, *chain.output.indices))
            and chain.width.op == "const"
            and chain.width.value % self._tile.columns == 0
        )

    def launch(self, outputs: Sequence[Value]) -> list[Value]:
        """Fill the tensors of the output and of the intermediates."""
        chain, host, tile = self._chain, Emitter(), self._tile
        rows, keys, width = map(host, (chain.rows, chain.keys, chain.width))
        sizes = [host(size) for size in chain.batch.values()]
        batches = as_value(tensors.product(sizes))
        blocks, splits = ceil_div(rows, self._blocking.rows), as_value(1)
        for_each_core = ceil_div(as_value(self._cores), maximum(batches, 1))
        if self._may_split:
            # Packing b and c once in all is better than once on each core.
            wanted = ceil_div(for_each_core, maximum(blocks, 1))
            splits = maximum(minimum(wanted, keys // self._blocking.keys), 1)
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
            # With fixed sizes the count is known while compiling, and IREE crashes on a fill of nothing.
            scratch.append(counters.zeros(maximum(select(splits > 1, batches * blocks, 0), 1)))
        with launch("gemm_gemm", batches * blocks * splits, [*outputs, *scratch]) as kernel:
            block, split = kernel.workgroup // splits, kernel.workgroup % splits
            number, batch = block // blocks, {}
            first_sum = number * rows
            for index, size in reversed(list(zip(chain.batch, sizes, strict=True))):
                batch[index], number = ex.var(number % size), number // size
            own_rows, own_keys = (
                share(rows, blocks, block % blocks, tile.rows),
                share(keys, splits, split, self._blocking.keys),
            )
            work = _Work(batch, own_rows, own_keys, block, split)
            self._workgroup(work, kernel.outputs, first_sum + work.rows.start, splits)
        return kernel.results[: len(outputs)]

    def _workgroup(self, work: _Work, outputs: Sequence[Value], first_sum: Value, splits: Value) -> None:
        chain, count = self._chain, 1 + len(self._chain.intermediates)
        elements = Elements(work.rows, self._blocking.rows, self._tile.lanes)

        def stored(result: Result, tensor: Value, along: Expr) -> tuple[Formula, Formula]:
            place, value = (
                ex.substitute(e, work.batch) for e in (ex.load(tensor, *result.indices), result.value)
            )
            return elements.formula(place, along), elements.formula(value, along)

        destination, value = stored(chain.output, outputs[0], COLUMN)
        extras = [stored(r, tensor, KEY) for r, tensor in zip(chain.intermediates, outputs[1:], strict=False)]
        scratch = [Buffer.of(tensor) for tensor in outputs[count : count + 1]]

        def sums(split: Value, place: Value) -> Pointer:
            """The first split's sums are the output itself, where that can hold them."""
            addresses = [
                buffer.address_of(split - int(self._sums_in_output), first_sum + place) for buffer in scratch
            ]
            if self._sums_in_output:
                addresses.insert(0, elements.at({PLACE: place}, COLUMN, 0)(destination.expr.args[0]))
            return Pointer.at(select(split.eq(0), addresses[0], addresses[-1]), "float32")

        a, b, c, function = (
            ex.substitute(e, work.batch) for e in (chain.a, chain.b, chain.c, chain.pointwise)
        )
        steps = Steps(
            replace(chain, a=a, b=b, c=c, pointwise=function), self._blocking, elements, extras, self._panels
        )
        steps.run(work.keys, lambda place: sums(work.split, place))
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
                    point.place_of(destination).store(point.value(value))
