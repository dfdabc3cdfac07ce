"""The decode schedule: the head dim across the lanes, for a few rows.

K and V are read once, in place, for all the query heads of a group, and widened in registers.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from rowmax.codegen import vectors
from rowmax.codegen.cpu.attention import dots, lookahead
from rowmax.codegen.cpu.attention.accumulator import Accumulator
from rowmax.codegen.cpu.attention.decode_schedule import state_rows
from rowmax.codegen.cpu.attention.online import Online, with_common_arrays
from rowmax.codegen.cpu.attention.workgroup import Arrays, Block
from rowmax.codegen.cpu.microkernel import add_outer, as_rows, lane_of, outer_product
from rowmax.codegen.cpu.rows import chunks, fold_chunks, fold_unrolled, locate
from rowmax.codegen.cpu.transposes import lane_sums
from rowmax.codegen.emitter import KernelEmitter
from rowmax.codegen.steps import SoftmaxStep
from rowmax.codegen.walk import Walk
from rowmax.expr.variables import HEAD, ROW
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import each
from rowmax.ir.memory import Pointer
from rowmax.ir.types import round_up
from rowmax.ir.value import (
    Integer,
    Value,
    as_value,
    ceil_div,
    fma,
    integers,
    maximum,
    minimum,
    select,
    shuffle,
)
from rowmax.schedule import Tiling

_VECTORS_PER_STEP = 8
_WEIGHED_AT_ONCE = 3


def _streams(tiling: Tiling) -> int:
    """The keys, or the vectors of columns, of a register tile."""
    lanes, panel, most = (tiling.options[name] for name in ("lanes", "panel", "streams"))
    # AVX2's 16 registers hold the sums, a vector of each stream, and one of a row. A lone row needs less.
    return min(most, max(15 // (panel + 1), 1)) if lanes == 8 and panel > 1 else most


def _pitch(tiling: Tiling) -> int:
    """Of the scores. A tile of keys is stored as a power of two, so the last may reach past the block."""
    streams = _streams(tiling)
    return tiling.keys + 16 * (_stored(streams) > streams)


def _stored(keys: int) -> int:
    return 1 << (keys - 1).bit_length()


def arrays(tiling: Tiling, depth: int, width: int) -> Arrays:
    rows, lanes = round_up(tiling.rows, tiling.options["panel"]), tiling.options["lanes"]
    kept = state_rows(tiling, depth, width)
    floats = {"q": kept * round_up(depth, lanes), "acc": kept * round_up(width, lanes)}
    common = with_common_arrays({**floats, "scores": rows * _pitch(tiling)}, tiling, rows, kept)
    return {**common, "next_rows": ("int64", lookahead.room(tiling.keys))}


def _strips(width: int, most: int, lanes: int) -> Iterator[tuple[Integer, int]]:
    """`chunks` of at most `most` vectors, and about equal: a narrow one would wait for its own sums."""
    count = -(-width // lanes)
    narrow, wider = divmod(count, -(-count // most))
    first = min(wider * (narrow + 1) * lanes, width)
    yield from chunks(first, (narrow + 1) * lanes)
    for start, size in chunks(width - first, narrow * lanes):
        yield start + first, size


@dataclass(frozen=True)
class _RowScores:
    """One row, with keys across the lanes. Its sum stays spread over the lanes until the end."""

    places: list[Pointer]
    lanes: int

    def row_max(self) -> Value:
        # A NaN can hide a neighbour from the maximum, but its own weight makes the row NaN regardless.
        highest = vectors.tree(maximum, [at.load(self.lanes) for at in self.places])
        return vectors.across(maximum, maximum(highest, LOWEST))

    def weigh(self, weight: Callable[[Value], Value]) -> Value:
        weights: list[Value] = []
        for first in range(0, len(self.places), _WEIGHED_AT_ONCE):
            # As one long vector, so that LLVM interleaves the dependent instructions of its parts.
            places = self.places[first : first + _WEIGHED_AT_ONCE]
            weights += vectors.parts(weight(vectors.join([at.load(self.lanes) for at in places])), self.lanes)
            for at, value in zip(places, weights[first:], strict=True):
                at.store(value)
        return vectors.tree(operator.add, weights)


class Decode(Online):
    def __init__(self, walk: Walk, step: SoftmaxStep, emit: KernelEmitter) -> None:
        self.depth, self.width = (matrix.columns for matrix in walk.streamed)
        super().__init__(walk, step, emit, arrays(walk.tiling, self.depth, self.width))
        self.panel, self.streams = walk.tiling.options["panel"], _streams(walk.tiling)
        self.keys, self.v_factor = walk.tiling.keys, self.v.factor
        twice = bool(walk.tiling.options.get("twice"))
        self.member = as_value(0)
        """Which of the workgroup's heads this is."""
        self.members = emit(walk.heads[1] - walk.heads[0]) if walk.heads else None
        self.lookahead = lookahead.Lookahead(
            self.emit, self.keys, self.stack["next_rows"], (self.k, self.v), self.members, twice=twice
        )

    def heads(self) -> Iterator[Self]:
        if self.members is None:
            yield self
            return
        lanes = self.lanes
        pitches = {"q": round_up(self.depth, lanes), "acc": self.acc.pitch, "peak": lanes, "total": lanes}
        for member in each(0, self.members):
            head, first = copy.copy(self), member * self.padded_rows()
            head.member, head.emit = member, self.emit.child({HEAD: self.emit(HEAD) + member})
            head.stack = self.stack | {name: self.stack[name] + first * n for name, n in pitches.items()}
            head.acc = Accumulator(head.stack["acc"], self.width, lanes)
            head.accs = [head.acc]
            yield head

    def padded_rows(self) -> Value:
        return ceil_div(self.rows, self.panel) * self.panel

    def _at(self, name: str, row: Integer, index: Integer = 0) -> Pointer:
        length = {"q": self.depth, "scores": _pitch(self.walk.tiling)}[name]
        return self.stack[name] + (row * round_up(length, self.lanes) + index)

    def begin(self) -> None:
        q, scale = self.q, self.emit(self.product.scale)
        locate(self.emit, ROW, self.first_row, self.rows, self.padded_rows(), q)
        for row in each(0, self.padded_rows()):
            for column, count in chunks(self.depth, self.lanes):
                self._at("q", row, column).store(q.load(q[row], column, count) * scale * self.k.factor)
            self.acc.clear(row)
            self.reset(row)

    def step(self, block: Block) -> None:
        padded = ceil_div(block.count, self.streams) * self.streams
        panels = ceil_div(self.rows, self.panel)
        work = panels * padded * (self.depth + self.width)
        self.lookahead.begin(block.start, self.end_key, self.member, work)
        # Panels are the inner loop of both products, so that K and V leave the second cache only once.
        for key in each(0, block.count, self.streams):
            keys = [key + i for i in range(self.streams)]
            if self.keys % self.streams:
                keys = [minimum(each_key, self.keys - 1) for each_key in keys]
            addresses = [self.k[each_key] for each_key in keys]
            for row in each(0, self.rows, self.panel):
                self._score(row, key, addresses)
        for row in each(0, self.padded_rows()):
            self._softmax_step(block, row)
        self.accumulate(block)

    def accumulate_all(self, block: Block) -> None:
        for column, size in _strips(self.width, self.streams, self.lanes):
            for row in each(0, self.rows, self.panel):
                self._accumulate(block, row, column, size)

    def _at_row(self, emit: KernelEmitter, row: Value) -> KernelEmitter:
        return emit.child({ROW: self.first_row + minimum(row, self.rows - 1)})

    def _score(self, row: Value, key: Value, addresses: list[Value]) -> None:
        lanes, streams = self.lanes, self.streams

        def multiply(start: Integer, size: int, acc: list[Value]) -> list[Value]:
            self.lookahead.advance(size * streams, self.depth + self.width)
            for first in range(0, size, 2 * lanes):
                runs = [self.k.load_run(at, start + first, min(2 * lanes, size - first)) for at in addresses]
                for i, loaded in enumerate(zip(*runs, strict=True)):
                    column = start + first + i * lanes
                    queries = [self._at("q", row + j, column).load(lanes) for j in range(self.panel)]
                    acc = [fma(queries[n // streams], loaded[n % streams], x) for n, x in enumerate(acc)]
            return acc

        zeros = [vectors.splat(0.0, lanes)] * (self.panel * streams)
        acc = fold_chunks(self.depth, 4 * lanes, zeros, multiply)
        sums = vectors.join([lane_sums(part) for part in as_rows(acc, lanes)])
        for j in range(self.panel):
            picks = [j * streams + min(i, streams - 1) for i in range(_stored(streams))]
            self._at("scores", row + j, key).store(shuffle(sums, sums, picks))

    def _softmax_step(self, block: Block, row: Value) -> None:
        lanes, count = self.lanes, block.count.to("int32")

        def change(how: Callable[[Pointer, Value], object]) -> None:
            for key in each(0, block.count, lanes):
                keys = minimum(integers(range(lanes)) + key.to("int32"), count - 1)
                how(self._at("scores", row, key), keys + block.start.to("int32"))

        for is_partial in self.modifications(block):
            emit = self._at_row(block.emit, row)
            dot_at = dots.across_keys(self.dot, emit, lanes) if self.dot else None
            change(self.modifier(emit, is_partial, dot_at))
        for key in each(block.count // lanes * lanes, self.keys, lanes):
            at, is_key = self._at("scores", row, key), integers(range(lanes)) < count - key.to("int32")
            at.store(select(is_key, at.load(lanes), -math.inf))
        places = [self._at("scores", row, key) for key in range(0, self.keys, lanes)]
        self.advance(row, _RowScores(places, lanes))
        if self.softmax.has_dropout:
            change(self.dropper(self._at_row(block.emit, row)))

    def _accumulate(self, block: Block, row: Value, column: Integer, size: int) -> None:
        lanes, offsets = self.lanes, range(0, size, self.lanes)
        tile = [self.acc.at(row + j, column + offset) for j in range(self.panel) for offset in offsets]
        rescale = [(self.stack["rescale"] + (row + j) * lanes).load(lanes) for j in range(self.panel)]

        def multiply(first: Value, count: int, acc: list[Value]) -> list[Value]:
            self.lookahead.advance(count * size, self.depth + self.width)
            places = [self._at("scores", row + j, first) for j in range(self.panel)]
            # NEON multiplies by one lane of a vector, so a single load serves four keys.
            quads = [at.load(count) for at in places] if lanes == count == 4 else []
            for i in range(count):
                values = self.v.load_run(self.v[first + i], column, size)
                if quads:
                    acc = add_outer(acc, [lane_of(quad, i) for quad in quads], values)
                else:
                    acc = outer_product(acc, [at + i for at in places], values)
            return acc

        acc = [at.load(lanes) * rescale[n // len(offsets)] for n, at in enumerate(tile)]
        unroll = 4 if lanes == 4 else max(_VECTORS_PER_STEP // len(offsets), 1)
        for at, value in zip(tile, fold_unrolled(0, block.count, unroll, acc, multiply), strict=True):
            at.store(value)

    def weight(self, row: Value, key: Value) -> Pointer:
        return self._at("scores", row, key)

    def of_row(self, name: str, row: Value) -> Value:
        value = (self.stack[name] + row * self.lanes).load(self.lanes)
        return vectors.across(operator.add, value) if name == "total" else value
