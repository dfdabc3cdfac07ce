"""The launches that find the sequences whose page tables start alike, so that one tile reads for them all.

Those whose first and 256th keys lie in the same pages form a group, and the first of them is its *leader*.
Each member shares the keys that lie in the leader's pages and that all its rows keep. The members' rows, one
after another, are the *seats* of the prefix walk. A member's own walk starts where its shared keys end.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace

from rowmax.codegen.emitter import KernelEmitter
from rowmax.expr import nodes as ex
from rowmax.expr.bounds import bounds
from rowmax.expr.nodes import Expr
from rowmax.expr.positions import product, unflatten
from rowmax.expr.variables import KEY, ROW
from rowmax.ir import tensors
from rowmax.ir.control import bisect, branch, each, when
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer, launch, thread
from rowmax.ir.value import Integer, Value, as_value, ceil_div, maximum, minimum, select
from rowmax.passes import grid
from rowmax.passes.grid import Place
from rowmax.passes.merge import Parts
from rowmax.passes.party import Party
from rowmax.passes.readers.problem import AttentionProblem
from rowmax.passes.readers.views import Access
from rowmax.schedule import Schedule
from rowmax.target import Target

_FEWEST_KEYS = 256
_FEWEST_SEATS = 8
"""A group with fewer is as quick on the decode schedule."""
_KEY_STEP = 32
"""The mask is asked about this many keys at a time."""
_SMALLEST_CALL = {"cpu": 2**13, "cuda": 2**20, "rocm": 2**20}
"""The keys of all sequences and heads for which a page table must have room, or the search would show."""
_GPU_THREADS = 64
_CPU_SEQUENCES = 64
"""A CPU's workgroup plans for so many, since fewer take less time than waking a thread."""
_MOST_TABLE_AXES = 12
"""With more, the plan might not fit among the words that a launch takes."""


class _Field(enum.IntEnum):
    """The rows of the plan. The last three have a column for each seat, and the others for each sequence."""

    LEADER = 0
    MATCHED = 1
    """The keys that it could share."""
    SHARED = 2
    """Those that it does."""
    RANK = 3
    """Among the members of its group."""
    SPLITS = 4
    """The workgroups among which each tile of its group divides the keys."""
    GROUP_FIRST = 5
    GROUP_SEATS = 6
    """Or 0 if it does not share."""
    GROUP_KEYS = 7
    """The most that a member shares."""
    SEAT_SEQUENCE = 8
    SEAT_ROW = 9
    SEAT_KEYS = 10


def shared_prefixes(problem: AttentionProblem, schedule: Schedule, target: Target) -> Prefixes | None:
    """Launch the search, unless no call can share a prefix."""
    if not _is_paged(problem) or problem.table_axes > _MOST_TABLE_AXES:
        return None
    search = _Search(problem, schedule, target)
    return None if search.is_on.is_const(False) else Prefixes(problem, search)


def _is_paged(problem: AttentionProblem) -> bool:
    """Whether K and V tell sequences apart by one page table alone."""
    if len(problem.pages) != 2 or problem.ragged_keys:
        return False
    (first, second), ragged = problem.pages, problem.ragged_rows
    entries = {pages.entry: ex.var("page") for pages in problem.pages}
    rest = (ex.substitute(index, entries) for x in (problem.k, problem.v) for index in x.indices)
    return (
        first.table is second.table
        and first.key is second.key is KEY
        and first.sequence is second.sequence
        and first.sequence in problem.batch
        and (ragged is None or ragged.sequence is first.sequence)
        and not any(ex.depends(expr, first.sequence) for expr in rest)
    )


class _Search:
    def __init__(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> None:
        self._problem, (self._pages, of_v) = problem, problem.pages
        self._threads, self._run = (1, _CPU_SEQUENCES) if target.kind == "cpu" else (_GPU_THREADS, 1)
        self.sequence, self.heads = self._pages.sequence, dict(problem.batch)
        self.sequences = self.heads.pop(self.sequence)
        self.tiling, self._split_keys = schedule.prefill, schedule.split_keys
        self.most_rows = self.tiling.rows // 2
        """A sequence with more has a tile of its own."""
        rows = grid.all_rows(problem)
        self.seats = self.sequences * ex.minimum(rows, self.most_rows)
        self.most_splits = self._most_splits(schedule, rows)
        self.hands = grid.splits(schedule, product([*problem.batch.values()]), problem.keys)
        """The workgroups that each sequence brings to its group's walk, for each head."""
        self.is_on = (
            (self.sequences > 1)
            & (self.seats >= _FEWEST_SEATS)
            & (problem.keys >= _FEWEST_KEYS)
            & (product([*problem.batch.values(), problem.keys]) >= _SMALLEST_CALL[target.kind])
            & (problem.ragged_rows is not None or rows <= self.most_rows)
            & (self._pages.size is of_v.size or self._pages.size.eq(of_v.size))
        )

    def _most_splits(self, schedule: Schedule, rows: Expr) -> Expr:
        """As many as if all sequences shared one prefix."""

        def tiles(seats: Expr) -> Expr:
            return product([*self.heads.values(), grid.ceil_div(seats, self.tiling.rows)])

        keys = self._problem.keys
        if not self._problem.ragged_rows:
            return grid.splits(schedule, tiles(self.seats), keys)
        wanted = grid.splits(schedule, tiles(ex.minimum(rows, self.seats)), keys)
        # Where all sequences split their keys, each further split takes memory for a long chunk's rows too.
        affordable = ex.minimum(wanted, 2 * grid.splits(schedule, tiles(rows), keys))
        return ex.select(tiles(rows) < schedule.workgroups, affordable, wanted)

    def launch(self) -> Value:
        """The plan. Unless the search is on, it holds nothing."""
        host, is_on = Emitter(), self.is_on
        plan = tensors.empty("int32", [len(_Field), host(ex.select(is_on, self.seats, self.sequences))])
        self.most_splits, self.hands = (grid.on_host(host, x) for x in (self.most_splits, self.hands))
        for name, body in (("match_pages", self._match), ("seat_rows", self._seat)):
            count = host(ex.select(is_on, grid.ceil_div(self.sequences, self._run), 0))
            with launch(name, count, [plan], threads=self._threads) as kernel:
                fields, party = _Plan(Buffer.of(kernel.outputs[0])), Party(self._threads)
                for sequence in self._own_sequences(kernel.workgroup):
                    body(sequence, fields, party)
            (plan,) = kernel.results
        return plan

    def _own_sequences(self, workgroup: Value) -> Iterable[Value]:
        if self._run == 1:
            return [workgroup]
        first = workgroup * self._run
        return each(first, minimum(first + self._run, Emitter()(self.sequences)))

    def _evaluator(self, *exprs: Expr) -> Callable[..., Value]:
        """Gives `value(expr, sequence, key=0)` for any of these."""
        emit = KernelEmitter({x.value: Buffer.of(x.value) for x in ex.walk(*exprs) if x.op == "load"})
        return lambda expr, sequence, key=0: emit.child({self.sequence: sequence, KEY: as_value(key)})(expr)

    def _match(self, own: Value, plan: _Plan, party: Party) -> None:
        problem, entry = self._problem, self._pages.entry
        rows = ex.clamp(problem.rows, 0, ex.MAX_EXTENT)
        box = {index: (ex.const(0), ex.maximum(n, 1) - 1) for index, n in (*self.heads.items(), (ROW, rows))}

        def over_step(holds: Expr, *, scan: bool) -> tuple[Expr, Expr]:
            """Whether it holds everywhere, and whether it may hold, in the step of keys from KEY on."""
            return bounds(holds, {**box, KEY: (KEY, KEY + (_KEY_STEP - 1))}, scan=scan)

        is_plain = problem.keep & problem.bias.eq(0.0)
        keeps_step = over_step(is_plain, scan=True)[0]
        may_share = (rows > 0) & (rows <= self.most_rows) & over_step(problem.keep, scan=False)[1]
        value = self._evaluator(entry, may_share, is_plain)
        sequences, size, keys = map(Emitter(), (self.sequences, self._pages.size, problem.keys))

        def is_candidate(sequence: Value) -> Value:
            return value(may_share, sequence, _FEWEST_KEYS - _KEY_STEP)

        def has_page(other: Value, key: int) -> Value:
            return value(entry, other, key).eq(value(entry, own, key))

        def is_alike(other: Value) -> Value:
            is_likely = has_page(other, _FEWEST_KEYS - 1) & other.ne(own)
            return branch(is_likely, [is_likely], lambda: [has_page(other, 0) & is_candidate(other)])[0]

        def matched(other: Value) -> Value:
            def differs(column: Value) -> Value:
                return value(entry, own, column * size).ne(value(entry, other, column * size))

            steps = party.first(keys // _KEY_STEP, lambda step: ~value(keeps_step, own, step * _KEY_STEP))
            kept = steps * _KEY_STEP
            found = minimum(party.first(ceil_div(kept, size), differs) * size, kept)
            return select(found >= _FEWEST_KEYS, found, 0)

        others = select(is_candidate(own), sequences, 0)
        other = party.first(others, is_alike)
        (found,) = branch(other < others, [as_value(0)], lambda: [matched(other)])
        plan.put(own, {_Field.LEADER: minimum(own, other), _Field.MATCHED: found})

    def _seat(self, own: Value, plan: _Plan, party: Party) -> None:
        value, emit = self._evaluator(self._problem.rows), Emitter()
        leader, matched = plan.get(_Field.LEADER, own), plan.get(_Field.MATCHED, own)
        sequences = select(matched > 0, emit(self.sequences), 0)

        def rows(sequence: Value) -> Value:
            return value(self._problem.rows, sequence)

        def keys_of(other: Value) -> Value:
            return select(plan.get(_Field.LEADER, other).eq(leader), plan.get(_Field.MATCHED, other), 0)

        def summed(term: Callable[[Value], Integer], end: Value = sequences, keys: Integer = 1) -> Value:
            """Over the members before `end` that could share so many keys."""
            return party.fold(end, operator.add, lambda other: select(keys_of(other) >= keys, term(other), 0))

        def in_earlier_group(other: Value) -> Value:
            is_earlier = (plan.get(_Field.MATCHED, other) > 0) & (plan.get(_Field.LEADER, other) < leader)
            return select(is_earlier, rows(other), 0)

        def is_for_few(keys: Value) -> Value:
            return summed(rows, keys=keys) * 2 < seats

        earlier, first = minimum(own, sequences), party.fold(sequences, operator.add, in_earlier_group)
        members, seats = summed(lambda _: as_value(1)), summed(rows)
        # A tile computes all its seats for each key, so it stops where most of them would be idle.
        most = party.fold(sequences, maximum, keys_of)
        (keys,) = branch(is_for_few(most), [most], lambda: [bisect(_FEWEST_KEYS, most, is_for_few) - 1])
        shares = (members > 1) & (seats >= _FEWEST_SEATS)
        shared, tiles = select(shares, minimum(matched, keys), 0), ceil_div(seats, self.tiling.rows)
        splits = minimum(members * emit(self.hands) // maximum(tiles, 1), emit(self.most_splits))
        fields = {
            _Field.SHARED: shared,
            _Field.RANK: summed(lambda _: as_value(1), earlier),
            _Field.SPLITS: maximum(minimum(splits, keys // self._split_keys), 1),
            _Field.GROUP_FIRST: first,
            _Field.GROUP_SEATS: select(shares, seats, 0),
            _Field.GROUP_KEYS: keys,
        }
        plan.put(own, fields)
        first_seat = first + summed(rows, earlier)
        for row in each(thread(), select(shares, rows(own), 0), self._threads):
            seat = {_Field.SEAT_SEQUENCE: own, _Field.SEAT_ROW: row, _Field.SEAT_KEYS: shared}
            plan.put_apart(first_seat + row, seat)


class _Plan:
    """Inside the launches that make it."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def get(self, field: _Field, column: Value) -> Value:
        return self._buffer.at(int(field), column).load().to("int64")

    def put(self, column: Value, fields: dict[_Field, Value]) -> None:
        """Values that all threads agree on."""
        with when(thread().eq(0)):
            self.put_apart(column, fields)

    def put_apart(self, column: Value, fields: dict[_Field, Value]) -> None:
        for field, number in fields.items():
            self._buffer.at(int(field), column).store(number.to("int32"))


class Prefixes:
    """What the walks need of the plan. Making it launches the search."""

    def __init__(self, problem: AttentionProblem, search: _Search) -> None:
        self._whole, self._search, self._plan = problem, search, search.launch()
        self._is_on = grid.on_host(Emitter(), search.is_on)
        self.most_rows = search.most_rows
        """Of a sequence that shares any keys."""
        self.shared = ex.select(self._is_on, self._of_sequence(_Field.SHARED), 0)
        """The keys of a sequence that the prefix walk takes."""
        self.splits = ex.maximum(self._of_sequence(_Field.SPLITS), 1)
        self.workgroups = ex.select(search.is_on, product([*problem.batch.values(), search.hands]), 0)

    def _of_sequence(self, field: _Field) -> Expr:
        return self._read(field, self._search.sequence)

    def _read(self, field: _Field, column: Expr) -> Expr:
        return ex.clamp(ex.load(self._plan, int(field), column), 0, ex.MAX_EXTENT)

    def in_tile(self, expr: Expr) -> Expr:
        """An expression of a sequence and its row, with ROW as the seat instead."""
        seat = {self._search.sequence: _Field.SEAT_SEQUENCE, ROW: _Field.SEAT_ROW}
        return ex.substitute(expr, {index: self._read(field, ROW) for index, field in seat.items()})

    @property
    def problem(self) -> AttentionProblem:
        """That of the prefix walk, whose rows are seats."""
        whole, leader = self._whole, {self._search.sequence: self._of_sequence(_Field.LEADER)}
        k, v = (
            Access(x.tensor, tuple(ex.substitute(index, leader) for index in x.indices))
            for x in (whole.k, whole.v)
        )
        return replace(
            whole,
            keys=self._of_sequence(_Field.GROUP_KEYS),
            q=Access(whole.q.tensor, tuple(map(self.in_tile, whole.q.indices))),
            k=k,
            v=v,
            score=self.in_tile(whole.score),
            keep=self._read(_Field.SEAT_KEYS, ROW) > KEY,
            bias=ex.const(0.0),
            retained=self.in_tile(whole.retained),
            cells=None,
        )

    def place(self, number: Expr) -> tuple[Place, Expr]:
        """Inside the prefix walk, a workgroup's tile, which may be empty, and its split of the keys."""
        search, emit = self._search, Emitter()
        *batch, hand = unflatten(number, [*search.heads.values(), search.sequences, search.hands])
        indices = dict(zip([*search.heads, search.sequence], map(emit, batch), strict=True))
        task, seats = (
            self._of_sequence(_Field.RANK) * search.hands + hand,
            self._of_sequence(_Field.GROUP_SEATS),
        )
        span = grid.even_span(seats, search.tiling)
        before = task // self.splits * span
        first = ex.clamp(self._of_sequence(_Field.GROUP_FIRST) + before, 0, ex.MAX_EXTENT)
        return Place(emit.child(indices), first, ex.minimum(seats - before, span)), task % self.splits

    def parts(self, own: Parts) -> Parts:
        """With the states of the prefix walk after each sequence's own."""
        search, (most, rows) = self._search, own.shape
        count = own.count + ex.select(self.shared > 0, self.splits, 0)
        return replace(own, count=count, shape=(most + ex.select(search.is_on, search.most_splits, 0), rows))
