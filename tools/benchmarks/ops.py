"""Attention's relatives at the sizes of real models, against torch, onnxruntime and OpenVINO."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import rowmax
from benchmarks.graph_peers import Graph, node
from benchmarks.harness import OURS, Bench, Call, close_to, lowest
from benchmarks.peers import TOLERANCE
from rowmax import ops

Tensor = torch.Tensor
Contest = tuple[dict[str, Call], Any]
"""The contenders, which all get the same tensors, and the right answer."""

_PREFILL = "gated delta, Qwen3-Next 1x{}x32x128"
_CHUNK = 64


def run(bench: Bench) -> None:
    cases = {}
    for name, dtype, make in _contests():
        if bench.wants(name):
            torch.manual_seed(0)
            calls, expected = make()
            # torch rounds after every step of a 16-bit formula, and should not be ruled out for that.
            check = close_to(expected.float().numpy(), (1 if dtype == "float32" else 3) * TOLERANCE[dtype])
            cases[name] = bench.case(name, calls, check=check)
    if (prefill := cases.get(_PREFILL.format(2048))) is not None:
        bench.goal("gated-delta prefill at length 2048 against the fastest peer", prefill.speedup, 3)
        if (short := cases.get(_PREFILL.format(512))) is not None:
            growth = prefill.seconds[OURS] / short.seconds[OURS]
            bench.goal("gated-delta prefill, the cost of 4 times the length", growth, 4.8, at_most=True)
    for decoding, what in ((False, "many tokens"), (True, "one token")):
        ratios = (case.speedup for name, case in cases.items() if ("decode" in name) == decoding)
        bench.goal(f"against the fastest peer on {what}, worst case", lowest(ratios), 1)


def _contests() -> Iterator[tuple[str, str, Callable[[], Contest]]]:
    contest = functools.partial
    for length in (512, 2048):
        yield _PREFILL.format(length), "float32", contest(_gated_delta, 1, length, 32, 128)
    yield "gated delta 4x2048x4x64", "float32", contest(_gated_delta, 4, 2048, 4, 64)
    yield "gated delta decode, Qwen3-Next 1x1x32x128", "float32", contest(_gated_delta, 1, 1, 32, 128)
    for model, tokens, hidden, rms, dtype in [
        ("BERT", 512, 768, False, "float32"),
        ("MiniLM", 128, 384, False, "float32"),
        ("ViT-H", 257, 1280, False, "float16"),
        ("Llama", 1024, 4096, True, "float32"),
        ("Llama", 1024, 4096, True, "bfloat16"),
        ("decode, Llama", 1, 4096, True, "float32"),
        ("decode, GPT-2", 1, 768, False, "float32"),
    ]:
        name = f"skip {'RMS' if rms else 'layer'} norm {model} {tokens}x{hidden} {dtype}"
        yield name, dtype, contest(_norm, tokens, hidden, rms, dtype)
    for model, heads, length, dim, dtype in [
        ("Llama", 32, 1024, 128, "float32"),
        ("Llama", 32, 1024, 128, "bfloat16"),
        ("SmolLM2", 9, 128, 64, "float32"),
        ("decode, Llama", 32, 1, 128, "float32"),
    ]:
        yield (
            f"rotary {model} {heads}x{length}x{dim} {dtype}",
            dtype,
            contest(_rotary, heads, length, dim, dtype),
        )
    for model, channels, length, transposed, dtype in [
        ("Qwen3-Next", 8192, 512, False, "float32"),
        ("Qwen3-Next", 8192, 512, False, "bfloat16"),
        ("Mamba", 1536, 100, False, "float32"),
        ("Mamba, channels last", 1536, 1024, True, "float32"),
        ("decode, Qwen3-Next", 8192, 1, False, "float32"),
        ("decode, Mamba", 1536, 1, False, "float32"),
    ]:
        name = f"causal conv {model} {channels}x{length} {dtype}"
        yield name, dtype, contest(_conv, channels, length, transposed, dtype)
    yield "packed attention BERT 16 sequences", "float32", contest(_packed, range(20, 260, 15), 12, 64)
    yield "merge attention 2x32x512x128", "float32", contest(_merge, 2, 32, 512, 128)
    yield "merge attention decode 4x32x1x128", "float32", contest(_merge, 4, 32, 1, 128)


def _normal(dtype: str, *shapes: Sequence[int]) -> list[Tensor]:
    return [torch.randn(*shape).to(getattr(torch, dtype)) for shape in shapes]


def _against_torch(ours: Callable[..., Any], theirs: Callable[..., Any], inputs: Sequence[Tensor]) -> Contest:
    calls: dict[str, Call] = {OURS: lambda: ours(*inputs), "torch": lambda: theirs(*inputs)}
    return calls, theirs(*(x.double() for x in inputs))


def _norm(tokens: int, hidden: int, rms: bool, dtype: str) -> Contest:
    def ours(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return ops.skip_layer_norm(x, skip, weight, None if rms else bias, rms=rms)[0]

    def theirs(x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if rms:
            return functional.rms_norm(x + skip, [hidden], weight, 1e-5)
        return functional.layer_norm(x + skip, [hidden], weight, bias)

    x, skip, weight, bias = inputs = _normal(dtype, *[(1, tokens, hidden)] * 2, [hidden], [hidden])
    calls, expected = _against_torch(ours, theirs, inputs)
    constants = {"weight": weight} if rms else {"weight": weight, "bias": bias}
    names, sides = ",".join(constants), ({"x": x, "skip": skip}, {"out": x, "sum": x}, constants)
    kind = f"com.microsoft.Skip{'Simplified' * rms}LayerNormalization"
    fused = [node(kind, f"x,skip,{names}", "out,,,sum", epsilon=1e-5)]
    kind = "RMSNormalization" if rms else "LayerNormalization"
    apart = [node("Add", "x,skip", "sum"), node(kind, f"sum,{names}", "out", epsilon=1e-5)]
    return calls | Graph(fused, *sides).in_onnxruntime() | Graph(apart, *sides).in_openvino(), expected


def _rotary(heads: int, length: int, dim: int, dtype: str) -> Contest:
    def theirs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        real, imaginary = x.chunk(2, -1)
        return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)

    x, angles = _normal(dtype, (1, heads, length, dim), (1, length, dim // 2))
    cos, sin = angles.cos(), angles.sin()
    calls, expected = _against_torch(ops.rotary_embedding, theirs, [x, cos, sin])
    if dtype != "bfloat16":
        fused = [node("RotaryEmbedding", "x,cos,sin", "out")]
        calls |= Graph(fused, {"x": x, "cos": cos, "sin": sin}, {"out": x}).in_onnxruntime()
    # OpenVINO finds its rotary kernel by this pattern, which is how transformers spells it.
    spelled = [
        node("Slice", "x,start,middle,axis,step", "real"),
        node("Slice", "x,middle,end,axis,step", "imaginary"),
        node("Mul", "imaginary,minus", "negated"),
        node("Concat", "negated,real", "turned", axis=-1),
        node("Mul", "x,cos", "left"),
        node("Mul", "turned,sin", "right"),
        node("Add", "left,right", "out"),
    ]
    numbers = {"start": 0, "middle": dim // 2, "end": 2**63 - 1, "axis": 3, "step": 1}
    constants = {name: torch.tensor([n]) for name, n in numbers.items()} | {"minus": x.new_tensor(-1)}
    feeds = {"x": x, "cos": cos.repeat(1, 1, 1, 2), "sin": sin.repeat(1, 1, 1, 2)}
    return calls | Graph(spelled, feeds, {"out": x}, constants).in_openvino(), expected


def _conv(channels: int, length: int, transposed: bool, dtype: str) -> Contest:
    def ours(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> Any:
        return ops.causal_conv(x, weight, bias=bias, state=state, activation="silu")[0]

    def theirs(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> Tensor:
        padded = torch.cat([state, x], 2)
        if length == 1:  # As models decode.
            return functional.silu((padded * weight[:, 0]).sum(2) + bias)[..., None]
        return functional.silu(functional.conv1d(padded, weight, bias, groups=channels))

    x, weight, bias, state = _normal(
        dtype, (1, channels, length), (channels, 1, 4), [channels], (1, channels, 3)
    )
    x = x.mT.contiguous().mT if transposed else x
    calls, expected = _against_torch(ours, theirs, [x, weight, bias, state])
    constants = {"weight": weight, "bias": bias}
    if dtype == "float32":
        kind, (new, old) = (
            "com.microsoft.CausalConvWithState",
            (t.mT if transposed else t for t in (x, state)),
        )
        fused = node(
            kind, "x,weight,bias,state", "out,kept", activation="silu", channels_last=int(transposed)
        )
        graph = Graph([fused], {"x": new, "state": old}, {"out": new, "kept": old}, constants)
        calls |= _viewed(graph.in_onnxruntime(), lambda out: out.mT) if transposed else graph.in_onnxruntime()
    spelled = [
        node("Concat", "state,x", "padded", axis=2),
        node("Conv", "padded,weight,bias", "sums", group=channels),
        node("Sigmoid", "sums", "gate"),
        node("Mul", "sums,gate", "out"),
    ]
    return calls | Graph(spelled, {"x": x, "state": state}, {"out": x}, constants).in_openvino(), expected


def _viewed(calls: dict[str, Call], view: Callable[[Any], Any]) -> dict[str, Call]:
    """Peers whose results are laid out otherwise than ours."""
    return {name: functools.partial(lambda call: view(call()), call) for name, call in calls.items()}


def _packed(lengths: Sequence[int], heads: int, dim: int) -> Contest:
    def theirs(*packed: Tensor) -> Tensor:
        split = (torch.split(x.view(1, -1, heads, dim).transpose(1, 2), list(lengths), 2) for x in packed)
        outs = (functional.scaled_dot_product_attention(*one) for one in zip(*split, strict=True))
        return torch.cat([out[0].transpose(0, 1) for out in outs]).flatten(1)

    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    ours = functools.partial(ops.packed_multi_head_attention, cu_seqlens=offsets, num_heads=heads)
    return _against_torch(ours, theirs, _normal("float32", *[(sum(lengths), heads * dim)] * 3))


def _merge(parts: int, heads: int, length: int, dim: int) -> Contest:
    def theirs(outs: Tensor, lses: Tensor) -> Tensor:
        return (outs * (lses - lses.logsumexp(0)).exp()[..., None]).sum(0)

    outs, lses = _normal("float32", (parts, 1, heads, length, dim), (parts, 1, heads, length))
    calls, expected = _against_torch(lambda *both: rowmax.merge_attention(*both)[0], theirs, [outs, lses])
    spelled = [
        node("Softmax", "lses", "weights", axis=0),
        node("Mul", "outs,weights", "terms"),
        node("ReduceSum", "terms,axes", "out", keepdims=0),
    ]
    feeds = {"outs": outs, "lses": lses[..., None]}
    graph = Graph(spelled, feeds, {"out": outs[0]}, {"axes": torch.tensor([0])})
    return calls | graph.in_onnxruntime() | graph.in_openvino(), expected


def _gated_delta(batch: int, length: int, heads: int, dim: int) -> Contest:
    q, k, v, state = _normal("float32", *[(batch, length, heads, dim)] * 3, (batch, heads, dim, dim))
    k, decay, beta = functional.normalize(k, dim=-1), -torch.rand(q.shape[:3]) / 4, torch.rand(q.shape[:3])
    inputs = (q, k, v, state, decay, beta)
    theirs = _step_in_torch if length == 1 else _chunks_in_torch
    calls, expected = _against_torch(
        lambda *_: ops.linear_attention(q, k, v, state=state, decay=decay, beta=beta)[0], theirs, inputs
    )
    names = ("q", "k", "v", "state", "decay", "beta")
    feeds = {name: x if x is state else x.flatten(2) for name, x in zip(names, inputs, strict=True)}
    # onnxruntime also has GatedDeltaNet, which is five times slower on a CPU.
    kind, settings = "com.microsoft.LinearAttention", {"q_num_heads": heads, "kv_num_heads": heads}
    fused = node(kind, ",".join(names), "out,next_state", **settings)
    graph = Graph([fused], feeds, {"out": feeds["v"], "next_state": state})
    return calls | _viewed(graph.in_onnxruntime(), lambda out: out.reshape(v.shape)), expected


def _step_in_torch(q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    state = state * decay[:, 0, :, None, None].exp()
    state.addcmul_(k.mT, (v - k @ state) * beta[:, 0, :, None, None])
    return torch.matmul(q * q.shape[-1] ** -0.5, state).transpose(1, 2)


def _chunks_in_torch(q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    outs = []
    inputs = (q * q.shape[-1] ** -0.5, k, v, decay[..., None], beta[..., None])
    for chunk in zip(*(x.transpose(1, 2).split(_CHUNK, 2) for x in inputs), strict=True):
        q, k, v, decay, beta = (x.contiguous() for x in chunk)
        sums = decay.cumsum(2)
        between, lead = (sums - sums.mT).tril().exp().tril(), sums.exp()
        errors = (v - k @ state * lead) * beta
        updates = torch.linalg.solve_triangular(
            k @ k.mT * between * beta, errors, upper=False, unitriangular=True
        )
        outs.append((q @ state * lead + (q @ k.mT * between) @ updates).transpose(1, 2))
        state = state * lead[:, :, -1:] + (k * between[:, :, -1, :, None]).mT @ updates
    return torch.cat(outs, 1)
