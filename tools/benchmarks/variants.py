"""Mods against compiled FlexAttention, with its block mask built outside the timing. It needs g++."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rowmax
from benchmarks import peers
from benchmarks.harness import OURS, Bench, close_to, geometric_mean, interleave, lowest
from benchmarks.peers import Problem

Mod = Callable[..., Any]
HEADS, DIM, WINDOW = 8, 64, 256
LENGTHS = (1024, 3000, 8192)


def _causal(b: Any, h: Any, q: Any, k: Any) -> Any:
    return q >= k


def _window(b: Any, h: Any, q: Any, k: Any) -> Any:
    return (q >= k) & (q - k <= WINDOW)


def _variants(length: int) -> dict[str, tuple[Mod | None, Mod]]:
    """Both sides run the very same functions."""
    cuts = torch.randperm(length, generator=torch.Generator().manual_seed(0))[:7].sort().values
    document = torch.bucketize(torch.arange(length), cuts)
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS)
    prefix = torch.tensor([length // 4])
    return {
        "window": (None, _window),
        "documents": (None, lambda b, h, q, k: (document[q] == document[k]) & (q >= k)),
        "ALiBi": (lambda score, b, h, q, k: score + slopes[h] * (k - q), _causal),
        "softcap": (lambda score, b, h, q, k: 30 * torch.tanh(score / 30), _causal),
        "prefix-LM": (None, lambda b, h, q, k: (k < prefix[b]) | (q >= k)),
    }


def run(bench: Bench) -> None:
    cases = []
    for length in LENGTHS:
        q, k, v = Problem("", 1, HEADS, HEADS, length, length, DIM).inputs()
        for variant, (score_mod, mask_mod) in _variants(length).items():
            if not bench.wants(name := f"{variant} 1x{HEADS}x{length}x{DIM}"):
                continue
            torch.compiler.reset()
            blocks = create_block_mask(mask_mod, 1, None, length, length, device="cpu")
            flex: Mod = torch.compile(flex_attention, dynamic=False)
            mods: dict[str, Any] = {"score_mod": score_mod, "mask_mod": mask_mod}
            calls = {
                OURS: functools.partial(rowmax.attention, q, k, v, **mods),
                "FlexAttention": functools.partial(
                    flex, *map(torch.from_numpy, (q, k, v)), score_mod, blocks
                ),
            }
            expected = rowmax.testing.reference_attention(q[:, :1], k[:, :1], v[:, :1], **mods)
            cases.append(bench.case(name, calls, check=functools.partial(_first_head_is, expected)))
    bench.goal("against FlexAttention, geometric mean", geometric_mean(c.speedup for c in cases), 2.5)
    bench.goal("against FlexAttention, worst case", lowest(c.speedup for c in cases), 1.5)
    if bench.wants("window scaling"):
        inputs = {str(n): Problem("", 1, HEADS, HEADS, n, n, DIM).inputs() for n in (4096, 40960)}
        calls = {n: functools.partial(rowmax.attention, *x, mask_mod=_window) for n, x in inputs.items()}
        short, long = interleave(calls, bench.rounds).values()
        bench.goal(
            f"window {WINDOW}: the time at length 40,960 over that at 4,096", long / short, 12, at_most=True
        )


def _first_head_is(expected: Any, out: Any) -> bool:
    return close_to(expected, peers.TOLERANCE["float32"])(out[:, :1])
