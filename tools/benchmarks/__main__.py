"""tools/bench: run suites, and print their tables and goals."""

from __future__ import annotations

import argparse
import importlib
import json
import math
import os
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import rowmax
from benchmarks.harness import OURS, Bench, Case, WrongOutputError
from rowmax.target import Target

SUITES = (
    "prefill",
    "decode",
    "halves",
    "overheads",
    "variants",
    "rows",
    "selected",
    "training",
    "serving",
    "ops",
    "gemm",
    "models",
    "llm",
    "tuning",
    "arm_code",
    "gpu_code",
    "gpu_calls",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description="Time rowmax beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; all by default")
    parser.add_argument(
        "-k", "--only", default="", metavar="TEXT", help="only the cases whose name holds TEXT"
    )
    parser.add_argument("--rounds", type=int, default=5, help="interleaved rounds per case (default 5)")
    parser.add_argument("--threads", type=int, default=rowmax.get_num_threads(), help="for every contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the speed-ups, as SVG or PNG")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)!r}; the suites are {', '.join(SUITES)}")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    os.environ.setdefault("ROWMAX_TUNING_FILE", os.path.join(os.devnull, "tuning.json"))  # Default schedules.
    rowmax.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    console = Console(width=None if sys.stdout.isatty() else 200, markup=False, highlight=False)
    target = Target.parse("cpu")
    machine = f"{target.chip}, {target.lanes} f32 lanes, {options.threads} threads"
    console.print(machine)
    with console.status("") as status:
        bench = Bench(options.threads, options.rounds, options.only, status.update)
        for bench.suite in options.suites or SUITES:
            try:
                importlib.import_module(f"benchmarks.{bench.suite}").run(bench)
            except WrongOutputError as error:
                console.print(str(error))
                return 1
            finally:  # What was measured before a failure or Ctrl-C took minutes.
                _show(console, bench)
    if options.json:
        figures = {
            "machine": machine,
            "cases": list(map(asdict, bench.cases)),
            "goals": list(map(asdict, bench.goals)),
        }
        options.json.write_text(json.dumps(figures, indent=1))
    if options.chart:
        importlib.import_module("benchmarks.chart").draw(bench.cases, machine, options.chart)
    return 0


def _show(console: Console, bench: Bench) -> None:
    cases = [case for case in bench.cases if case.suite == bench.suite]
    if cases:
        console.print(_table(bench.suite, cases))
    for goal in bench.goals:
        if goal.suite == bench.suite:
            wanted = f"{'at most' if goal.is_ceiling else 'at least'} {goal.limit:g}{goal.unit}"
            verdict = "met   " if goal.is_met else "MISSED"
            console.print(f"{verdict} {goal.name}: {goal.value:.3g}{goal.unit} ({wanted})")


def _table(title: str, cases: list[Case]) -> Table:
    timed = list(dict.fromkeys([OURS, *(who for case in cases for who in case.seconds)]))
    noted = list(dict.fromkeys(note for case in cases for note in case.notes))
    table = Table(f"{title} (ms)", box=box.MARKDOWN)
    for heading in (*timed, "speed-up", *noted):
        table.add_column(heading, justify="right")
    for case in cases:
        times = (
            f"{float(f'{case.seconds[who] * 1e3:.3g}'):g}" if who in case.seconds else "" for who in timed
        )
        speedup = "" if math.isnan(case.speedup) else f"{case.speedup:.2f}x"
        table.add_row(case.name, *times, speedup, *(case.notes.get(note, "") for note in noted))
    return table


if __name__ == "__main__":
    sys.exit(main())
