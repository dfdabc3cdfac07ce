"""The prefill schedule: query rows across the lanes.

The softmax then needs no reduction across lanes, and both products broadcast elements of K or V against
vectors of rows. Only Q and the output are transposed.
"""

from __future__ import annotations

import math

from rowmax.codegen.cpu import panels, vectors
from rowmax.codegen.cpu.panels import KEY_STEP, Panels, Span
from rowmax.codegen.cpu.rows import Rows, chunks, locate
from rowmax.codegen.cpu.trim import trim
from rowmax.codegen.cpu.words import Floats
from rowmax.codegen.cpu.workgroup import Arrays, Block, StoredScores, Workgroup, is_finite, with_common_arrays
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.keyloop import KeyLoop, Store
from rowmax.ir.control import each
from rowmax.ir.value import Value, as_value, ceil_div, fma, integers, minimum, select
from rowmax.schedule import Tiling
from rowmax.trace.variables import ACC, COLUMN, KEY, PEAK, ROW, TOTAL

_KEYS_AT_ONCE = 4


def arrays(tiling: Tiling, depth: int, width: int) -> Arrays:
    units = tiling.rows // tiling.options["lanes"]
    common = with_common_arrays(panels.sizes(tiling, depth, width), tiling, tiling.rows, units)
    return {**common, "spans": ("int64", 2 * units)}


class Prefill(Workgroup):
    def __init__(self, loop: KeyLoop, emit: KernelEmitter, words: Floats) -> None:
        super().__init__(loop, emit, arrays(loop.tiling, loop.q.columns, loop.v.columns))
        self.panels = Panels(loop.tiling, self.k, self.v, self.stack, words, self.lookahead)
        self.vectors, self.scale = ceil_div(self.rows, self.lanes), emit(loop.scale)

    def padded_rows(self) -> Value:
        return self.vectors * self.lanes

    def _at_rows(self, emit: KernelEmitter, vector: Value) -> KernelEmitter:
        first = (self.first_row + vector * self.lanes).to("int32")
        last = (self.first_row + self.rows - 1).to("int32")
        return emit.child({ROW: minimum(integers(range(self.lanes)) + first, last)})

    def begin(self, q: Rows) -> None:
        for vector in each(0, self.vectors):
            self.panels.load_queries(q, vector, self.scale)
            for column in each(0, self.loop.v.columns):
                self.panels.at("acc", vector, column).store(vectors.splat(0.0, self.lanes))
            self.reset(vector)

    def step(self, block: Block) -> None:
        padded = ceil_div(block.count, KEY_STEP) * KEY_STEP
        locate(block.emit, KEY, block.start, block.count, padded, self.k, self.v)
        self.lookahead.begin(block.emit, block.start, self.end_key, self.panels.work(self.vectors, padded))
        if self.has_mask:
            self._trim(block)
        self.panels.load_keys(padded)
        for panel in self.panels.each(self.vectors):
            self.panels.score(panel, self._span(block, panel.vector), self.scale)
        for vector in each(0, self.vectors):
            self._soften(block, vector)
        poison = self.panels.load_values(block.count)
        for is_careful in self.accumulations(block, lambda: is_finite(poison)):
            if is_careful:
                for vector in each(0, self.vectors):
                    self._accumulate_kept(block, vector)
            else:
                for panel in self.panels.each(self.vectors):
                    self.panels.accumulate(panel, self._span(block, panel.vector))

    def _trim(self, block: Block) -> None:
        rows = self.loop.tiling.options["panel"] * self.lanes
        for row in each(0, self.rows, rows):
            last_row = self.first_row + minimum(row + rows, self.rows) - 1
            for i, limit in enumerate(trim(self.loop.keep, block, self.first_row + row, last_row)):
                (self.stack["spans"] + (row // rows * 2 + i)).store(limit)

    def _span(self, block: Block, vector: Value) -> Span:
        if not self.has_mask:
            return 0, block.count
        span = self.stack["spans"] + vector // self.loop.tiling.options["panel"] * 2
        return span.load(), (span + 1).load()

    def _soften(self, block: Block, vector: Value) -> None:
        (first, end), scores = self._span(block, vector), self.panels.at("scores", vector)
        for is_partial in self.modifications(block):
            modify = self.modifier(self._at_rows(block.emit, vector), is_partial)
            for key in each(first, end):
                modify(scores + key * self.lanes, block.start + key)
        for key in each(end, ceil_div(end, _KEYS_AT_ONCE) * _KEYS_AT_ONCE):
            (scores + key * self.lanes).store(vectors.splat(-math.inf, self.lanes))
        self.advance(vector, StoredScores(scores, first, end, self.lanes, _KEYS_AT_ONCE))

    def _accumulate_kept(self, block: Block, vector: Value) -> None:
        lanes, at_rows = self.lanes, self._at_rows(block.emit, vector)
        rescale = (self.stack["rescale"] + vector * lanes).load(lanes)
        for column in each(0, self.loop.v.columns):
            acc = self.panels.at("acc", vector, column)
            acc.store(acc.load(lanes) * rescale)
            for key in each(*self._span(block, vector)):
                weight, old = self.panels.at("scores", vector, key).load(lanes), acc.load(lanes)
                new = fma(weight, self.v.load(self.v[key], column, 1)[0], old)
                acc.store(select(at_rows.child({KEY: block.start + key})(self.loop.keep), new, old))

    def write(self, store: Store, out: Rows) -> None:
        lanes = self.lanes
        for vector in each(0, self.vectors):
            state = self.state(vector)
            emit = self._at_rows(self.emit, vector).child({PEAK: state.peak, TOTAL: state.total})
            emit.hoist([store.value], [ACC, COLUMN])
            rows = [out[vector * lanes + lane] for lane in range(lanes)]
            for column, count in chunks(out.matrix.columns, lanes):
                values = []
                for index in (as_value(column + i) for i in range(count)):
                    acc = self.panels.at("acc", vector, index).load(lanes)
                    values.append(emit.child({ACC: acc, COLUMN: index})(store.value).splat(lanes))
                transposed = vectors.transpose(values + values[:1] * (lanes - count))
                # Lanes past the last row repeat it, so they write the same values to the same place.
                for row, value in zip(rows, transposed, strict=True):
                    out.store(row, column, count, value)
