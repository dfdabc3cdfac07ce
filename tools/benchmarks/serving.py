"""Paged caches, 8-bit ones and an engine's steps, each against the plain way of doing the same work."""

from __future__ import annotations

import functools

import numpy as np

import rowmax
from benchmarks import peers
from benchmarks.harness import OURS, Bench, Call, lowest
from benchmarks.peers import Problem

PAGED = [Problem("Llama-3", 1, 32, 8, 1, 2048, 128), Problem("Llama-3", 4, 32, 8, 1, 8192, 128)]
QUANTISED = [Problem("Llama-3", 4, 32, 8, 1, 8192, 128), Problem("Llama-2", 1, 32, 32, 1, 8192, 128)]
STEP = [
    Problem("Llama-3", 1, 32, 8, 512, 2048, 128, causal=True),
    Problem("Llama-3", 16, 32, 8, 1, 2048, 128),
]
SHARED, PREFIX = Problem("Llama-3", 32, 32, 8, 1, 4096 + 64, 128), 4096
LATENT, LATENT_WIDTH = Problem("DeepSeek-V2-Lite", 8, 16, 1, 1, 8192, 576), 512
PAGE = 16
CONTIGUOUS = "contiguous f32"


def run(bench: Bench) -> None:
    paged = [
        _paged(bench, p, size) for p in PAGED for size in (16, 128) if bench.wants(f"{p} pages of {size}")
    ]
    for form in ("contiguous", f"pages of {PAGE}"):
        if bench.wants(name := f"{PAGED[-1]} {form}, lengths before heads"):
            _heads_last(bench, name, PAGED[-1], is_paged=form != "contiguous")
    types = ("int8", "float8_e4m3fn")
    quantised = [
        _quantised(bench, p, dtype) for p in QUANTISED for dtype in types if bench.wants(f"{p} {dtype}")
    ]
    bench.goal("paged time over contiguous, worst case", 1 / lowest(paged), 1.05, at_most=True)
    bench.goal("an 8-bit cache against f32, worst case", lowest(quantised), 1.5)
    if bench.wants(name := f"a step of {STEP[0]} and {STEP[1]}"):
        bench.goal("a mixed step's time over its parts'", 1 / _step(bench, name), 1.05, at_most=True)
    if bench.wants(name := f"{SHARED} with a prefix of {PREFIX}"):
        bench.goal("a shared prefix against unshared", _shared(bench, name), 3.0)
    if bench.wants(name := f"{LATENT} with V in K"):
        _latent(bench, name)


def _compare(bench: Bench, name: str, problem: Problem, call: Call, inputs: list[np.ndarray]) -> float:
    calls = {OURS: call, CONTIGUOUS: peers.ours(problem, inputs)}
    return bench.case(name, calls, check=problem.checker(*inputs)).speedup


def _as_pages(k: np.ndarray, v: np.ndarray, size: int) -> list[np.ndarray]:
    """The arguments of `paged_attention` after q. The pages lie in random order."""
    batch, heads, keys, _ = k.shape
    table = np.random.default_rng(0).permutation(batch * keys // size).astype(np.int32)

    def pages(cache: np.ndarray) -> np.ndarray:
        split = cache.reshape(batch, heads, -1, size, cache.shape[3]).transpose(0, 2, 1, 3, 4)
        return peers.aligned(split.reshape(-1, *split.shape[2:])[np.argsort(table)])

    return [pages(k), pages(v), table.reshape(batch, -1), np.full(batch, keys, np.int32)]


def _paged(bench: Bench, problem: Problem, size: int) -> float:
    q, k, v = problem.inputs()
    call = functools.partial(rowmax.paged_attention, q, *_as_pages(k, v, size))
    return _compare(bench, f"{problem} pages of {size}", problem, call, [q, k, v])


def _heads_last(bench: Bench, name: str, problem: Problem, *, is_paged: bool) -> None:
    q, k, v = problem.inputs()
    given = _as_pages(k, v, PAGE) if is_paged else [k, v]
    views = [peers.aligned(np.ascontiguousarray(x.swapaxes(1, 2))).swapaxes(1, 2) for x in given[:2]]
    call = functools.partial(rowmax.paged_attention if is_paged else rowmax.attention, q, *views, *given[2:])
    _compare(bench, name, problem, call, [q, k, v])


def _step(bench: Bench, name: str) -> float:
    """One call for a chunk of prefill and some decoding sequences, against a call for each part."""
    inputs = [problem.inputs() for problem in STEP]
    parts = list(map(peers.ours, STEP, inputs))
    tokens = np.concatenate([q.swapaxes(1, 2).reshape(-1, *q.shape[1::2]) for q, _, _ in inputs])
    offsets = np.cumsum([0, *(p.queries for p in STEP for _ in range(p.batch))], dtype=np.int32)
    k, v = (np.concatenate([each[side] for each in inputs]) for side in (1, 2))
    arguments = (peers.aligned(tokens), *_as_pages(k, v, PAGE))
    call = functools.partial(rowmax.paged_attention, *arguments, cu_seqlens_q=offsets, causal="bottom_right")

    def check(out: np.ndarray | list[np.ndarray]) -> bool:
        if isinstance(out, np.ndarray):
            out = [out[None, : offsets[1]].swapaxes(1, 2), out[offsets[1] :, :, None]]
        return all(p.checker(*given)(part) for p, given, part in zip(STEP, inputs, out, strict=True))

    calls: dict[str, Call] = {OURS: call, CONTIGUOUS: lambda: [part() for part in parts]}
    return bench.case(name, calls, check=check).speedup


def _shared(bench: Bench, name: str) -> float:
    """Against the same keys, of which each sequence has a copy of its own."""
    q, k, v = SHARED.inputs()
    for cache in (k, v):
        cache[1:, :, :PREFIX] = cache[0, :, :PREFIX]
    k_pages, v_pages, own, lengths = _as_pages(k, v, PAGE)
    common = own.copy()
    common[:, : PREFIX // PAGE] = own[0, : PREFIX // PAGE]
    calls: dict[str, Call] = {
        who: functools.partial(rowmax.paged_attention, q, k_pages, v_pages, table, lengths)
        for who, table in ((OURS, common), ("unshared", own))
    }
    return bench.case(name, calls, check=SHARED.checker(q, k, v)).speedup


def _latent(bench: Bench, name: str) -> None:
    q, k, _ = LATENT.inputs()
    v = k[..., :LATENT_WIDTH]
    k_pages, v_pages, *rest = _as_pages(k, v, PAGE)
    calls: dict[str, Call] = {
        who: functools.partial(rowmax.paged_attention, q, k_pages, values, *rest)
        for who, values in ((OURS, k_pages[..., :LATENT_WIDTH]), ("V apart", v_pages))
    }
    bench.case(name, calls, check=LATENT.checker(q, k, v))


def _quantised(bench: Bench, problem: Problem, dtype: str) -> float:
    q, *caches = problem.inputs()
    scale = np.float32(1 / 16)
    k, v = (peers.aligned((cache / scale).astype(dtype)) for cache in caches)
    call = functools.partial(rowmax.attention, q, k, v, k_scale=scale, v_scale=scale)
    widened = [peers.aligned(cache.astype(np.float32) * scale) for cache in (k, v)]
    return _compare(bench, f"{problem} {dtype}", problem, call, [q, *widened])
