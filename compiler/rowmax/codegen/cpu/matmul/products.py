"""The inner loops of a matrix product: some rows, read in place, times one packed panel of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from rowmax.codegen.cpu.microkernel import add_outer, as_rows, lane_of
from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.codegen.vectors import tree
from rowmax.descriptions.panels import panel_width
from rowmax.ir.control import branch, each, loop, when
from rowmax.ir.memory import Pointer
from rowmax.ir.types import itemsize, vector
from rowmax.ir.value import Integer, Value, as_value, ceil_div, constant, fma, minimum, select, shuffle
from rowmax.target import Target, host_cores

RowPointers = Callable[[Value], Pointer]
"""Where each row of a block starts."""

_UNROLL = 4


@dataclass(frozen=True)
class Span:
    start: Value
    count: Value


@dataclass(frozen=True)
class Ahead:
    """Memory to ask for while multiplying: `step` more bytes with each element of the depth."""

    address: Value
    step: Value

    def fetch(self, address: Value, steps: int) -> Value:
        """Ask for what some steps cover from `address` on, and give the address after it.

        A request takes a load's slot, so there is only one for every few steps if that reaches every line.
        """

        def request(numbers: Iterable[int]) -> None:
            for number in numbers:
                Pointer.at(address + self.step * number, "int8").prefetch()

        request(range(0, steps, _UNROLL))
        if steps > 1:
            with when(self.step * min(steps, _UNROLL) > CACHE_LINE):
                request(number for number in range(steps) if number % _UNROLL)
        return address + self.step * steps


@dataclass(frozen=True)
class RegisterTile:
    """The sums that stay in registers: up to `rows` rows of `vectors` vectors."""

    rows: int
    vectors: int
    lanes: int
    multiply_add: Callable[[Value, Value, Value], Value] = fma
    by_lane: bool = False
    """Whether a multiply-add can take one lane of a register, so that one load serves several steps."""

    @classmethod
    def of(cls, target: Target) -> Self:
        vectors = panel_width(target) // target.lanes
        if target.arch == "aarch64":
            # Each row also holds a vector of the left side, and a sixth would leave too few registers.
            return cls(5, vectors, target.lanes, by_lane=True)
        # More rows would need more address registers than x86 has.
        return cls(6, vectors, target.lanes)

    @property
    def columns(self) -> int:
        """The width of a panel."""
        return self.vectors * self.lanes

    def cover(self, rows: Value) -> Iterator[tuple[Value, Span]]:
        """A loop over numbered tiles. Their heights are even, since a low tile is slow."""
        count = ceil_div(rows, self.rows)
        least, taller = rows // count, rows % count
        for number in each(0, count):
            yield (
                number,
                Span(number * least + minimum(number, taller), least + (number < taller).to("int64")),
            )

    def multiply(
        self,
        left: RowPointers,
        panel: Pointer,
        depth: Integer,
        sums: RowPointers,
        rows: Span,
        *,
        is_fresh: Value | None = None,
        ahead: Ahead | None = None,
    ) -> None:
        """`sums = left @ panel` for a tile of rows, or `+=` where `is_fresh` is false.

        The panel is [depth, columns] and dense. The left side and the sums have its `sum_type`.
        """

        def of_height(count: int) -> list[Value]:
            places = [rows.start + row for row in range(count)]
            totals = self._sums([left(place) for place in places], panel, depth, ahead)
            self.store(totals, map(sums, places), is_fresh)
            return []

        def up_to(count: int) -> list[Value]:
            if count == 1:
                return of_height(1)
            return branch(rows.count.eq(count), [], lambda: of_height(count), lambda: up_to(count - 1))

        up_to(self.rows)

    def store(self, totals: Sequence[Value], starts: Iterable[Pointer], is_fresh: Value | None) -> None:
        """Write a panel's width of sums from each start on, or add them where `is_fresh` is false."""
        for start, row in zip(starts, as_rows(totals, self.vectors), strict=True):
            for number, total in enumerate(row):
                to = start + number * self.lanes
                to.store(total if is_fresh is None else select(is_fresh, total, total + to.load(self.lanes)))

    def zero(self, dtype: str) -> Value:
        """A vector of empty sums, for a panel of this type."""
        return constant(0, vector(sum_type(dtype), self.lanes))

    def _sums(
        self, left: Sequence[Pointer], panel: Pointer, depth: Integer, ahead: Ahead | None
    ) -> list[Value]:
        # A low tile keeps several sets of sums, or each multiply-add would wait for the one before.
        sets, area = min(self.rows // len(left), 2), len(left) * self.vectors
        # It also waits for a panel that is in memory, which delivers several streams faster than one.
        # Those of a 16-bit panel would be too short to gain.
        is_streaming = ahead is not None and sets > 1 and itemsize(panel.dtype) == 4

        def steps(offsets: Sequence[Integer]) -> Callable[[Value, list[Value]], list[Value]]:
            def body(start: Value, state: list[Value]) -> list[Value]:
                wanted, *sums = state
                if ahead and not is_streaming:
                    wanted = ahead.fetch(wanted, len(offsets))
                parts, rows = as_rows(sums, area), [row + start for row in left]
                factors = self._factors(rows, offsets)
                for number, k in enumerate(offsets):
                    vectors = self.load(panel + start * self.columns + k * self.columns)
                    parts[number % sets] = add_outer(
                        parts[number % sets], factors(number), vectors, self.multiply_add
                    )
                return [wanted, *(value for part in parts for value in part)]

            return body

        state = [ahead.address if ahead else as_value(0), *[self.zero(panel.dtype)] * (sets * area)]
        if is_streaming:
            unroll, part = _UNROLL, depth // _UNROLL
            state = loop(0, part, 1, state, steps([n * part for n in range(unroll)]))
        else:
            unroll = self._unroll(len(left))
            state = loop(0, depth - depth % unroll, unroll, state, steps(range(unroll)))
        _, *state = loop(depth - depth % unroll, depth, 1, state, steps([0]))
        return self.in_order([tree(Value.__add__, state[place::area]) for place in range(area)], panel.dtype)

    def in_order(self, totals: list[Value], dtype: str) -> list[Value]:
        """Sums by their columns, from the order in which `load` gives a panel of this type."""
        if dtype != "bfloat16":
            return totals
        picks = [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)]
        halves = picks[: self.lanes], picks[self.lanes :]
        return [shuffle(even, odd, half) for even, odd in as_rows(totals, 2) for half in halves]

    def _unroll(self, height: int) -> int:
        """A step of a narrow tile is so short that the loop's own instructions count."""
        if self.by_lane:
            return _UNROLL
        return 2 if height < self.rows - 1 else _UNROLL * (2 if self.vectors <= 2 else 1)

    def _factors(
        self, rows: Sequence[Pointer], offsets: Sequence[Integer]
    ) -> Callable[[int], Iterator[Value]]:
        """Each row's element at one of the offsets, in every lane. It comes late, to spare registers."""
        if self.by_lane and offsets == range(self.lanes):
            held = [row.load(self.lanes) for row in rows]
            return lambda number: (lane_of(x, number) for x in held)
        return lambda number: ((row + offsets[number]).load().splat(self.lanes) for row in rows)

    def load(self, row: Pointer) -> list[Value]:
        """A row of a panel. bf16 comes as its even and its odd columns, which widen without a shuffle."""
        if row.dtype == "int16":
            # Pairs of bytes become words. They load as bytes, since IREE drops the sign of a widened bitcast.
            places = [(row + column).as_type("int8") for column in range(0, self.columns, self.lanes)]
            return [place.load(2 * self.lanes).to("int16").bitcast("int32") for place in places]
        if row.dtype != "bfloat16":
            return [(row + column).load(self.lanes) for column in range(0, self.columns, self.lanes)]
        starts = range(0, self.columns, 2 * self.lanes)
        pairs = [(row + column).as_type("int32").load(self.lanes) for column in starts]
        return [bits.bitcast("float32") for pair in pairs for bits in (pair << 16, pair & -0x10000)]


def sum_type(dtype: str) -> str:
    """For a panel of this type."""
    return "float32" if "float" in dtype else "int32"


def strided(start: Pointer, stride: Integer) -> RowPointers:
    return lambda place: start + place * stride


def shifted(rows: RowPointers, column: Integer) -> RowPointers:
    return lambda place: rows(place) + column


def cores_of(target: Target) -> int:
    """How many cores to plan for."""
    return host_cores() if target.name == "cpu" else 16


def share(total: Integer, parts: Value, number: Value, unit: int) -> Span:
    """One of `parts` even shares of `total`. Each starts at a whole `unit`."""
    units = ceil_div(as_value(total), unit)
    start = number * units // parts * unit
    return Span(start, minimum((number + 1) * units // parts * unit, total) - start)
