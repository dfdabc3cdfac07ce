"""Decoding from a paged cache and from an 8-bit one, against a contiguous f32 cache."""

from __future__ import annotations

import functools

import numpy as np

import rowmax
from benchmarks import peers
from benchmarks.harness import OURS, Bench, Call, lowest
from benchmarks.peers import Problem

PAGED = [Problem("Llama-3", 1, 32, 8, 1, 2048, 128), Problem("Llama-3", 4, 32, 8, 1, 8192, 128)]
QUANTISED = [Problem("Llama-3", 4, 32, 8, 1, 8192, 128), Problem("Llama-2", 1, 32, 32, 1, 8192, 128)]
CONTIGUOUS = "contiguous f32"


def run(bench: Bench) -> None:
    paged = [
        _paged(bench, p, size) for p in PAGED for size in (16, 128) if bench.wants(f"{p} pages of {size}")
    ]
    types = ("int8", "float8_e4m3fn")
    quantised = [
        _quantised(bench, p, dtype) for p in QUANTISED for dtype in types if bench.wants(f"{p} {dtype}")
    ]
    bench.goal("paged time over contiguous, worst case", 1 / lowest(paged), 1.15, at_most=True)
    bench.goal("an 8-bit cache against f32, worst case", lowest(quantised), 1.5)


def _compare(bench: Bench, name: str, problem: Problem, call: Call, inputs: list[np.ndarray]) -> float:
    calls = {OURS: call, CONTIGUOUS: peers.ours(problem, inputs)}
    return bench.case(name, calls, check=problem.checker(*inputs)).speedup


def _paged(bench: Bench, problem: Problem, size: int) -> float:
    """The pages lie in random order."""
    q, k, v = problem.inputs()
    table = np.random.default_rng(0).permutation(problem.batch * problem.keys // size).astype(np.int32)

    def pages(cache: np.ndarray) -> np.ndarray:
        split = cache.reshape(problem.batch, problem.kv_heads, -1, size, problem.dim).transpose(0, 2, 1, 3, 4)
        return peers.aligned(split.reshape(-1, *split.shape[2:])[np.argsort(table)])

    lengths = np.full(problem.batch, problem.keys, np.int32)
    arguments = (q, pages(k), pages(v), table.reshape(problem.batch, -1), lengths)
    call = functools.partial(rowmax.paged_attention, *arguments)
    return _compare(bench, f"{problem} pages of {size}", problem, call, [q, k, v])


def _quantised(bench: Bench, problem: Problem, dtype: str) -> float:
    q, *caches = problem.inputs()
    scale = np.float32(1 / 16)
    k, v = (peers.aligned((cache / scale).astype(dtype)) for cache in caches)
    call = functools.partial(rowmax.attention, q, k, v, k_scale=scale, v_scale=scale)
    widened = [peers.aligned(cache.astype(np.float32) * scale) for cache in (k, v)]
    return _compare(bench, f"{problem} {dtype}", problem, call, [q, *widened])
