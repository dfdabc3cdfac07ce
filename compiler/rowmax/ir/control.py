"""Structured control flow, written as Python's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rowmax.ir.core import create
from rowmax.ir.value import Integer, Value, alike, as_value, select


def loop(
    start: Integer,
    stop: Integer,
    step: Integer,
    initial: Sequence[Value],
    body: Callable[[Value, list[Value]], Sequence[Value]],
) -> list[Value]:
    """Fold `body(index, state)` over range(start, stop, step)."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
        return list(body(as_value(start), list(initial)) if start < stop else initial)
    limits = alike(start, stop, step)
    types = [value.type for value in initial]
    op = create("scf.for", [*limits, *initial], types, regions=1)
    with op.add_block([limits[0].type, *types]).build() as (index, *state):
        create("scf.yield", body(index, state))
    return op.results


def each(start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
    """`for index in each(...)`: a loop with no state. Python runs its body once at most."""
    if isinstance(start, int) and isinstance(stop, int) and start >= stop:
        return
    limits = alike(start, stop, step)
    with create("scf.for", limits, regions=1).add_block([limits[0].type]).build() as (index,):
        yield index
        create("scf.yield")


def repeat_while(
    initial: Sequence[Value],
    test: Callable[[list[Value]], Value],
    body: Callable[[list[Value]], Sequence[Value]],
) -> list[Value]:
    types = [value.type for value in initial]
    op = create("scf.while", initial, types, regions=2)
    with op.add_block(types).build() as state:
        create("scf.condition", [test(state), *state])
    with op.add_block(types, region=1).build() as state:
        create("scf.yield", body(state))
    return op.results


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with create("scf.if", [condition], regions=2).add_block().build():
        yield
        create("scf.yield")


def branch(
    condition: Value,
    like: Sequence[Value],
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]] | None = None,
) -> list[Value]:
    """The values of one side, which have the types of `like`. With no other side, `like` itself."""
    op = create("scf.if", [condition], [value.type for value in like], regions=2)
    for region, side in enumerate((then, otherwise or (lambda: like))):
        with op.add_block(region=region).build():
            create("scf.yield", side())
    return op.results


def bisect(low: Integer, high: Integer, holds: Callable[[Value], Value]) -> Value:
    """The first index of [low, high) that `holds`, or `high`.

    Even if `holds` is not monotonic, it was seen to hold at the result, unless that is `high`, and seen
    to fail just before, unless the result is `low`.
    """

    def halve(state: list[Value]) -> list[Value]:
        first, end = state
        middle = (first + end) // 2
        found = holds(middle)
        return [select(found, first, middle + 1), select(found, middle, end)]

    return repeat_while(alike(low, high), lambda state: state[0] < state[1], halve)[0]
