"""Emulation must notice when our own kernels are broken."""

import functools
import re

import numpy as np
import pytest
from support.arrays import assert_close, qkv
from support.executors import EMULATED, full

import rowmax
from rowmax.codegen.backend import machine_for
from rowmax.target import Target
from rowmax.testing import emulate, reference_attention
from rowmax.testing.emulator import EmulationError, Module

CAUSAL = {"causal": "bottom_right"}
SPEC = rowmax.AttentionSpec(
    16, "float16", q_heads=2, kv_heads=1, batch=1, q_length=64, kv_length=200, **CAUSAL
)
BARRIER = r"@llvm\.(nvvm\.barrier|amdgcn\.s\.barrier)"


def check(run):
    q, k, v = qkv(1, 1, 64, 200, "float16", depth=16, width=16)
    v[0, 0, 150, 3] = v[0, 0, 190, 5] = np.nan  # So that masked blocks need cleaning.
    assert_close(run(q, k, v), reference_attention(q, k, v, **CAUSAL))


def survivors(target, pattern):
    """The lines of LLVM IR that match, and of those the ones whose removal goes unnoticed."""
    files = rowmax.compile(SPEC, target)._intermediates()
    (name,) = (name for name in files if name.endswith(".ll"))
    lines = files[name].splitlines()
    found = [n for n, line in enumerate(lines) if " call " in line and re.search(pattern, line)]

    def passes(kept):
        module = Module({**files, name: "\n".join(kept)}, target)
        try:
            check(lambda *arrays: module.run(arrays, timeout=20)[0])
        except (EmulationError, AssertionError):
            return False
        return True

    assert passes(lines)
    return found, [n for n in found if passes(lines[:n] + lines[n + 1 :])]


@pytest.mark.parametrize("target", [*EMULATED[:2], *full(EMULATED[2])])
def test_a_missing_barrier_shows(target):
    found, unnoticed = survivors(target, BARRIER)
    assert len(found) >= 6 and not unnoticed, (found, unnoticed)


def test_a_missing_wait_for_copies_shows():
    found, unnoticed = survivors("cuda:sm_80", r"cp\.async\.wait")
    assert len(found) == 4 and not unnoticed


@pytest.mark.parametrize("target", EMULATED)
@pytest.mark.parametrize("method", ["value_offset", *full("key_offset")])
def test_swapped_lanes_show(target, method, monkeypatch):
    check(functools.partial(emulate, rowmax.compile(SPEC, target)))
    instruction = type(machine_for(Target.parse(target)).instruction("float16"))
    original = getattr(instruction, method)
    monkeypatch.setattr(
        instruction, method, lambda self, layout, lane, **named: original(self, layout, lane ^ 1, **named)
    )
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(functools.partial(emulate, rowmax.compile(SPEC, target)))
