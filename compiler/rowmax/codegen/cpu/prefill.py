"""The prefill schedule: for the scores, query rows lie across the lanes.

The softmax then needs no reduction across lanes. The first product broadcasts elements of K, and the second
broadcasts weights against rows of V, so only Q is transposed.
"""

from __future__ import annotations

import math

from rowmax.codegen.cpu import panels, strips, vectors
from rowmax.codegen.cpu.lookahead import Queue
from rowmax.codegen.cpu.panels import KEY_STEP, Panels, Span
from rowmax.codegen.cpu.rows import locate
from rowmax.codegen.cpu.strips import Strips
from rowmax.codegen.cpu.trim import trim
from rowmax.codegen.cpu.words import Floats, pair_weights
from rowmax.codegen.cpu.workgroup import Arrays, Block, StoredScores, Workgroup, with_common_arrays
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.keyloop import KeyLoop
from rowmax.ir.control import each, when
from rowmax.ir.memory import Pointer
from rowmax.ir.types import round_up
from rowmax.ir.value import Value, as_value, ceil_div, integers, minimum, select
from rowmax.schedule import Tiling
from rowmax.trace.variables import KEY, ROW

_KEYS_AT_ONCE = 4


def arrays(tiling: Tiling, depth: int, width: int, copies_keys: bool) -> Arrays:
    """Copies of K and of V take turns in one array."""
    height, lanes = panels.height(tiling), tiling.options["lanes"]
    rows = round_up(tiling.rows, height)
    copied = max(tiling.keys * panels.key_pitch(tiling, depth) * copies_keys, strips.size(tiling, width))
    floats = {**panels.sizes(tiling, depth), "acc": rows * round_up(width, lanes), "copied": copied}
    return {
        **with_common_arrays(floats, tiling, rows, rows // lanes),
        "spans": ("int64", 2 * rows // height),
        "queue": ("int64", tiling.rows + tiling.keys + max(tiling.rows, tiling.keys) + Queue.SLACK),
        "is_first": ("int64", 1),
    }


class Prefill(Workgroup):
    def __init__(self, loop: KeyLoop, emit: KernelEmitter, words: Floats) -> None:
        tiling = loop.tiling
        super().__init__(
            loop, emit, arrays(tiling, loop.q.columns, loop.v.columns, not words.is_in_place(loop.k))
        )
        self.words, self.queue = words, Queue(self.stack["queue"], (loop.q, loop.k, loop.v))
        self.panels = Panels(tiling, self.k, self.stack, words, self.queue)
        self.strips = Strips(tiling, self.v, self.stack["copied"], words, self.panels, self.acc)
        self.scale = emit(loop.scale)

    def padded_rows(self) -> Value:
        return ceil_div(self.rows, self.lanes) * self.lanes

    def begin(self) -> None:
        self.stack["is_first"].store(as_value(1))
        for vector in each(0, ceil_div(self.rows, self.lanes)):
            self.reset(vector)
        for row in each(0, self.rows):
            self.acc.clear(row)

    def step(self, block: Block) -> None:
        padded, height = ceil_div(block.count, KEY_STEP) * KEY_STEP, self.panels.height
        is_first = self.stack["is_first"].load().ne(0)
        self.stack["is_first"].store(as_value(0))
        locate(block.emit, KEY, block.start, block.count, padded, self.k, self.v)
        self._fill_queue(block, is_first)
        self.panels.load_keys(padded)
        for panel in each(0, self.rows, height):
            end = minimum(panel + height, self.rows)
            with when(is_first):  # As late as this, all but the first panel's rows have been prefetched.
                for row in each(panel, end, self.lanes):
                    self.panels.load_queries(self.q, row, self.scale)
            if self.has_mask:
                limits = trim(self.loop.keep, block, self.first_row + panel, self.first_row + end - 1)
                for i, limit in enumerate(limits):
                    (self._span_of(panel) + i).store(limit)
            span = self.span(block, panel)
            self.panels.score(panel, end, span, self.scale)
            for row in each(panel, end, self.lanes):
                self._soften(block, row, span)
        self.accumulate(block)

    def _fill_queue(self, block: Block, is_first: Value) -> None:
        """With what will be read next, in that order."""
        loop, queue, after = self.loop, self.queue, block.start + block.count
        queue.clear()
        queue.add(self.panels.height, select(is_first, self.rows, 0), self.q.__getitem__)
        queue.add(0, block.count, self.v.__getitem__)
        end = minimum(after + loop.tiling.keys, self.end_key)
        queue.add(after, end, lambda key: block.emit.child({KEY: key})(loop.k.address))
        out = loop.stores[0].matrix.address
        rows = select(after < self.end_key, 0, self.rows)
        queue.add(self.first_row, self.first_row + rows, lambda row: self.emit.child({ROW: row})(out))
        queue.close()

    def _span_of(self, row: Value) -> Pointer:
        return self.stack["spans"] + row // self.panels.height * 2

    def span(self, block: Block, row: Value) -> Span:
        if not self.has_mask:
            return 0, block.count
        return self._span_of(row).load(), (self._span_of(row) + 1).load()

    def _soften(self, block: Block, row: Value, span: Span) -> None:
        (first, end), scores, pitch = span, self.panels.at("scores", row), self.panels.height
        for is_partial in self.modifications(block):
            last = (self.first_row + self.rows - 1).to("int32")
            rows = minimum(integers(range(self.lanes)) + (self.first_row + row).to("int32"), last)
            modify = self.modifier(block.emit.child({ROW: rows}), is_partial)
            for key in each(first, end):
                modify(scores + key * pitch, block.start + key)
        for key in each(end, ceil_div(end, _KEYS_AT_ONCE) * _KEYS_AT_ONCE):
            (scores + key * pitch).store(vectors.splat(-math.inf, self.lanes))
        self.advance(row // self.lanes, StoredScores(scores, first, end, self.lanes, pitch, _KEYS_AT_ONCE))

    def accumulate_all(self, block: Block) -> None:
        if self.words.elements > 1:  # The softmax has padded the weights with zeros to a whole pair.
            for row in each(0, self.rows, self.lanes):
                for key in each(*self.span(block, row), 2):
                    pair = [self.weight(row, key + i) for i in (0, 1)]
                    pair[0].store(pair_weights([place.load(self.lanes) for place in pair]))
        self.strips.accumulate(
            self.rows, block.count, lambda row: self.span(block, row), self.stack["rescale"]
        )

    def weight(self, row: Value, key: Value) -> Pointer:
        return self.panels.at("scores", row) + key * self.panels.height

    def of_row(self, name: str, row: Value) -> Value:
        return (self.stack[name] + row).load().splat(self.lanes)
