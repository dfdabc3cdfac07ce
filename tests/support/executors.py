"""The ways to run an attention, so that one test serves every target."""

import dataclasses
import functools
import inspect
import shutil
import subprocess

import numpy as np
import pytest

import rowmax
from rowmax.api.call import kernel_for
from rowmax.api.mods import trace_mods
from rowmax.codegen.cpu.attention.schedule import default_schedule
from rowmax.kernel import Kernel
from rowmax.schedule import ScheduleInputs
from rowmax.target import Target
from rowmax.testing import reference_attention
from rowmax_runtime import cpu_features
from support import arm
from support.arrays import assert_close
from support.forms import offsets, pack, to_pages, varlen_reference

_PUBLIC = {
    "dense": rowmax.attention,
    "paged": rowmax.paged_attention,
    "varlen": rowmax.varlen_attention,
    "weights": rowmax.attention_weights,
}


def call_of(form, *operands, score_mod=None, mask_mod=None, **options):
    """What a public function would run."""
    mods = trace_mods(score_mod, mask_mod, numbers_are_inputs=True)
    return inspect.unwrap(_PUBLIC[form])(*operands, score_mod=mods, **options)


@dataclasses.dataclass(frozen=True)
class Executor:
    """Calls the public functions."""

    target: str = "cpu"
    dtype: str = "float32"
    """The type that the target's fastest path takes."""

    def run(self, form, *operands, **options):
        return _PUBLIC[form](*operands, **options, target=self.target)

    def call(self, kernel, *operands, **named):
        return kernel(*operands, **named)

    def attention(self, q, k, v, **options):
        return self.run("dense", q, k, v, **options)

    def check(self, q, k, v, **options):
        """Compare with the reference, and give the result."""
        result = self.attention(q, k, v, **options)
        assert_close(result, reference_attention(q, k, v, **options))
        return result

    def check_paged(self, q, k, v, page_size, kv_lengths, **options):
        pages = to_pages(k, v, kv_lengths, page_size)
        result = self.run("paged", q, *pages, kv_lengths=kv_lengths, **options)
        assert_close(result, reference_attention(q, k, v, kv_lengths=kv_lengths, **options))

    def check_step(self, q, k, v, pages, q_lengths, kv_lengths, page_layout="hsd", **options):
        """Packed queries over `pages`, which hold k and v."""
        *caches, table = pages
        if page_layout == "shd":
            caches = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in caches]
        options["kv_lengths"] = kv_lengths
        packing = {"cu_seqlens_q": offsets(q_lengths), "page_layout": page_layout}
        result = self.run("paged", pack(q, q_lengths), *caches, table, **packing, **options)
        assert_close(result, varlen_reference(q, k, v, q_lengths, kv_lengths, **options))

    def check_varlen(self, q, k, v, q_lengths, k_lengths, **options):
        tokens = pack(q, q_lengths), pack(k, k_lengths), pack(v, k_lengths)
        result = self.run("varlen", *tokens, offsets(q_lengths), offsets(k_lengths), **options)
        assert_close(result, varlen_reference(q, k, v, q_lengths, k_lengths, **options))


@dataclasses.dataclass(frozen=True)
class Emulated(Executor):
    """Runs a GPU's code on the CPU."""

    dtype: str = "float16"

    def run(self, form, *operands, **options):
        call = call_of(form, *operands, **options)
        return self.call(kernel_for(call, self.target), *call.values)

    def call(self, kernel, *operands, **named):
        return rowmax.testing.emulate(kernel, *operands, **named)


@dataclasses.dataclass(frozen=True)
class OnArm(Emulated):
    """Runs an Arm CPU's code under qemu."""

    dtype: str = "float32"

    def call(self, kernel, *operands, **named):
        return arm.call(self.target, kernel.to_bytes(), *operands, **named)


@dataclasses.dataclass(frozen=True)
class Rescheduled(Executor):
    """Runs on this machine the schedule of a CPU with other registers. LLVM splits or widens the vectors."""

    lanes: int = 16
    registers: int = 32
    cores: int | None = None

    def run(self, form, *operands, **options):
        call = call_of(form, *operands, **options)
        return _rescheduled(call.description, self.lanes, self.registers, self.cores)(*call.values)


@functools.cache
def _rescheduled(description, lanes, registers, cores):
    q, k, v, *_ = description.declare().arguments
    shape = ScheduleInputs(q.dtype, k.dtype, v.dtype, q.shape[-1], v.shape[-1], description.group)
    return Kernel(
        description.scheduled(default_schedule(shape, lanes, registers, cores)), Target.parse("cpu")
    )


def _lines(*command):
    if not shutil.which(command[0]):
        return []
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()


@functools.cache
def installed_gpu():
    """The target of this machine's first GPU, or None."""
    cuda = _lines("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    names = [f"cuda:sm_{capability.replace('.', '')}" for capability in cuda]
    names += [f"rocm:{chip}" for chip in _lines("rocm_agent_enumerator")]
    known = dict(rowmax.target.listing())
    return next((name for name in names if name in known), None)


EMULATED = ("cuda:sm_80", "rocm:gfx942", "rocm:gfx1100")
ARM = (arm.GRAVITON_2, arm.GRAVITON_3)
SCHEDULES = {"avx512-schedule": (16, 32), "neon-schedule": (4, 32)}


def executor(name):
    """By a target's name, "gpu" or a key of SCHEDULES. Skips the test if this machine cannot run it."""
    if name in SCHEDULES:
        return Rescheduled("cpu", "float32", *SCHEDULES[name])
    if name == "gpu":
        if installed_gpu() is None:
            pytest.skip("this machine has no GPU that rowmax compiles for")
        return Executor(installed_gpu(), "float16")
    target = Target.parse(name)
    if target.kind != "cpu":
        return Emulated(name)
    if arm.is_emulated(name):
        arm.require()
        return OnArm(name)
    if target.arch != cpu_features.architecture() or cpu_features.missing_features(target.features):
        pytest.skip(f"this machine cannot run code for {name}")
    return Executor(name)


def full(*names):
    """Parameters that only the long run takes."""
    return [pytest.param(name, marks=pytest.mark.full) for name in names]
