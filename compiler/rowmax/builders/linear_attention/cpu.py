"""Linear attention. A workgroup takes some columns of one head's state through the whole sequence.

Chunks are short: a CPU's matrix product is at full speed on a dozen rows, and the work within a chunk grows
with its length. A single token is the same code on tiles of one row, with the state used where it lies.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rowmax.builders.linear_attention.recurrence import Recurrence
from rowmax.codegen.cpu.functions import fast_exp
from rowmax.codegen.cpu.limits import STACK_BYTES
from rowmax.codegen.cpu.microkernel import as_rows, outer_product
from rowmax.codegen.cpu.rows import CACHE_LINE, chunks, copy, fold_chunks, load, store
from rowmax.codegen.cpu.transposes import lane_sums
from rowmax.codegen.vectors import across, splat
from rowmax.ir import tensors
from rowmax.ir.control import each, loop, when
from rowmax.ir.launch import Buffer, Launch, launch
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.structured import broadcast_indices
from rowmax.ir.tensors import extent, unflatten
from rowmax.ir.types import itemsize, round_up
from rowmax.ir.value import Integer, Value, as_value, fma, minimum, select
from rowmax.target import Target

_TILE_ROWS = 6
_SCORE_KEYS = 4
_STEP_VECTORS = 8

State = Callable[[Integer], Pointer]
"""Where a panel's part of a row of the state is."""


@dataclass(frozen=True)
class _Plan:
    lanes: int
    chunk: int
    panel: int
    """The columns of a register tile."""
    columns: int
    """The columns of a workgroup."""
    queries: int
    """The query heads of a workgroup."""

    def arrays(self, depth: int) -> dict[str, int]:
        """The f32 arrays on the stack. Those with a row per token have room for whole tiles."""
        pitch, tokens = round_up(depth, self.lanes), self.tokens
        readers = self.queries + 1
        return {
            "state": depth * round_up(self.columns, self.panel),
            "token": readers * pitch,  # The queries and the key of the newest token.
            "step": pitch,  # Its fast_exp(decay).
            "lead": pitch,  # The decay since the chunk began.
            "readers": readers * tokens * pitch,  # Queries and keys, decayed since the chunk began.
            "writers": tokens * pitch,  # Keys, decayed from their token to the newest.
            "scores": readers * tokens * tokens,
            "updates": max(tokens * self.panel, _STEP_VECTORS * self.lanes),  # Of one panel.
            "beta": tokens,
        }

    @property
    def tokens(self) -> int:
        return round_up(round_up(self.chunk, _TILE_ROWS), _SCORE_KEYS)


def _plan(problem: Recurrence, target: Target) -> _Plan:
    def candidates() -> Iterator[_Plan]:
        most_queries = max(n for n in range(1, 5) if problem.group % n == 0)
        for vectors in (4, 2, 1) if target.registers > 16 else (2, 1):
            for chunk in [1] if problem.with_states else [2 * _TILE_ROWS, _TILE_ROWS]:
                for queries in (most_queries, 1):
                    panel = vectors * target.lanes
                    # Each workgroup of a head repeats the scores, so very narrow ones are a last resort.
                    narrowest = panel if chunk <= _TILE_ROWS and queries == 1 else max(panel, 32)
                    for parts in range(1, -(-problem.width // narrowest) + 1):
                        columns = min(round_up(-(-problem.width // parts), panel), problem.width)
                        yield _Plan(target.lanes, chunk, panel, columns, queries)

    def fits(plan: _Plan) -> bool:
        return sum(round_up(4 * n, CACHE_LINE) for n in plan.arrays(problem.depth).values()) <= STACK_BYTES

    return next(filter(fits, candidates()))


def recur(target: Target, problem: Recurrence) -> list[Value]:
    plan = _plan(problem, target)
    parts = [problem.group // plan.queries, -(-problem.width // plan.columns)]
    outputs = [tensors.empty(dtype, shape) for dtype, shape in problem.results()]
    workgroups = extent(problem.v, 0) * extent(problem.v, 2) * (parts[0] * parts[1])
    with launch("linear_attention", workgroups, outputs) as kernel:
        _Workgroup(problem, plan, kernel, parts).run()
    return kernel.results


class _Workgroup:
    def __init__(self, problem: Recurrence, plan: _Plan, kernel: Launch, parts: Sequence[int]) -> None:
        self.problem, self.plan, self.lanes = problem, plan, plan.lanes
        self.depth, self.pitch = problem.depth, round_up(problem.depth, plan.lanes)
        self.batch, self.head, part, block = unflatten(kernel.workgroup, [0, extent(problem.v, 2), *parts])
        # The last block overlaps the one before it. Workgroups that share an element write the same bits.
        self.column = minimum(block * plan.columns, problem.width - plan.columns)
        self.out_heads = [self.head * problem.group + part * plan.queries + n for n in range(plan.queries)]
        self.out, self.last_state, *self.states = map(Buffer.of, kernel.outputs)
        self.stack = {name: stack("float32", size) for name, size in plan.arrays(self.depth).items()}
        self.readers = plan.queries + (problem.beta is not None)
        """How many rows of each token read the state: its queries, and for the delta rules its key."""

    def run(self) -> None:
        length, state = extent(self.problem.v, 1), self.problem.state
        if state is None or self.states:
            self._sequence(length)
            return
        with when(length.eq(1)):
            self._take(as_value(0), as_value(0))
            for start, count in chunks(self.plan.columns, _STEP_VECTORS * self.lanes):
                old, new = (self._in_memory(b, start) for b in (Buffer.of(state), self.last_state))
                _Panel(self, as_value(0), start, count, 1, old, new).advance(1)
        with when(length.ne(1)):
            self._sequence(length)

    def _sequence(self, length: Value) -> None:
        if self.problem.state is None:
            for start, count in chunks(self.plan.arrays(self.depth)["state"], self.lanes):
                (self.stack["state"] + start).store(splat(0.0, count))
        else:
            for stacked, given, count in self._state_rows(Buffer.of(self.problem.state)):
                copy(given, stacked, count, self.lanes)
        for first in each(0, length, self.plan.chunk):
            tokens = minimum(length - first, self.plan.chunk)
            for i in each(0, tokens):
                self._take(first + i, i)
            for start, count in chunks(self.plan.columns, self.plan.panel):
                state = self._on_stack(start)
                _Panel(self, first, start, count, _TILE_ROWS, state, state).advance(tokens)
            for states in self.states:
                for stacked, kept, count in self._state_rows(states, first):
                    copy(stacked, kept, count, self.lanes)
        for stacked, kept, count in self._state_rows(self.last_state):
            copy(stacked, kept, count, self.lanes)

    def _on_stack(self, start: Integer) -> State:
        """Each panel is contiguous, so that it stays in the first cache while a chunk passes over it."""
        return lambda row: self.stack["state"] + (start * self.depth + row * self.plan.panel)

    def _in_memory(self, buffer: Buffer, start: Integer, *token: Value) -> State:
        return lambda row: buffer.at(self.batch, *token, self.head, row, self.column + start)

    def _state_rows(self, buffer: Buffer, *token: Value) -> Iterator[tuple[Pointer, Pointer, int]]:
        for row in each(0, self.depth):
            for start, count in chunks(self.plan.columns, self.plan.panel):
                yield self._on_stack(start)(row), self._in_memory(buffer, start, *token)(row), count

    def _queries_and_key(self, token: Value) -> list[Pointer]:
        q, k, repeat = Buffer.of(self.problem.q), Buffer.of(self.problem.k), self.problem.repeat
        queries = [q.at(self.batch, token, head // repeat) for head in self.out_heads]
        return [*queries, k.at(self.batch, token, self.head // repeat)]

    def _of_head(self, source: Value, token: Value) -> Pointer:
        return Buffer.of(source).at(self.batch, token, self.head)

    def _beta(self, token: Value) -> Pointer:
        assert self.problem.beta is not None
        head = broadcast_indices(self.problem.beta, [0, 0, self.head])[2]
        return Buffer.of(self.problem.beta).at(self.batch, token, head)

    def reader(self, n: int, i: Integer) -> Pointer:
        return self.stack["readers"] + (i + n * self.plan.tokens) * self.pitch

    def score(self, n: int, i: Integer, j: Integer) -> Pointer:
        return self.stack["scores"] + ((i + n * self.plan.tokens) * self.plan.tokens + j)

    def writer(self, j: Integer) -> Pointer:
        return self.stack["writers"] + j * self.pitch

    def _take(self, token: Value, i: Value) -> None:
        """Add a token to the chunk as its row i: all that does not depend on the state."""
        problem, lanes, arrays = self.problem, self.lanes, self.stack
        sources, decay = self._queries_and_key(token), problem.decay
        if problem.beta is not None:
            (arrays["beta"] + i).store(self._beta(token).load())
        if decay is not None:
            decays = self._of_head(decay, token)
            shared = None if problem.decays_per_key else fast_exp(decays.load()).splat(lanes)
            with when(i.eq(0)):
                for start in each(0, self.pitch, lanes):
                    (arrays["lead"] + start).store(splat(1.0, lanes))

        def read(start: Integer, count: int, own_scores: list[Value]) -> list[Value]:
            *queries, key = (load(source + start, count, lanes) for source in sources)
            rows = [*(query * problem.scale for query in queries), key]
            lead: Value | float = 1
            if decay is not None:
                step = fast_exp(load(decays + start, count, lanes)) if shared is None else shared
                lead = (arrays["lead"] + start).load(lanes) * step
                (arrays["step"] + start).store(step)
                (arrays["lead"] + start).store(lead)
            for n, row in enumerate(rows):
                (arrays["token"] + n * self.pitch + start).store(row)
                if n < self.readers:
                    (self.reader(n, i) + start).store(row * lead)
            return [fma(row, key, score) for row, score in zip(rows, own_scores, strict=False)]

        own_scores = fold_chunks(self.depth, lanes, [splat(0.0, lanes)] * self.plan.queries, read)
        self._score_earlier_keys(i)
        for n, score in enumerate(own_scores):
            self.score(n, i, i).store(across(operator.add, score)[0])
        copy(arrays["token"] + self.plan.queries * self.pitch, self.writer(i), self.pitch, lanes)

    def _score_earlier_keys(self, i: Value) -> None:
        """Decay the keys before row i by its step, and score them. What lands at or after i is never used."""
        lanes, keys = self.lanes, _SCORE_KEYS if self.readers <= 3 else _SCORE_KEYS // 2

        def add(first: Value, start: Value, sums: list[Value]) -> list[Value]:
            places = [self.writer(first + j) + start for j in range(keys)]
            earlier = [place.load(lanes) for place in places]
            if self.problem.decay is not None:
                step = (self.stack["step"] + start).load(lanes)
                earlier = [key * step for key in earlier]
                for place, key in zip(places, earlier, strict=True):
                    place.store(key)
            rows = [(self.stack["token"] + n * self.pitch + start).load(lanes) for n in range(self.readers)]
            pairs = [(row, key) for row in rows for key in earlier]
            return [fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

        for first in each(0, i, keys):
            zeros = [splat(0.0, lanes)] * (self.readers * keys)
            sums = loop(0, self.pitch, lanes, zeros, functools.partial(add, first))
            for n, row in enumerate(as_rows(sums, keys)):
                store(self.score(n, i, first), keys, lane_sums(row))

    def values(self, token: Value) -> Pointer:
        return self._of_head(self.problem.v, token) + self.column

    def prefetch(self, token: Value, column: Integer, reader: int) -> None:
        """Ask for a reader's share of what the panel at `column` fetches ahead for a token.

        Tokens lie too far apart for the hardware to foresee them, and often in the same sets of a cache. So
        only the rows that a chunk needs whole are fetched a chunk ahead, and the others a panel ahead.
        """
        problem, plan = self.problem, self.plan
        later, share = token + plan.chunk, -(-self.depth // -(-plan.columns // plan.panel))
        by_key = self._queries_and_key(later)
        by_head: list[Pointer] = []
        if problem.decay is not None:
            (by_key if problem.decays_per_key else by_head).append(self._of_head(problem.decay, later))
        if problem.beta is not None:
            by_head.append(self._beta(later))
        is_last = as_value(column + plan.panel) >= plan.columns
        token, following = select(is_last, later, token), select(is_last, 0, column + plan.panel)
        outputs = [self.out.at(self.batch, token, head, self.column) for head in self.out_heads]
        spans = [(row + column // plan.panel * share, share) for row in by_key]
        spans += [(row + following, plan.panel) for row in (self.values(token), *outputs)]
        for start, count in [*spans, *((at, 1) for at in by_head)][reader :: self.readers]:
            for offset in range(0, count, CACHE_LINE // itemsize(start.dtype)):
                (start + offset).prefetch(2)


class _Panel:
    """Some columns of the state, which a chunk reads and updates in register tiles of `rows` rows."""

    def __init__(
        self, owner: _Workgroup, first: Value, start: Integer, count: int, rows: int, old: State, new: State
    ) -> None:
        """The chunk begins at token `first`, and the panel at column `start`."""
        self.owner, self.first, self.start = owner, first, start
        self.rows, self.old, self.new = rows, old, new
        self.spans = [(offset, min(count - offset, owner.lanes)) for offset in range(0, count, owner.lanes)]

    def advance(self, tokens: Integer) -> None:
        owner, first = self.owner, self.first
        for j in each(0, tokens):
            self._store(self._update_of(j), self._load(owner.values(first + j) + self.start))
        for top in each(0, tokens, self.rows):
            if owner.problem.beta is not None:
                self._correct(top)
            for n, head in enumerate(owner.out_heads):
                for i, row in enumerate(self._outputs(n, top)):
                    with when(top + i < tokens):
                        self._store(
                            owner.out.at(owner.batch, first + top + i, head, owner.column + self.start), row
                        )
        for start, rows in chunks(owner.depth, self.rows):
            self._update(start, rows, tokens)

    def _load(self, pointer: Pointer) -> list[Value]:
        return [load(pointer + offset, count, self.owner.lanes) for offset, count in self.spans]

    def _store(self, pointer: Pointer, row: Sequence[Value]) -> None:
        for (offset, count), value in zip(self.spans, row, strict=True):
            store(pointer + offset, count, value)

    def _update_of(self, j: Integer) -> Pointer:
        """u[j], which starts out as v[j]."""
        return self.owner.stack["updates"] + j * self.owner.plan.panel

    def _recall(self, n: int, top: Value) -> list[Sequence[Value]]:
        """What a tile of readers gets from the state, and from the chunk's tokens before the tile."""
        owner, rows = self.owner, [top + i for i in range(self.rows)]
        readers = [owner.reader(n, i) for i in rows]

        def from_rows(start: Integer, count: int, acc: list[Value]) -> list[Value]:
            for d in range(count):
                acc = outer_product(
                    acc, [row + start + d for row in readers], self._load(self.old(start + d))
                )
            return acc

        def from_token(j: Value, acc: list[Value]) -> list[Value]:
            return outer_product(acc, [owner.score(n, i, j) for i in rows], self._load(self._update_of(j)))

        def from_state(start: Integer, count: int, acc: list[Value]) -> list[Value]:
            if self.rows > 1:
                owner.prefetch(self.first + top + start // run, self.start, n)
            return fold_chunks(count, 2, acc, lambda d, size, sums: from_rows(start + d, size, sums))

        # A burst of prefetches stalls, so the product pauses once for each token of the tile.
        run = round_up(-(-owner.depth // self.rows), 2)
        acc = fold_chunks(
            owner.depth, run, [splat(0.0, owner.lanes)] * (self.rows * len(self.spans)), from_state
        )
        return as_rows(loop(0, top, 1, acc, from_token), len(self.spans))

    def _correct(self, top: Value) -> None:
        """The delta rule, by forward substitution."""
        owner, key = self.owner, self.owner.plan.queries
        tile = self._recall(key, top)
        for j in range(self.rows):
            beta, place = (owner.stack["beta"] + top + j).load(), self._update_of(top + j)
            update = [
                (value - recalled) * beta for value, recalled in zip(self._load(place), tile[j], strict=True)
            ]
            self._store(place, update)
            for i in range(j + 1, self.rows):
                tile[i] = outer_product(tile[i], [owner.score(key, top + i, top + j)], update)

    def _outputs(self, n: int, top: Value) -> list[Sequence[Value]]:
        """Later tokens are left out rather than weighted by 0, so that their NaN stays with them."""
        tile = self._recall(n, top)
        for j in range(self.rows):
            update = self._load(self._update_of(top + j))
            for i in range(j, self.rows):
                tile[i] = outer_product(tile[i], [self.owner.score(n, top + i, top + j)], update)
        return tile

    def _update(self, top: Integer, rows: int, tokens: Integer) -> None:
        owner, acc = self.owner, []
        for d in range(rows):
            lead = 1 if owner.problem.decay is None else (owner.stack["lead"] + top + d).load()
            acc += [value * lead for value in self._load(self.old(top + d))]

        def add(j: Value, acc: list[Value]) -> list[Value]:
            keys = owner.writer(j) + top
            return outer_product(acc, [keys + d for d in range(rows)], self._load(self._update_of(j)))

        for d, row in enumerate(as_rows(loop(0, tokens, 1, acc, add), len(self.spans))):
            self._store(self.new(top + d), row)
