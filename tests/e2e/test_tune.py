import dataclasses
import json
import math

import numpy as np
import pytest

import rowmax
from rowmax import tuning
from rowmax.api.tune import shape_of, tune
from rowmax.cli.main import main
from rowmax.codegen.backend import backend_for, schedule_for
from rowmax.codegen.cpu.attention.schedule import default_schedule
from rowmax.codegen.cpu.backend import CpuBackend
from rowmax.descriptions.attention import describe
from rowmax.kernel import Kernel, cache_key
from rowmax.schedule import ScheduleInputs
from rowmax.target import Target
from rowmax.testing import reference_attention

HOST = Target.parse("cpu")
SPEC = rowmax.AttentionSpec(8, group=1)
FLAGS = [
    "tune",
    "--head-dim",
    "8",
    "--q-length",
    "40",
    "--kv-length",
    "70",
    "--candidates",
    "2",
    "--seconds",
    "0",
]
# As rowmax 0.1 wrote it. Every later release must read it.
FORMAT_1 = {
    "format": 1,
    "entries": [
        {
            "key": {
                "chip": HOST.chip,
                "lanes": HOST.lanes,
                "types": ["float32", "float32", "float32"],
                "head_dims": [8, 8],
                "group": 1,
            },
            "schedule": {
                "prefill": {
                    "rows": 32,
                    "keys": 24,
                    "row_step": 16,
                    "threads": 1,
                    "options": {"lanes": 8, "panel": 2, "broadcasts": 4, "pairs": 0},
                },
                "decode": {
                    "rows": 15,
                    "keys": 16,
                    "row_step": 15,
                    "threads": 1,
                    "options": {"lanes": 8, "panel": 1, "streams": 4},
                },
                "workgroups": 8,
                "split_keys": 256,
            },
        }
    ],
}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    path = tmp_path / "folder" / "tuning.json"
    monkeypatch.setenv("ROWMAX_TUNING_FILE", str(path))
    return path


def write(file, contents):
    file.parent.mkdir()
    file.write_text(contents if isinstance(contents, str) else json.dumps(contents))


def test_later_kernels_use_a_stored_schedule_and_stay_right(file):
    write(file, FORMAT_1)
    kernel = rowmax.compile(SPEC)
    assert "tensor<24x8xf32>" in kernel.mlir("tiled")
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 77, 8), np.float32)
    np.testing.assert_allclose(kernel(q, k, v), reference_attention(q, k, v), atol=2e-5)


def test_a_gpu_uses_a_stored_schedule_only_for_its_chip_and_without_lookups():
    gpu, other = Target.parse("cuda:sm_80"), Target.parse("cuda:sm_86")
    shape = ScheduleInputs(*["float16"] * 3, 64, 64, 1)
    masked = dataclasses.replace(shape, looks_up=True)
    before, stored = cache_key(gpu), backend_for(gpu).alternatives(shape)[1]
    tuning.store(shape, gpu, stored)
    assert schedule_for(gpu, shape) == stored != backend_for(gpu).schedule(shape)
    assert schedule_for(gpu, masked) == backend_for(gpu).schedule(masked)
    assert schedule_for(other, shape) == backend_for(other).schedule(shape)
    assert cache_key(gpu) != before


def test_the_command_stores_its_winner_beside_other_entries(file, capsys):
    other = {"key": {"chip": "another"}, "schedule": {"kept": True}}
    write(file, {"format": 1, "entries": [other]})
    assert main(FLAGS) == 0
    assert "candidate 2 of 2" in capsys.readouterr().err
    first, second = json.loads(file.read_text())["entries"]
    assert first == other
    assert second["schedule"] == schedule_for(HOST, shape_of(SPEC)).to_data()


def test_a_candidate_with_a_wrong_output_is_not_timed_or_kept(monkeypatch):
    default = CpuBackend(HOST).schedule(shape_of(SPEC))

    def spoil(description, target):
        kernel = Kernel(description.scheduled(default), target)
        return kernel if description == description.scheduled(default) else lambda q, k, v: np.zeros_like(q)

    monkeypatch.setattr("rowmax.api.tune.Kernel", spoil)
    spec = dataclasses.replace(SPEC, q_length=40, kv_length=70)
    outcome = tune(spec, reference_attention, candidates=2, seconds=0, progress=lambda *_: None)
    assert outcome.schedule == default
    assert [math.isinf(trial.seconds) for trial in outcome.trials["prefill"]] == [False, True]


@pytest.mark.parametrize(
    "contents", ["{", "[]", '{"format": 2, "entries": []}', '{"format": 1, "entries": [3]}']
)
def test_a_damaged_or_newer_file_warns_calls_and_is_never_overwritten(file, contents, capsys):
    write(file, contents)
    with pytest.warns(UserWarning, match="tuning.json"):
        assert schedule_for(HOST, shape_of(SPEC)) == backend_for(HOST).schedule(shape_of(SPEC))
    assert main(FLAGS) == 1
    assert "tuning.json" in capsys.readouterr().err
    assert file.read_text() == contents


def test_a_stored_schedule_that_would_overflow_the_stack_is_not_used(file):
    contents = json.loads(json.dumps(FORMAT_1))
    contents["entries"][0]["schedule"]["prefill"]["rows"] = 1600
    write(file, contents)
    with pytest.warns(UserWarning, match="stack"):
        assert schedule_for(HOST, shape_of(SPEC)) == backend_for(HOST).schedule(shape_of(SPEC))


@pytest.mark.quick("None-64", "7-576-cpu:x86-64-v3", "1-1-")
@pytest.mark.parametrize("target", ["cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:znver4", "cpu:neoverse-v1"])
@pytest.mark.parametrize("dim", [1, 64, 255, 576])
@pytest.mark.parametrize("group", [None, 1, 7])
def test_every_candidate_is_a_valid_schedule(target, dim, group):
    backend, shape = CpuBackend(Target.parse(target)), ScheduleInputs(*["bfloat16"] * 3, dim, dim, group)
    schedules = backend.alternatives(shape)
    assert schedules[0] == backend.schedule(shape)
    for schedule in schedules:
        backend.check(shape, schedule)


@pytest.mark.quick("37-21-8")
@pytest.mark.parametrize(("depth", "width", "lanes"), [(64, 64, 16), (37, 21, 8), (37, 21, 4)])
def test_bf16_in_pairs(depth, width, lanes):
    """On the dot or the matrix instruction where this CPU has it, and spelled out in FMAs elsewhere."""
    options = {"causal": "bottom_right", "window": (150, 0)}
    schedule = default_schedule(
        ScheduleInputs(*["bfloat16"] * 3, depth, width, 2), lanes, 32, 2, has_bf16_dot=True
    )
    spec = rowmax.AttentionSpec(depth, "bfloat16", value_dim=width, group=2, **options)
    kernel = Kernel(describe(spec).scheduled(schedule), HOST)
    random = np.random.default_rng(0)
    for queries, keys in ((100, 331), (9, 1101)):
        shapes = ((1, 4, queries, depth), (1, 2, keys, depth), (1, 2, keys, width))
        q, k, v = (random.standard_normal(shape).astype("bfloat16") for shape in shapes)
        v[0, 0, -3, 2], v[0, 1, -1, 1] = np.nan, np.inf
        expected = reference_attention(q, k, v, **options)
        np.testing.assert_allclose(kernel(q, k, v).astype(np.float32), expected, rtol=2e-2, atol=2e-2)


@pytest.mark.full
def test_bf16_uses_the_dot_instruction_where_the_target_has_it():
    assert (
        "vdpbf16ps" in rowmax.compile(rowmax.AttentionSpec(8, "bfloat16", group=1), "cpu:znver4").assembly()
    )
