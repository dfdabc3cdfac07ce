"""What a call costs besides its arithmetic: time when tiny, the first compile, and memory."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile

import rowmax.torch
from benchmarks import peers
from benchmarks.harness import OURS, Bench
from benchmarks.peers import Problem

_FIRST_CALL = """
import time, numpy as np, rowmax
q = np.ones((1, 8, 64, 128), np.float32)
start = time.perf_counter()
rowmax.attention(q, q[:, :2], q[:, :2], causal=True)
print(time.perf_counter() - start)
"""
_WARM_START = """
import time
start = time.perf_counter()
import numpy as np, rowmax
q = np.ones((1, 8, 64, 128), np.float32)
rowmax.attention(q, q, q), rowmax.attention(q, q, q, causal=True)
rowmax.ops.skip_layer_norm(q, q, q[0, 0, 0])
print(time.perf_counter() - start)
"""
# Linux's high-water mark of this process alone; getrusage would report the parent's too.
_EXTRA_MEMORY = """
import re, numpy as np, rowmax
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
q, k, v = np.ones((3, 1, 1, 32768, 64), np.float32)
rowmax.attention(q[:, :, :4], k[:, :, :4], v[:, :, :4])
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
out = rowmax.attention(q, k, v)
print((status("VmHWM") - before - out.nbytes) / 1e6)
"""


def run(bench: Bench) -> None:
    tiny = Problem("tiny", 1, 2, 2, 4, 8, 64)
    if bench.wants(str(tiny)):
        inputs = tiny.inputs()
        case = bench.case(
            str(tiny), peers.contenders(tiny, inputs, bench.threads), check=tiny.checker(*inputs)
        )
        bench.goal("a warm tiny call against the fastest peer", case.speedup, 1)
    if bench.wants(name := f"{tiny} by rowmax.torch"):
        inputs = tiny.inputs()
        q, k, v = map(peers.as_torch, inputs)
        ours = functools.partial(rowmax.torch.scaled_dot_product_attention, q, k, v)
        case = bench.case(
            name, {OURS: ours, "torch": peers.torch_sdpa(tiny, inputs)}, check=tiny.checker(*inputs)
        )
        bench.goal("the same through the drop-in for torch", case.speedup, 1)
    if bench.wants("first compile"):
        seconds = min(_in_new_process(_FIRST_CALL) for _ in range(min(bench.rounds, 3)))
        bench.goal("the first call, with an empty cache", seconds, 3, " s", at_most=True)
    if bench.wants("warm start"):
        seconds = _in_new_process(_WARM_START, runs=4)
        bench.goal("importing rowmax and calling three cached kernels", seconds, 0.4, " s", at_most=True)
    if bench.wants("memory") and sys.platform == "linux":
        extra = max(_in_new_process(_EXTRA_MEMORY), 0)
        bench.goal("memory beyond inputs and output at length 32,768", extra, 16, " MB", at_most=True)


def _in_new_process(program: str, runs: int = 1) -> float:
    """The least that it prints, in runs that share a cache which starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "ROWMAX_CACHE_DIR": cache}
        command = [sys.executable, "-c", program]
        return min(float(subprocess.check_output(command, env=environment)) for _ in range(runs))
