"""The walk of a pointwise step, such as a gradient, with the panels and strips of the prefill schedule.

Each product has an array of panels, and the step's terms then take the products' places.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention import crossed, panels, strips
from rowmax.codegen.cpu.attention.accumulator import Accumulator
from rowmax.codegen.cpu.attention.crossed import CrossedProduct
from rowmax.codegen.cpu.attention.dots import Dots
from rowmax.codegen.cpu.attention.fetch_queue import Queue
from rowmax.codegen.cpu.attention.instructions import words_of
from rowmax.codegen.cpu.attention.panels import KEY_STEP, Panel, Panels, Span
from rowmax.codegen.cpu.attention.squares import Squares, add_run, has_squares
from rowmax.codegen.cpu.attention.strips import Strips
from rowmax.codegen.cpu.attention.trim import Spans
from rowmax.codegen.cpu.attention.workgroup import Arrays, Block, Workgroup, arrays_of
from rowmax.codegen.cpu.functions import decay
from rowmax.codegen.cpu.rows import clamped, locate
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.scatters import runs_of
from rowmax.codegen.steps import PointwiseStep
from rowmax.codegen.walk import Walk
from rowmax.expr import nodes as ex
from rowmax.expr.dots import DOT, find_dot
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import PRODUCTS, TOTAL, WEIGHT
from rowmax.ir.control import each, loop, when
from rowmax.ir.types import round_up
from rowmax.ir.value import Value, as_value, ceil_div, integers, minimum, select
from rowmax.schedule import Tiling, WalkInputs

_KEYS_AT_ONCE = 4
_SHORT_STEP = 60
"""A step with more nodes than this for each vector of scores is not unrolled."""


def arrays(tiling: Tiling, inputs: WalkInputs) -> Arrays:
    """Copies of all the matrices that are multiplied, and of a mask, take turns in one array."""
    height, lanes = panels.height(tiling), tiling.options["lanes"]
    rows, widths = round_up(tiling.rows, height), [width for _, width in inputs.values]
    copies = [
        tiling.keys * panels.key_pitch(tiling, n) for _, dtype, n in inputs.products if dtype != "float32"
    ]
    copies += [*(strips.size(tiling, n) for n in widths), *(crossed.size(tiling, n) for n in inputs.crossed)]
    tiles = max(len(inputs.products), inputs.factors)
    streams = len(inputs.products) + len(widths) + len(inputs.crossed)
    floats = {
        **{f"held{n}": rows * depth for n, (*_, depth) in enumerate(inputs.products)},
        **{f"tile{n}": rows * tiling.keys for n in range(tiles)},
        **{f"acc{n}": rows * round_up(width, lanes) for n, width in enumerate(widths)},
        "copied": max([*copies, tiling.keys * lanes]),
        "total": rows,
    }
    lists = {
        **{f"streamed{n}": tiling.keys for n in range(streams)},
        **{f"crossed{n}": rows for n in range(len(inputs.crossed))},
        "rows": rows,
        "firsts": rows // height,
        "ends": rows // lanes,
        "queue": streams * tiling.keys,
    }
    return arrays_of(floats, lists)


class Pointwise(Workgroup):
    def __init__(self, walk: Walk, step: PointwiseStep, emit: KernelEmitter) -> None:
        if not all(
            x.adds or (len(step.scatters) == 1 and has_squares(walk, x.address)) for x in step.scatters
        ):
            raise ValueError("a walk on a CPU can store only one term, by its row and its key")
        tiling, room = walk.tiling, arrays(walk.tiling, walk.inputs)
        super().__init__(walk, emit, room)
        self.dots = None
        if dot := find_dot(step.score):
            step, self.dots = step.changed(dot.named), Dots(dot, walk.outer, self.lanes)
        self.pointwise, memory, words = step, self.stack, words_of(tiling)
        self.spans = Spans(walk, self.first_row, memory["firsts"], memory["ends"])
        matrices = [*walk.streamed, *(each.target for each in step.crossed)]
        self.streamed = [self.listed(matrix, f"streamed{n}") for n, matrix in enumerate(matrices)]
        self.queue = Queue(memory["queue"], room["queue"][1], matrices)

        def tile(number: int) -> Panel:
            return Panel(memory[f"tile{number}"], panels.height(tiling), tiling.keys)

        streams = iter(self.streamed)
        self.products = [
            Panels(tiling, next(streams), words, self.queue, memory[f"held{n}"], tile(n), memory["copied"])
            for n in range(len(walk.products))
        ]
        self.tiles = {term: tile(n) for n, term in enumerate(step.factors)}
        self.accs = [Accumulator(memory[f"acc{n}"], m.columns, self.lanes) for n, m in enumerate(walk.values)]
        self.sums = [
            Strips(tiling, next(streams), words, self.queue, self.tiles[weight], acc, memory["copied"])
            for weight, acc in zip(step.weights, self.accs, strict=True)
        ]
        self.crossed = [
            CrossedProduct(tiling, self.tiles[each.weight], held, next(streams), memory["copied"])
            for n, each in enumerate(step.crossed)
            for held in [self.listed(each.held, f"crossed{n}")]
        ]

    def begin(self) -> None:
        walk, lanes = self.walk, self.lanes
        for product, first_product in zip(walk.products, self.products, strict=True):
            held, scale = self.listed(product.held, "rows"), self.emit(product.scale)
            locate(self.emit, walk.outer, self.first_row, self.rows, ceil_div(self.rows, lanes) * lanes, held)
            for row in each(0, self.rows, lanes):
                first_product.load_queries(held, row, scale)
        for row in each(0, self.rows):
            for acc in self.accs:
                acc.clear(row)
        for row in each(0, self.rows, lanes):
            (self.stack["total"] + row).store(vectors.splat(0.0, lanes))
        for crossing in self.crossed:
            locate(self.emit, walk.outer, self.first_row, self.rows, self.rows, crossing.held)
        self.held_are_finite = [self.are_finite(crossing.held, self.rows) for crossing in self.crossed]

    def final_state(self, row: Value) -> Mapping[Expr, Value]:
        return {TOTAL: (self.stack["total"] + row).load()}

    def span(self, block: Block, row: Value) -> Span:
        return self.spans.of(row) if self.pointwise.has_mask else (0, block.count)

    def step(self, block: Block) -> None:
        padded, height = ceil_div(block.count, KEY_STEP) * KEY_STEP, panels.height(self.walk.tiling)
        span, has_mask = functools.partial(self.span, block), self.pointwise.has_mask
        locate(block.emit, self.walk.inner, block.start, block.count, padded, *self.streamed)
        self._fill_queue(block)
        for panel in each(0, self.rows, height) if has_mask else ():
            self.spans.trim(block, panel, minimum(panel + height, self.rows))
        for product in self.products:
            product.load_keys(padded)
            for panel in each(0, self.rows, height):
                product.score(panel, minimum(panel + height, self.rows), span)
        for row in each(0, self.rows, self.lanes):
            if has_mask:
                with when(block.is_partial):
                    self._weigh(block, row, is_partial=True)
                    self._clear_rest(row)
            with when(~block.is_partial):
                self._weigh(block, row, is_partial=False)
        for parts in zip(self.sums, self.accs, strict=True):
            self._sum(block, *parts)
        for crossing, is_finite in zip(self.crossed, self.held_are_finite, strict=True):
            self._cross(block, crossing, is_finite)

    def _sum(self, block: Block, product: Strips, acc: Accumulator) -> None:
        def at_once() -> None:
            product.accumulate(self.rows, block.count, functools.partial(self.span, block), as_value(False))

        v = product.values
        for row in self.multiply_kept(block, lambda: self.are_finite(v, block.count), at_once):
            for key in self.kept_keys(block, row):
                acc.add(row, product.weights.at(row, key).load(), v, v[key])

    def _cross(self, block: Block, product: CrossedProduct, is_finite: Value) -> None:
        span = self.spans.of if self.pointwise.has_mask else None
        for row in self.multiply_kept(
            block, lambda: is_finite, lambda: product.add(self.rows, block.count, span)
        ):
            for key in self.kept_keys(block, row):
                product.add_one(row, key)

    def _fill_queue(self, block: Block) -> None:
        """With this block's rows in the order of their use, and then the next block's first factors."""
        walk, after = self.walk, block.start + block.count
        self.queue.clear()
        for rows in self.streamed:
            if rows.matrix not in walk.streamed[: len(walk.products)]:
                self.queue.add(0, block.count, rows.__getitem__)
        for product in walk.products:
            end = minimum(self.end_key, after + walk.tiling.keys)
            self.queue.add_rows(block.emit, product.streamed, walk.inner, after, end)

    def _clear_rest(self, row: Value) -> None:
        """A tile of a sum may reach into the panel's next vector of rows, and takes its keys."""
        height = panels.height(self.walk.tiling)
        last = minimum((row // height + 1) * height, self.rows) - 1
        for key in each(self.spans.of(row)[1], self.spans.of(last)[1]):
            for tile in self.tiles.values():
                tile.at(row, key).store(vectors.splat(0.0, self.lanes))

    def _weigh(self, block: Block, row: Value, *, is_partial: bool) -> None:
        """Replace the products of a vector of rows by the step's terms."""
        walk, step, lanes = self.walk, self.pointwise, self.lanes
        emit = block.emit.child(
            {walk.outer: clamped(self.first_row + row, lanes, self.first_row + self.rows - 1)}
        )
        varying = [walk.inner, WEIGHT, DOT, *PRODUCTS]
        is_real, span = integers(range(lanes)) < (self.rows - row).to("int32"), self.span(block, row)
        staged_scatter = next((each for each in step.scatters if has_squares(walk, each.address)), None)
        runs = runs_of((each for each in step.scatters if each is not staged_scatter), lanes)
        # What has one address for all of a row's keys is summed in a register first.
        by_row = [run for run in runs if not ex.depends(run.address, walk.inner)]
        by_key = [run for run in runs if ex.depends(run.address, walk.inner)]
        summed = [
            *(value for run in by_row for value in run.values),
            *([] if step.total is None else [step.total]),
        ]
        emit.hoist(
            [*replace(step, scatters=()).expressions, *step.terms, *(run.address for run in by_key)], varying
        )
        squares = Squares(walk, emit, block, span, self.stack["copied"], lanes)
        recall = squares.read(step.expressions if is_partial else [step.score, *step.terms])
        size = sum(ex.depends(node, *varying) for node in ex.walk(*step.expressions))
        unroll, pitch = _KEYS_AT_ONCE if size <= _SHORT_STEP else 1, panels.height(walk.tiling)
        products = dict(zip(PRODUCTS, (product.scores.at(row) for product in self.products), strict=False))
        tiles = {term: tile.at(row) for term, tile in self.tiles.items()}

        if self.dots:
            self.dots.hold(emit)

        def point(key: Value) -> KernelEmitter:
            known = {name: (at + key * pitch).load(lanes) for name, at in products.items()}
            known |= {DOT: self.dots.at(key)} if self.dots else {}
            at = emit.child({**known, walk.inner: block.start + minimum(key, block.count - 1)})
            recall(at, key)
            return at

        def weigh(first: Value, sums: list[Value]) -> list[Value]:
            keys = [first + i for i in range(unroll)]
            if self.dots:
                self.dots.reach(block, first)
            points = list(map(point, keys))
            results = step.evaluate(points, lanes, decay, is_partial=is_partial)
            for key, at, terms in zip(keys, points, results, strict=True):
                for term, tile in tiles.items():
                    (tile + key * pitch).store(terms[term])
                counts = is_real & (key < block.count)
                if staged_scatter is not None:
                    value = terms[staged_scatter.value]  # A lane that pads the rows repeats the last.
                    squares.at(key).store(select(counts, value, 0.0) if staged_scatter.adds else value)
                for run in by_key:
                    add_run(at(run.address), [select(counts, terms[value], 0.0) for value in run.values])
                sums = [old + select(counts, terms[x], 0.0) for old, x in zip(sums, summed, strict=True)]
            return sums

        sums = loop(*span, unroll, [vectors.splat(0.0, lanes)] * len(summed), weigh)
        if staged_scatter is not None and staged_scatter.adds:
            squares.add(staged_scatter.address)
        elif staged_scatter is not None:
            squares.store(staged_scatter.address, staged_scatter.dtype)
        totals = iter(sums)
        for run in by_row:
            add_run(emit(run.address), [next(totals) for _ in run.values])
        if step.total is not None:
            total = self.stack["total"] + row
            total.store(total.load(lanes) + sums[-1])
