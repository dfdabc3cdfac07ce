"""f16 and bf16, against the peers in the same type and against our own f32."""

from __future__ import annotations

from benchmarks import peers
from benchmarks.harness import OURS, Bench, geometric_mean, lowest
from benchmarks.peers import Problem
from rowmax.codegen.cpu.backend import CpuBackend
from rowmax.target import Target

PROBLEMS = [
    Problem("BERT", 1, 12, 12, 512, 512, 64),
    Problem("ViT", 2, 12, 12, 197, 197, 64),
    Problem("Llama", 1, 8, 2, 2048, 2048, 128, causal=True),
    Problem("Llama-3", 1, 32, 8, 1, 8192, 128, causal=True),
]


def run(bench: Bench) -> None:
    speedups, over_f32, bf16_over_f32, bf16_over_torch = [], [], [], []
    for dtype in ("float16", "bfloat16"):
        for problem in PROBLEMS:
            if not bench.wants(name := f"{problem} {dtype}"):
                continue
            inputs = problem.inputs(dtype)
            calls = {OURS: peers.ours(problem, inputs), "torch": peers.torch_sdpa(problem, inputs)}
            calls |= peers.in_openvino(problem, inputs, bench.threads)
            if dtype == "float16":  # It has no bf16 attention on a CPU.
                calls["ort Attention"] = peers.onnx_attention(problem, inputs, bench.threads)
            others = {"rowmax f32": peers.ours(problem, problem.inputs())}
            case = bench.case(name, calls, check=problem.checker(*inputs), others=others)
            speedups.append(case.speedup)
            over_f32.append(case.seconds["rowmax f32"] / case.seconds[OURS])
            case.notes["over f32"] = f"{over_f32[-1]:.2f}x"
            if dtype == "bfloat16" and problem.queries > 1:
                bf16_over_f32.append(over_f32[-1])
                bf16_over_torch.append(case.seconds["torch"] / case.seconds[OURS])
    bench.goal("f16 and bf16 against our f32, worst shape", lowest(over_f32), 0.9)
    bench.goal("against the fastest peer, worst shape", lowest(speedups), 1.0)
    bench.goal("bf16 prefill against torch's bf16", geometric_mean(bf16_over_torch), 2.2)
    if CpuBackend(Target.parse("cpu")).has_bf16_dot:
        bench.goal("bf16 prefill against our f32", geometric_mean(bf16_over_f32), 1.5)
