"""Timing contenders against each other, and what a suite reports.

A suite is a module of this package with `def run(bench: Bench) -> None`. It times each case with
`bench.case` and states its goals with `bench.goal`.
"""

from __future__ import annotations

import abc
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Call = Callable[[], Any]
OURS = "rowmax"


class Prepared(abc.ABC):
    """A contender that changes its own inputs, and must put them back outside the timing."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """It runs before each timed call."""


@dataclass
class Case:
    suite: str
    name: str
    seconds: dict[str, float]
    notes: dict[str, str] = field(default_factory=dict)
    """More columns for the table."""
    peers: tuple[str, ...] = ()

    @property
    def speedup(self) -> float:
        """How many times faster we are than the fastest peer."""
        return min((self.seconds[peer] for peer in self.peers), default=math.nan) / self.seconds[OURS]


@dataclass(frozen=True)
class Goal:
    suite: str
    name: str
    value: float
    limit: float
    unit: str
    is_ceiling: bool

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit if self.is_ceiling else self.value >= self.limit


class WrongOutputError(Exception):
    """A benchmark of a wrong answer means nothing."""


@dataclass
class Bench:
    threads: int
    rounds: int = 5
    pattern: str = ""
    """Only cases whose name holds this are wanted."""
    progress: Callable[[str], object] = print
    suite: str = ""
    cases: list[Case] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)

    def wants(self, name: str) -> bool:
        return self.pattern in name

    def case(
        self,
        name: str,
        contenders: Mapping[str, Call],
        *,
        check: Callable[[Any], bool],
        others: Mapping[str, Call] | None = None,
    ) -> Case:
        """Time `contenders`, which are ours and its peers, interleaved. `others` are timed with them.

        Every contender's output must pass `check`. A wrong one of ours stops the run; a wrong peer is
        named in the table and does not count.
        """
        self.progress(f"{self.suite}: {name}")
        wrong = [who for who, call in contenders.items() if not check(call())]
        if OURS in wrong:
            raise WrongOutputError(f"{self.suite}: {name}: rowmax's output is wrong")
        right = {who: call for who, call in contenders.items() if who not in wrong}
        for call in (others or {}).values():
            call()  # It may have to compile.
        seconds = interleave({**right, **(others or {})}, self.rounds)
        notes = {"wrong output": ", ".join(wrong)} if wrong else {}
        self.cases.append(Case(self.suite, name, seconds, notes, tuple(who for who in right if who != OURS)))
        return self.cases[-1]

    def goal(self, name: str, value: float, limit: float, unit: str = "x", *, at_most: bool = False) -> None:
        if not math.isnan(value):
            self.goals.append(Goal(self.suite, name, value, limit, unit, at_most))


def interleave(calls: Mapping[str, Call], rounds: int, burst: float = 0.04) -> dict[str, float]:
    """Seconds per call: the median of a burst of calls, in each contender's best round.

    One that is over ten times slower than the fastest gets a single round.
    """
    best = dict.fromkeys(calls, math.inf)
    for number in range(rounds):
        for who, call in calls.items():
            if number and best[who] > max(10 * min(best.values()), 0.2):
                continue
            _wait_until_idle()
            times: list[float] = []
            while sum(times) < burst:
                if isinstance(call, Prepared):
                    call.prepare()
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[who] = min(best[who], statistics.median_low(times))
    return best


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def close_to(expected: Any, tolerance: float) -> Callable[[Any], bool]:
    """A check of an array or a tensor, with `tolerance` both absolute and relative."""

    def check(actual: Any) -> bool:
        values = actual.float().numpy() if hasattr(actual, "numpy") else np.asarray(actual, np.float32)
        return bool(values.shape == expected.shape and np.allclose(values, expected, tolerance, tolerance))

    return check


def geometric_mean(values: Iterable[float]) -> float:
    found = list(values)
    return statistics.geometric_mean(found) if found else math.nan


def lowest(values: Iterable[float]) -> float:
    return min(values, default=math.nan)
