"""The prefill schedule: for the scores, query rows lie across the lanes.

The softmax then needs no reduction across lanes. The first product broadcasts elements of K, and the second
broadcasts weights against rows of V, so only Q is transposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention import panels, strips
from rowmax.codegen.cpu.attention.dots import Dots
from rowmax.codegen.cpu.attention.fetch_queue import Queue
from rowmax.codegen.cpu.attention.online import Modifier, Online, StoredScores, with_common_arrays
from rowmax.codegen.cpu.attention.panels import KEY_STEP, Panel, Panels, Span
from rowmax.codegen.cpu.attention.strips import Strips
from rowmax.codegen.cpu.attention.trim import Spans
from rowmax.codegen.cpu.attention.words import Floats, pair_weights
from rowmax.codegen.cpu.attention.workgroup import Arrays, Block
from rowmax.codegen.cpu.microkernel import as_rows
from rowmax.codegen.cpu.rows import clamped, locate
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.matrix import Matrix
from rowmax.codegen.steps import SoftmaxStep
from rowmax.codegen.walk import Walk
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import KEY, ROW
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import each, loop, when
from rowmax.ir.memory import Pointer
from rowmax.ir.types import round_up
from rowmax.ir.value import Value, as_value, ceil_div, maximum, minimum, select
from rowmax.schedule import Tiling


def arrays(tiling: Tiling, depth: int, width: int, copies_keys: bool) -> Arrays:
    """Copies of K and of V take turns in one array."""
    height, lanes = panels.height(tiling), tiling.options["lanes"]
    rows = round_up(tiling.rows, height)
    copied = max(tiling.keys * panels.key_pitch(tiling, depth) * copies_keys, strips.size(tiling, width))
    floats = {**panels.sizes(tiling, depth), "acc": rows * round_up(width, lanes), "copied": copied}
    return {
        **with_common_arrays(floats, tiling, rows, rows // lanes),
        "firsts": ("int64", rows // height),
        "ends": ("int64", rows // lanes),
        "queue": ("int64", _queue_room(tiling)),
        "is_first": ("int64", 1),
    }


def _queue_room(tiling: Tiling) -> int:
    return 2 * (tiling.rows + tiling.keys)


@dataclass(frozen=True)
class _PanelScores:
    """A vector of rows, whose maximum was taken as the scores were stored."""

    stored: StoredScores
    highest: Value

    def row_max(self) -> Value:
        return self.highest

    def weigh(self, weight: Callable[[Value], Value]) -> Value:
        return self.stored.weigh(weight)


class Prefill(Online):
    def __init__(self, walk: Walk, step: SoftmaxStep, emit: KernelEmitter, words: Floats) -> None:
        tiling, (k, v) = walk.tiling, walk.streamed
        super().__init__(walk, step, emit, arrays(tiling, k.columns, v.columns, not words.is_in_place(k)))
        memory, copied = self.stack, self.stack["copied"]
        self.words, self.spans = words, Spans(walk, self.first_row, memory["firsts"], memory["ends"])
        self.queue = queue = Queue(memory["queue"], _queue_room(tiling), (self.q.matrix, k, v))
        scores = Panel(memory["scores"], panels.height(tiling), tiling.keys)
        self.panels = Panels(tiling, self.k, words, queue, memory["q"], scores, copied, memory["highest"])
        self.strips = Strips(tiling, self.v, words, queue, scores, self.acc, copied, memory["rescale"])
        self.scale = emit(self.product.scale)
        self.dots = Dots(self.dot, ROW, self.lanes) if self.dot else None
        # The exponentials of more would spill from 16 registers. It is also the most that one product takes.
        self.keys_at_once = 4 if panels.area(tiling) > 16 else 2

    def begin(self) -> None:
        locate(
            self.emit, ROW, self.first_row, self.rows, ceil_div(self.rows, self.lanes) * self.lanes, self.q
        )
        self.stack["is_first"].store(as_value(1))
        for vector in each(0, ceil_div(self.rows, self.lanes)):
            self.reset(vector)

    def _is_first(self) -> Value:
        """Whether no block has ended. The first one stores its sums, so the accumulator starts unset."""
        return self.stack["is_first"].load().ne(0)

    def rescale(self, row: Value) -> None:
        with when(self._is_first()):
            self.acc.clear(row)
        super().rescale(row)

    def end(self) -> None:
        for row in each(0, select(self._is_first(), self.rows, 0)):
            self.acc.clear(row)

    def step(self, block: Block) -> None:
        padded, height = ceil_div(block.count, KEY_STEP) * KEY_STEP, self.panels.height
        is_first = self._is_first()
        locate(block.emit, KEY, block.start, block.count, padded, self.k, self.v)
        self._fill_queue(block, is_first)
        self.panels.load_keys(padded)
        for panel in each(0, self.rows, height):
            end = minimum(panel + height, self.rows)
            with when(is_first):  # As late as this, the rows have been prefetched.
                for row in each(panel, end, self.lanes):
                    self.panels.load_queries(self.q, row, self.scale)
            if self.softmax.has_mask:
                self.spans.trim(block, panel, end)
            scale = self.scale if self.words.elements > 1 else None
            self.panels.score(panel, end, lambda row: self.span(block, row), scale)
            for row in each(panel, end, self.lanes):
                self._softmax_step(block, row, self.span(block, end - 1)[1])
        self.accumulate(block)
        self.stack["is_first"].store(as_value(0))

    def _fill_queue(self, block: Block, is_first: Value) -> None:
        """With what will be read next, in that order."""
        walk, queue, after = self.walk, self.queue, block.start + block.count
        q, k, keys = self.q.matrix, self.k.matrix, walk.tiling.keys

        def add(emit: KernelEmitter, matrix: Matrix, index: Expr, first: Value, count: Value) -> None:
            queue.add_rows(emit, matrix, index, first, first + count)

        queue.clear()
        queue.add(self.panels.height, select(is_first, self.rows, 0), self.q.__getitem__)
        queue.add(0, select(self.v.lies_in(self.k), 0, block.count), self.v.__getitem__)
        add(block.emit, k, KEY, after, minimum(self.end_key - after, keys))
        is_last = self.end_key - after < keys // 2  # Or the last is too short to fetch much.
        add(self.emit, walk.stores[0].matrix, ROW, self.first_row, select(is_last, self.rows, 0))
        # A thread takes runs of workgroups. The next may not exist, so nothing may be looked up for it.
        if not any(expr.op == "load" for expr in ex.walk(walk.first, q.address, k.address)):
            ahead = self.emit.child({walk.workgroup: self.emit(walk.workgroup) + 1})
            add(ahead, q, ROW, ahead(walk.first), select(is_last, self.panels.height, 0))
            add(ahead, k, KEY, self.emit(walk.start), select(is_last, keys, 0))

    def span(self, block: Block, row: Value) -> Span:
        return self.spans.of(row) if self.softmax.has_mask else (0, block.count)

    def _softmax_step(self, block: Block, row: Value, panel_end: Value) -> None:
        (first, end), scores, pitch = self.span(block, row), self.panels.scores.at(row), self.panels.height
        lanes, at_once, highest = self.lanes, self.keys_at_once, self.stack["highest"] + row

        def at_rows() -> KernelEmitter:
            return block.emit.child(
                {ROW: clamped(self.first_row + row, lanes, self.first_row + self.rows - 1)}
            )

        for is_partial in self.modifications(block):
            emit = at_rows()
            modify = self.modifier(emit, is_partial, self.dots.in_order(emit, block) if self.dots else None)

            def step(key: Value, state: list[Value], modify: Modifier = modify) -> list[Value]:
                return [maximum(modify(scores + key * pitch, block.start + key), state[0])]

            highest.store(loop(first, end, 1, [vectors.splat(LOWEST, lanes)], step)[0])
        padded = ceil_div(end, at_once) * at_once
        for key in each(end, padded):
            (scores + key * pitch).store(vectors.splat(-math.inf, lanes))
        # A tile of the second product may reach into the next vector, and takes its keys.
        if self.softmax.has_mask:
            for key in each(padded, ceil_div(panel_end, at_once) * at_once):
                (scores + key * pitch).store(vectors.splat(0.0, lanes))
        stored = StoredScores(scores, first, end, lanes, pitch, at_once)
        self.advance(row // lanes, _PanelScores(stored, highest.load(lanes)))
        if self.softmax.has_dropout:
            drop = self.dropper(at_rows())
            for key in each(first, end):
                drop(scores + key * pitch, block.start + key)

    def accumulate_all(self, block: Block) -> None:
        if self.words.elements > 1:  # The softmax has padded the weights with zeros.
            for row in each(0, self.rows, self.lanes):
                for key in each(*self.span(block, row), 2 * self.words.steps):
                    places = [self.weight(row, key + i) for i in range(2 * self.words.steps)]
                    pairs = as_rows([place.load(self.lanes) for place in places], 2)
                    words = self.words.of_steps([pair_weights(pair) for pair in pairs])
                    for place, word in zip(places[::2], words, strict=True):
                        place.store(word)
        self.strips.accumulate(self.rows, block.count, lambda row: self.span(block, row), self._is_first())

    def weight(self, row: Value, key: Value) -> Pointer:
        return self.panels.scores.at(row, key)

    def of_row(self, name: str, row: Value) -> Value:
        return (self.stack[name] + row).load().splat(self.lanes)
