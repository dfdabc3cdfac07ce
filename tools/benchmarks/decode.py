"""One to eight queries over a long cache, in f32, against the fastest peer for each shape."""

from __future__ import annotations

from benchmarks import machine, peers
from benchmarks.harness import OURS, Bench, geometric_mean, lowest
from benchmarks.peers import Problem

PROBLEMS = [
    Problem("GPT-2", 1, 12, 12, 1, 1023, 64, causal=True),
    Problem("Whisper", 1, 8, 8, 1, 1500, 64),
    Problem("Llama-2", 1, 32, 32, 1, 4096, 128, causal=True),
    Problem("SmolLM2", 1, 9, 3, 1, 333, 64, causal=True),
    Problem("SmolLM2", 1, 9, 3, 1, 4096, 64, causal=True),
    Problem("Llama-3", 1, 32, 8, 1, 2049, 128, causal=True),
    Problem("Llama-3", 1, 32, 8, 1, 16384, 128, causal=True),
    Problem("Llama-3", 8, 32, 8, 1, 2048, 128, causal=True),
    Problem("Llama-3", 64, 32, 8, 1, 256, 128, causal=True),
    Problem("Qwen2", 1, 28, 4, 1, 32768, 128, causal=True),
    Problem("Gemma", 1, 8, 1, 1, 8192, 256, causal=True),
    Problem("Llama-3", 1, 32, 8, 2, 16384, 128, causal=True),
    Problem("Llama-3", 1, 32, 8, 4, 4096, 128, causal=True),
    Problem("Llama-3", 1, 32, 8, 8, 16384, 128, causal=True),
]
BEYOND_CACHE = 100e6
"""Bytes of K and V from which a case is judged against the speed of memory."""
_MEMORY = "the memory's bandwidth where that is the limit"
_ARITHMETIC = "the FMA peak where that is the limit"


def run(bench: Bench) -> None:
    cases, grouped = [], []
    shares: dict[str, list[float]] = {_MEMORY: [], _ARITHMETIC: []}
    for problem in PROBLEMS:
        if not bench.wants(str(problem)):
            continue
        inputs = problem.inputs()
        limits = {"(FMA peak)": machine.multiply_add(), "(memory)": machine.read_memory()}
        calls = peers.contenders(problem, inputs, bench.threads)
        case = bench.case(str(problem), calls, check=problem.checker(*inputs), others=limits)
        size, seconds = inputs[1].nbytes + inputs[2].nbytes, case.seconds[OURS]
        of_peak = problem.flops / seconds / (machine.peak_flops() / case.seconds.pop("(FMA peak)"))
        of_memory = size / seconds / (machine.MEMORY_BYTES / case.seconds.pop("(memory)"))
        case.notes |= {
            "GB/s": f"{size / seconds / 1e9:.0f}",
            "of memory": f"{of_memory:.0%}",
            "of peak": f"{of_peak:.0%}",
        }
        cases.append(case)
        if problem.heads != problem.kv_heads:
            grouped.append(case)
        if size > BEYOND_CACHE:
            # The higher share is that of the limit which would take longer by itself.
            shares[_MEMORY if of_memory >= of_peak else _ARITHMETIC].append(100 * max(of_memory, of_peak))
    bench.goal("against the fastest peer, geometric mean", geometric_mean(c.speedup for c in cases), 1.5)
    bench.goal("against the fastest peer, worst shape", lowest(c.speedup for c in cases), 1.0)
    bench.goal("grouped heads, geometric mean", geometric_mean(c.speedup for c in grouped), 2.5)
    for limit, found in shares.items():
        bench.goal(f"beyond the cache, the share of {limit}, worst shape", lowest(found), 80, "%")
