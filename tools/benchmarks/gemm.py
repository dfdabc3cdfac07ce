"""GEMM+GEMM against the unfused products, and products with packed weights against the peers'."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

import rowmax.ops
from benchmarks.graph_peers import Graph, node
from benchmarks.harness import OURS, Bench, Call, Case, WrongOutputError, close_to, lowest
from benchmarks.peers import aligned
from rowmax.builders.linear import linear, pack_weights
from rowmax.builders.signature import entry
from rowmax.descriptions.base import Declaration, Operand
from rowmax.kernel import Kernel
from rowmax.lowering import built
from rowmax.target import Target

PLAIN = "rowmax on plain arrays"

# Rows, depth, columns of the intermediate, and width.
LARGE_INTERMEDIATES = [(4096, 64, 4096, 64), (2048, 32, 2048, 32), (2048, 128, 4096, 128)]
FEED_FORWARD = [
    (1, 768, 3072, 768),
    (16, 768, 3072, 768),
    (128, 768, 3072, 768),
    (512, 768, 3072, 768),
    (1024, 384, 1536, 384),
]
# Depth, width and the row counts, from MiniLM and SmolLM2.
LAYERS = [
    (384, 384, (128, 4096)),
    (384, 1536, (32, 512)),
    (1536, 384, (32, 512)),
    (576, 192, (512,)),
    (576, 49152, (1, 8, 128)),
]


def run(bench: Bench) -> None:
    torch.set_num_threads(bench.threads)
    large = [case for shape in LARGE_INTERMEDIATES if (case := _chain(bench, *shape, is_layer=False))]
    layers = [case for shape in FEED_FORWARD if (case := _chain(bench, *shape, is_layer=True))]
    speedups = [case.speedup for case in large + layers]
    bench.goal("GEMM+GEMM past L2 against the fastest peer, worst shape", lowest(speedups[: len(large)]), 1.3)
    bench.goal("GEMM+GEMM with packed weights against the fastest peer, worst shape", lowest(speedups), 1.0)
    against_torch = lowest(case.seconds["torch"] / case.seconds[PLAIN] for case in layers)
    bench.goal("a feed-forward layer on plain arrays against torch, worst shape", against_torch, 1.0)
    packed = [x for depth, width, rows in LAYERS for x in _linear(bench, depth, width, rows)]
    bench.goal("one product with packed weights against the fastest peer, worst shape", lowest(packed), 1.0)


def _normal(rows: int, columns: int, scale: float = 1.0) -> np.ndarray:
    return aligned(
        np.random.default_rng(rows).standard_normal((rows, columns), np.float32) * np.float32(scale)
    )


def _peers(nodes: Sequence[object], x: np.ndarray, width: int, **weights: np.ndarray) -> dict[str, Call]:
    """For a graph from x to y. The weights are constants, which the peers pack beforehand."""
    constants = {name: torch.from_numpy(array) for name, array in weights.items()}
    graph = Graph(nodes, {"x": torch.from_numpy(x)}, {"y": torch.empty(len(x), width)}, constants)
    return graph.in_onnxruntime() | graph.in_openvino()


def _chain(bench: Bench, rows: int, depth: int, keys: int, width: int, *, is_layer: bool) -> Case | None:
    """With ReLU, or as a transformer's layer with a bias and GELU."""
    name = f"{'gelu' if is_layer else 'relu'} {rows}x{depth}x{keys}x{width}"
    if not bench.wants(name):
        return None
    a, b, c = _normal(rows, depth), _normal(depth, keys, depth**-0.5), _normal(keys, width, keys**-0.5)
    bias = _normal(1, keys)[0]
    ta, tb, tc, tbias = map(torch.from_numpy, (a, b, c, bias))
    gelu, last = torch.nn.functional.gelu, node("MatMul", "h,c", "y")
    if is_layer:
        ours = functools.partial(rowmax.ops.gemm_gemm, pointwise=lambda x, y: gelu(x + y), operands=(bias,))
        nodes = [node("Gemm", "x,b,bias", "p"), node("Gelu", "p", "h"), last]
        peers = {"torch": lambda: gelu(torch.addmm(tbias, ta, tb)) @ tc}
        peers |= _peers(nodes, a, width, b=b, c=c, bias=bias)
        expected = gelu(ta.double() @ tb.double() + tbias) @ tc.double()
    else:
        ours = functools.partial(rowmax.ops.gemm_gemm, pointwise=lambda x: np.maximum(x, 0))
        nodes = [node("Gemm", "x,b", "p"), node("Relu", "p", "h"), last]
        peers = {"torch": lambda: (ta @ tb).relu_() @ tc} | _peers(nodes, a, width, b=b, c=c)
        expected = (ta.double() @ tb.double()).relu_() @ tc.double()
    packed, plain = (
        functools.partial(ours, a, *weights) for weights in (map(rowmax.ops.PackedWeights, (b, c)), (b, c))
    )
    check = close_to(expected.numpy(), 2e-5)
    if not check(plain()):
        raise WrongOutputError(f"{bench.suite}: {name}: rowmax's output on plain arrays is wrong")
    case = bench.case(name, {OURS: packed, **peers}, check=check, others={PLAIN: plain})
    case.notes["GFLOP/s"] = f"{2 * rows * keys * (depth + width) / case.seconds[OURS] / 1e9:.0f}"
    return case


def _linear(bench: Bench, depth: int, width: int, row_counts: Sequence[int]) -> list[float]:
    names = {rows: f"packed {rows}x{depth}x{width}" for rows in row_counts}
    if not any(map(bench.wants, names.values())):
        return []
    target, weight = Target.parse("cpu"), _normal(depth, width, depth**-0.5)
    packed = aligned(pack_weights(weight, target))

    def build() -> None:
        arguments = [Operand("x", "float32", ["rows", depth]), Operand("packed", "float32", packed.shape)]
        with entry(Declaration(arguments, [Operand("y", "float32", ["rows", width])])) as call:
            call.results.append(linear(call["x"], call["packed"], width, target))

    ours = Kernel(built(build), target)
    speedups = []
    for rows, name in names.items():
        if bench.wants(name):
            x = _normal(rows, depth)
            calls = _peers([node("MatMul", "x,w", "y")], x, width, w=weight)
            calls[OURS] = functools.partial(ours, x, packed)
            case = bench.case(name, calls, check=close_to(x.astype(np.float64) @ weight, 2e-5))
            case.notes["GFLOP/s"] = f"{2 * rows * depth * width / case.seconds[OURS] / 1e9:.0f}"
            speedups.append(case.speedup)
    return speedups
