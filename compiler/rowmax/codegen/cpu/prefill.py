"""The prefill schedule: query rows across the lanes.

The softmax then needs no reduction across lanes, and both products broadcast elements of K or V against
vectors of rows. Q and the accumulator are kept transposed, as [row vector][column][lane].
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from rowmax.codegen.cpu import vectors
from rowmax.codegen.cpu.microkernel import as_rows, outer_product
from rowmax.codegen.cpu.rows import Rows, chunks, fold_chunks, fold_unrolled, round_up
from rowmax.codegen.cpu.workgroup import Arrays, Block, StoredScores, Workgroup, is_finite
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.keyloop import KeyLoop, Store
from rowmax.ir.control import branch, each, loop, repeat_while, when
from rowmax.ir.memory import Pointer
from rowmax.ir.value import Integer, Value, as_value, ceil_div, fma, integers, maximum, minimum, select
from rowmax.schedule import Tiling
from rowmax.trace import expr as ex
from rowmax.trace.bounds import bounds
from rowmax.trace.variables import ACC, COLUMN, KEY, PEAK, ROW, TOTAL

KEY_STEP = 8
"""Blocks are trimmed and padded to multiples of this, which every register tile's keys divide."""
_UNROLL = 4


def _pitch(columns: int, lanes: int) -> int:
    """The distance between packed rows. A power of two would put a column in very few cache sets."""
    padded = round_up(columns, lanes)
    return padded + lanes if padded % 64 == 0 else padded


def arrays(tiling: Tiling, depth: int, width: int) -> Arrays:
    rows, keys, lanes = tiling.rows, tiling.keys, tiling.options["lanes"]
    floats = {
        "q": rows * depth,
        "acc": rows * width,
        "scores": rows * keys,
        "packed": keys * _pitch(max(depth, width), lanes),
        **dict.fromkeys(("peak", "total", "rescale"), rows),
    }
    integers = {
        "rows": rows,
        "k_rows": keys,
        "v_rows": keys,
        "next_rows": 2 * keys + 1,
        "spans": 2 * rows // lanes,
    }
    return {name: ("float32", n) for name, n in floats.items()} | {
        name: ("int64", n) for name, n in integers.items()
    }


class Prefill(Workgroup):
    def __init__(self, loop: KeyLoop, emit: KernelEmitter) -> None:
        self.depth, self.width = loop.q.columns, loop.v.columns
        super().__init__(loop, emit, arrays(loop.tiling, self.depth, self.width))
        self.panel, self.broadcasts = loop.tiling.options["panel"], loop.tiling.options["broadcasts"]
        self.vectors = ceil_div(self.rows, self.lanes)

    def padded_rows(self) -> Value:
        return self.vectors * self.lanes

    def _at(self, name: str, vector: Integer, index: Integer = 0) -> Pointer:
        length = {"q": self.depth, "acc": self.width, "scores": self.loop.tiling.keys}[name]
        return self.stack[name] + (vector * length + index) * self.lanes

    def _at_rows(self, emit: KernelEmitter, vector: Value) -> KernelEmitter:
        first = (self.first_row + vector * self.lanes).to("int32")
        last = (self.first_row + self.rows - 1).to("int32")
        return emit.child({ROW: minimum(integers(range(self.lanes)) + first, last)})

    def _panels(self) -> Iterator[tuple[Value, int, int]]:
        """The first vector, the vectors and the broadcasts of each register tile. Narrow ones take the rest."""
        whole = self.vectors // self.panel * self.panel
        yield from ((vector, self.panel, self.broadcasts) for vector in each(0, whole, self.panel))
        if self.panel > 1:
            yield from ((vector, 1, KEY_STEP) for vector in each(whole, self.vectors))

    def begin(self, q: Rows) -> None:
        lanes, scale = self.lanes, self.emit(self.loop.scale)
        for vector in each(0, self.vectors):
            rows = [q[vector * lanes + lane] for lane in range(lanes)]
            for column, count in chunks(self.depth, lanes):
                columns = vectors.transpose([q.load(row, column, count) for row in rows])
                for i in range(count):
                    self._at("q", vector, column + i).store(columns[i] * scale)
            for column in each(0, self.width):
                self._at("acc", vector, column).store(vectors.splat(0.0, lanes))
            self.reset(vector)

    def step(self, block: Block) -> None:
        padded = ceil_div(block.count, KEY_STEP) * KEY_STEP
        self.k.locate(block.emit, KEY, block.start, block.count, padded)
        self.v.locate(block.emit, KEY, block.start, block.count, padded)
        work = self.vectors * padded * (self.depth + self.width)
        self.lookahead.begin(block.emit, block.start, self.end_key, work)
        if self.has_mask:
            self._trim(block)
        if not self.k.is_dense_f32:
            self._pack(self.k, padded)
        for vector, count, broadcasts in self._panels():
            self._score(vector, count, broadcasts, *self._span(block, vector))
        for vector in each(0, self.vectors):
            self._soften(block, vector, *self._span(block, vector))
        poison = self._pack(self.v, block.count)
        is_plain = ~block.is_partial | is_finite(poison) if self.has_mask else as_value(True)
        with when(is_plain):
            for vector, count, broadcasts in self._panels():
                for column, size in chunks(self.width, broadcasts):
                    self._accumulate(block, vector, count, column, size)
        if self.has_mask:
            with when(~is_plain):
                for vector in each(0, self.vectors):
                    self._accumulate_kept(block, vector, *self._span(block, vector))

    def _span(self, block: Block, vector: Value) -> tuple[Integer, Value]:
        """The keys of the block that a vector's panel works on."""
        if not self.has_mask:
            return 0, block.count
        span = self.stack["spans"] + vector // self.panel * 2
        return span.load(), (span + 1).load()

    def _trim(self, block: Block) -> None:
        """Cut from both ends of a partial block the keys that no row of a panel keeps."""
        keep, rows = self.loop.keep, self.panel * self.lanes
        reads_scores = any(
            e.op == "load" and ex.depends(e, ROW) and ex.depends(e, KEY) for e in ex.walk(keep)
        )

        def trimmed(row: Value) -> list[Value]:
            last_row = self.first_row + minimum(row + rows, self.rows) - 1
            row_range = (_index(self.first_row + row), _index(last_row))

            def is_dead(first: Value, end: Value) -> Value:
                keys = (_index(block.start + first), _index(block.start + end - 1))
                return ~block.emit.child()(
                    bounds(keep, {ROW: row_range, KEY: keys}, scan=not reads_scores)[1]
                )

            def last_step(end: Value) -> Value:
                return (end - 1) // KEY_STEP * KEY_STEP

            def ends_dead(state: list[Value]) -> Value:
                end = maximum(state[0], 1)
                return (state[0] > 0) & is_dead(last_step(end), end)

            def starts_dead(state: list[Value]) -> Value:
                first = minimum(state[0], block.count - 1)
                return (state[0] + KEY_STEP < end) & is_dead(first, minimum(first + KEY_STEP, block.count))

            (end,) = repeat_while([block.count], ends_dead, lambda state: [last_step(state[0])])
            (first,) = repeat_while([as_value(0)], starts_dead, lambda state: [state[0] + KEY_STEP])
            return [first, end]

        for row in each(0, self.rows, rows):
            span = branch(block.is_partial, [as_value(0), block.count], lambda row=row: trimmed(row))  # type: ignore[misc]
            for i, limit in enumerate(span):
                (self.stack["spans"] + (row // rows * 2 + i)).store(limit)

    def _pack(self, source: Rows, count: Value) -> Value:
        """Copy rows to the stack as f32. Gives a sum of zeros that is NaN if an element is not finite."""
        columns, lanes = source.matrix.columns, self.lanes

        def copy_row(key: Value, state: list[Value]) -> list[Value]:
            row, target = source[key], self._packed(columns, key)

            def copy(start: Integer, size: int, state: list[Value]) -> list[Value]:
                values = [source.load(row, start + i, min(lanes, size - i)) for i in range(0, size, lanes)]
                for i, value in enumerate(values):
                    (target + (start + i * lanes)).store(value)
                # A sum that overflows only sends finite values down the careful path.
                return [fma(vectors.tree(Value.__add__, values), 0.0, state[0])]

            return fold_chunks(columns, 16 * lanes, state, copy)

        return loop(0, count, 1, [vectors.splat(0.0, lanes)], copy_row)[0]

    def _packed(self, columns: int, key: Integer) -> Pointer:
        return self.stack["packed"] + key * _pitch(columns, self.lanes)

    def _score(self, vector: Value, count: int, broadcasts: int, first: Integer, end: Value) -> None:
        q = self._at("q", vector)
        for key in each(first, end, broadcasts):
            if self.k.is_dense_f32:
                keys = [Pointer.at(self.k[key + i], "float32") for i in range(broadcasts)]
            else:
                keys = [
                    self._packed(self.depth, key) + i * _pitch(self.depth, self.lanes)
                    for i in range(broadcasts)
                ]

            def multiply(
                start: Integer, size: int, acc: list[Value], keys: list[Pointer] = keys
            ) -> list[Value]:
                at, rows = q + start * self.lanes, [row + start for row in keys]
                self.lookahead.advance(size * broadcasts * count, count * (self.depth + self.width))
                for d in range(size):
                    queries = [
                        (at + (j * self.depth + d) * self.lanes).load(self.lanes) for j in range(count)
                    ]
                    acc = outer_product(acc, [row + d for row in rows], queries)
                return acc

            acc = fold_chunks(
                self.depth, _UNROLL, [vectors.splat(0.0, self.lanes)] * (broadcasts * count), multiply
            )
            scores = self._at("scores", vector, key)
            for i, row in enumerate(as_rows(acc, count)):
                for j, value in enumerate(row):
                    (scores + (j * self.loop.tiling.keys + i) * self.lanes).store(value)

    def _soften(self, block: Block, vector: Value, first: Integer, end: Value) -> None:
        for is_partial in self.modifications(block):
            modify = self.modifier(self._at_rows(block.emit, vector), is_partial)
            for key in each(first, end):
                modify(self._at("scores", vector, key), block.start + key)
        for key in each(end, ceil_div(end, _UNROLL) * _UNROLL):
            self._at("scores", vector, key).store(vectors.splat(-math.inf, self.lanes))
        self.advance(vector, StoredScores(self._at("scores", vector), first, end, self.lanes, _UNROLL))

    def _accumulate(self, block: Block, vector: Value, count: int, column: Integer, size: int) -> None:
        lanes, keys, pitch = self.lanes, self.loop.tiling.keys, _pitch(self.width, self.lanes)
        start = self._at("acc", vector, column)
        tile = [start + (j * self.width + i) * lanes for i in range(size) for j in range(count)]
        rescale = [(self.stack["rescale"] + (vector + j) * lanes).load(lanes) for j in range(count)]

        def multiply(key: Value, unroll: int, acc: list[Value]) -> list[Value]:
            scores, values = self._at("scores", vector, key), self._packed(self.width, key) + column
            self.lookahead.advance(unroll * size * count, count * (self.depth + self.width))
            for u in range(unroll):
                weights = [(scores + (j * keys + u) * lanes).load(lanes) for j in range(count)]
                acc = outer_product(acc, [values + (u * pitch + i) for i in range(size)], weights)
            return acc

        acc = [at.load(lanes) * rescale[n % count] for n, at in enumerate(tile)]
        acc = fold_unrolled(*self._span(block, vector), _UNROLL, acc, multiply)
        for at, value in zip(tile, acc, strict=True):
            at.store(value)

    def _accumulate_kept(self, block: Block, vector: Value, first: Integer, end: Value) -> None:
        """The slow way, for a V that is not finite: 0 times NaN would reach rows that exclude the key."""
        lanes, at_rows = self.lanes, self._at_rows(block.emit, vector)
        rescale = (self.stack["rescale"] + vector * lanes).load(lanes)
        for column in each(0, self.width):

            def add(key: Value, state: list[Value], column: Value = column) -> list[Value]:
                weight = self._at("scores", vector, key).load(lanes)
                total = fma(weight, (self._packed(self.width, key) + column).load(), state[0])
                return [select(at_rows.child({KEY: block.start + key})(self.loop.keep), total, state[0])]

            acc = self._at("acc", vector, column)
            acc.store(loop(first, end, 1, [acc.load(lanes) * rescale], add)[0])

    def write(self, store: Store, out: Rows) -> None:
        lanes = self.lanes
        for vector in each(0, self.vectors):
            state = self.state(vector)
            emit = self._at_rows(self.emit, vector).child({PEAK: state.peak, TOTAL: state.total})
            emit.hoist([store.value], [ACC, COLUMN])
            rows = [out[vector * lanes + lane] for lane in range(lanes)]
            for column, count in chunks(out.matrix.columns, lanes):
                values = []
                for i in range(count):
                    acc = self._at("acc", vector, column + i).load(lanes)
                    values.append(
                        emit.child({ACC: acc, COLUMN: as_value(column + i)})(store.value).splat(lanes)
                    )
                # Lanes past the last row repeat it, so they write the same values to the same place.
                for row, value in zip(
                    rows, vectors.transpose(values + values[:1] * (lanes - count)), strict=True
                ):
                    out.store(row, column, count, value)


def _index(value: Value) -> ex.Expr:
    """A row or a key, with the range that the analysis needs to know."""
    return ex.clamp(ex.var(value), 0, ex.MAX_EXTENT)
