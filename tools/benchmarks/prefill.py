"""Many queries, in f32, against the fastest peer for each shape."""

from __future__ import annotations

from benchmarks import machine, peers
from benchmarks.harness import OURS, Bench, geometric_mean, lowest
from benchmarks.peers import Problem

PROBLEMS = [
    Problem("MiniLM", 8, 12, 12, 100, 100, 32),
    Problem("BERT", 4, 12, 12, 128, 128, 64),
    Problem("BERT", 1, 12, 12, 512, 512, 64),
    Problem("ViT", 2, 12, 12, 197, 197, 64),
    Problem("ViT-H", 1, 16, 16, 257, 257, 80),
    Problem("Whisper", 1, 8, 8, 1500, 1500, 64),
    Problem("DiT", 1, 8, 8, 2048, 2048, 128),
    Problem("DiT", 1, 4, 4, 4096, 4096, 64),
    Problem("GPT-2", 2, 12, 12, 333, 333, 64, causal=True),
    Problem("GPT-2", 1, 12, 12, 1024, 1024, 64, causal=True),
    Problem("Llama", 1, 32, 8, 127, 127, 128, causal=True),
    Problem("Phi-3", 1, 32, 32, 501, 501, 96, causal=True),
    Problem("Gemma", 1, 8, 4, 1000, 1000, 256, causal=True),
    Problem("SmolLM2", 1, 9, 3, 2048, 2048, 64, causal=True),
    Problem("Llama", 1, 16, 4, 2048, 2048, 128, causal=True),
    Problem("Llama", 1, 4, 1, 8192, 8192, 128, causal=True),
]


def run(bench: Bench) -> None:
    cases, long, short = [], [], []
    for problem in PROBLEMS:
        if not bench.wants(str(problem)):
            continue
        inputs = problem.inputs()
        calls, others = (
            peers.contenders(problem, inputs, bench.threads),
            {"(FMA peak)": machine.multiply_add()},
        )
        case = bench.case(str(problem), calls, check=problem.checker(*inputs), others=others)
        speed, peak = (
            problem.flops / case.seconds[OURS],
            machine.peak_flops() / case.seconds.pop("(FMA peak)"),
        )
        case.notes |= {"GFLOP/s": f"{speed / 1e9:.0f}", "of peak": f"{speed / peak:.0%}"}
        cases.append(case)
        long += [100 * speed / peak] * (problem.keys >= 512)
        short += [100 * speed / peak] * (problem.keys <= 256)
    bench.goal("f32 against the fastest peer, geometric mean", geometric_mean(c.speedup for c in cases), 1.5)
    bench.goal("f32 against the fastest peer, worst shape", lowest(c.speedup for c in cases), 1.12)
    bench.goal("share of the FMA peak from length 512 up, worst shape", lowest(long), 92, "%")
    bench.goal("share of the FMA peak at lengths 64 to 256, worst shape", lowest(short), 85, "%")
