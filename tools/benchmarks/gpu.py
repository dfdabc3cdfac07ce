"""Prefill and decode on this machine's GPU, beside torch's SDPA. Times include waiting for the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import rowmax
from benchmarks.harness import OURS, Bench, close_to
from benchmarks.peers import Problem
from rowmax.spec import TOLERANCE
from rowmax.target import listing

PROBLEMS = [
    Problem("BERT", 32, 12, 12, 512, 512, 64),
    Problem("ViT-H", 32, 16, 16, 257, 257, 80),
    Problem("SDXL", 2, 10, 10, 4096, 4096, 64),
    Problem("Flux", 1, 24, 24, 4608, 4608, 128),
    Problem("Llama", 2, 32, 8, 4096, 4096, 128, causal=True),
    Problem("Gemma", 2, 8, 4, 4096, 4096, 256, causal=True),
    Problem("Llama decode", 1, 32, 8, 1, 32768, 128),
    Problem("Llama decode", 32, 32, 8, 1, 4096, 128),
]
_CHECKED_QUERIES = 64


def run(bench: Bench) -> None:
    if not torch.cuda.is_available():
        print("gpu: skipped, because torch finds no CUDA or ROCm device")
    elif (target := _target()) not in dict(listing()):
        print(f"gpu: skipped, because rowmax does not compile for {target}")
    else:
        for problem in PROBLEMS:
            for dtype in (torch.float16, torch.bfloat16):
                time_case(bench, problem, dtype, target, "cuda")


def time_case(bench: Bench, problem: Problem, dtype: torch.dtype, target: str, device: str) -> None:
    element = str(dtype).removeprefix("torch.")
    name = f"{problem} {element} {target}"
    if not bench.wants(name):
        return
    q, k, v = (torch.from_numpy(x).to(device, dtype) for x in problem.inputs())
    peer = partial(scaled_dot_product_attention, is_causal=problem.causal, enable_gqa=True)
    # The last head's last queries, in f64: all of them would not fit the device.
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=device)
    seen = (seen.tril() if problem.causal else seen)[-_CHECKED_QUERIES:]
    sample = [x[-1:, -1:].double() for x in (q[:, :, -_CHECKED_QUERIES:], k, v)]
    expected = scaled_dot_product_attention(sample[0], sample[1], sample[2], seen)
    is_close = close_to(expected.cpu().numpy(), TOLERANCE[element])

    def finished(call: Callable[[], torch.Tensor]) -> torch.Tensor:
        out = call()
        torch.get_device_module(device).synchronize()
        return out

    ours = partial(rowmax.attention, q, k, v, causal=problem.causal, target=target)
    calls = {OURS: partial(finished, ours), "torch": partial(finished, partial(peer, q, k, v))}
    case = bench.case(name, calls, check=lambda out: is_close(out[-1:, -1:, -_CHECKED_QUERIES:].cpu()))
    case.notes["TFLOP/s"] = f"{problem.flops / case.seconds[OURS] / 1e12:.3g}"


def _target() -> str:
    properties = torch.cuda.get_device_properties(0)
    if torch.version.hip:
        return f"rocm:{properties.gcnArchName.partition(':')[0]}"
    return f"cuda:sm_{properties.major}{properties.minor}"
