"""`rowmax gpu` from start to end, over the emulator and the stand-in drivers."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.gpus import needs_stand_ins

from rowmax import tuning
from rowmax.cli.main import main
from rowmax.codegen.backend import backend_for, schedule_for
from rowmax.schedule import ScheduleInputs
from rowmax.target import Target

pytestmark = needs_stand_ins

TESTS = Path(__file__).parents[2]
SMALL = ["--head-dim", "16", "--group", "1"]
PATIENT = ["--case-seconds", "600", "--minutes", "120"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("ROWMAX_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.chdir(tmp_path)


def start(target, only, options, mishaps=()):
    chosen = [word for text in only for word in ("-k", text)]
    command = [sys.executable, "-m", "support.rehearsal", target, *mishaps, "--", *chosen, *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def rehearse(*arguments, status=0):
    process = start(*arguments)
    output, errors = process.communicate(timeout=7200)
    assert process.returncode == status, errors + report()
    assert output.split("\n\nThe whole report")[0] in report()
    return report()


def report():
    return Path("rowmax-gpu.md").read_text()


def until(condition):
    limit = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.05)


def test_right_wrong_and_faulting_kernels_are_told_apart():
    only = [
        "check plain, prefill",
        "check plain, decode",
        "another stream",
        "non-causal 1x1x80x16 float16, rowmax",
    ]
    mishaps = ["plain, decode=faults", "another stream=writes-nothing"]
    text = rehearse(
        "cuda:sm_80", only, [*SMALL, *PATIENT, "--candidates", "1", "--jobs", "1"], mishaps, status=1
    )
    assert re.search(r"\| plain \| passed, \d+% \| failed \|", text)
    assert "| another stream | wrong |" in text and "the output is wrong in" in text
    assert "| non-causal 1x1x80x16 float16 | 1.000 ms" in text
    assert not tuning.path().exists()


@pytest.mark.full
def test_a_hang_and_a_crash_cost_only_their_own_cases():
    only = [
        f"time {row} 1x1x80x16 float16, flash" for row in ("non-causal", "causal", "causal, with backward")
    ]
    mishaps = ["non-causal=hangs", "time causal 1=crashes"]
    text = rehearse("rocm:gfx942", [*only, "copy"], [*SMALL, "--case-seconds", "8", "--jobs", "4"], mishaps)
    assert "The peers' cases: 1 hung, 2 passed, 1 crashed." in text
    assert "out of time while running" in text and "Segmentation fault while running" in text
    assert text.count("in alone") == 2  # Each says where it was.
    assert not Path("/proc", Path("hanging").read_text()).exists()


def test_a_killed_command_leaves_its_report_and_no_process():
    only = ["copy", "time causal 1x1x80x16 float16, flash"]
    process = start("cuda:sm_80", only, [*SMALL, *PATIENT, "--jobs", "1"], ["causal=hangs"])
    try:
        until(lambda: Path("hanging").exists() and Path("hanging").read_text())
    finally:
        process.kill()
        process.communicate()
    assert "The run was not over" in report() and "1 passed, 1 not run" in report()
    status = Path("/proc", Path("hanging").read_text(), "status")
    until(lambda: not status.exists() or "zombie" in status.read_text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", "0"], "--minutes is 0"),
        (["--case-seconds", "nan"], "--case-seconds"),
        (["--jobs", "0"], "--jobs"),
        (["--report", "missing/gpu.md"], "there is no folder missing"),
        (["--report", "tuning.json"], "it is the tuning file"),
    ],
)
def test_bad_options_are_refused_at_once(options, message, capsys):
    assert main(["gpu", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so():
    done = subprocess.run(
        [sys.executable, "-m", "rowmax", "gpu"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1 and done.stderr.endswith("finds no CUDA or ROCm device\n")


@pytest.mark.full
def test_it_stops_when_time_runs_out():
    options = [*SMALL, "--minutes", "0.3", "--case-seconds", "600"]
    text = rehearse("cuda:sm_80", ["check plain, prefill"], options, ["plain=hangs"], status=1)
    assert "Time ran out" in text and "| plain | not run |" in text


@pytest.mark.full
def test_the_peers_compute_what_the_reference_does_and_take_turns():
    only = [", flash", "documents 1x1x80x16 float16, Flex", "time decode 1x2/1x528x16 float16, Flex"]
    text = rehearse("rocm:gfx942", only, [*PATIENT, "--head-dim", "16", "--group", "2", "--jobs", "3"])
    # A stand-in's graph holds none of torch's own ops, so its replay leaves an old result.
    assert re.search(r"cases: \d+ passed, 1 wrong\.", text) and re.search(r"in a graph .*\| wrong \|", text)
    marks = Path("turns").read_text().split()
    assert marks == ["start", "end"] * (len(marks) // 2) != []


@pytest.mark.full
def test_a_winner_is_checked_stored_and_then_used():
    target, shape = Target.parse("rocm:gfx942"), ScheduleInputs(*["float16"] * 3, 16, 16, 1)
    only = ["non-causal 1x1x80x16 float16, rowmax", "time decode 1x1x528x16 float16, rowmax"]
    text = rehearse(target.name, only, [*SMALL, *PATIENT, "--candidates", "2", "--jobs", "1"])
    assert "It is stored in" in text and "| paged (winner, group 1) | passed" in text
    stored, default = schedule_for(target, shape), backend_for(target).schedule(shape)
    assert stored.prefill != default.prefill
    assert (stored.decode, stored.workgroups, stored.split_keys) != (
        default.decode,
        default.workgroups,
        default.split_keys,
    )


@pytest.mark.full
def test_the_main_cases_of_rowmax_pass_on_hopper():
    only = [
        "check plain",
        "NumPy",
        "CUDA graph",
        "another stream",
        "bad page",
        "rowmax.torch",
        "sinks, backward",
    ]
    only += [f"{name}, prefill" for name in ("sum-exp", "lengths", "paged", "packed", "views", "check f8")]
    only += ["1x1x80x64 float16, rowmax", "graph 1x2/1x528x64 float16, rowmax"]
    options = [*PATIENT, "--head-dim", "64", "--group", "2", "--candidates", "1", "--jobs", "1"]
    assert re.search(r"rowmax's cases: \d\d passed\.", rehearse("cuda:sm_90", only, options))
