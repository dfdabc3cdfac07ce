"""Plain attention by rowmax and by its peers, each given the layout and the options that suit it best."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import iree.runtime
import numpy as np
import onnxruntime
import torch
from onnx import helper

import rowmax
from benchmarks import openvino_cache, openvino_peer
from benchmarks.harness import OURS, Call
from rowmax import toolchain
from rowmax.spec import TOLERANCE as TOLERANCE
from rowmax.target import Target


@dataclass(frozen=True)
class Problem:
    model: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False
    """The last query sits at the last key."""

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        length = self.keys if self.queries == self.keys else f"{self.queries}:{self.keys}"
        return f"{self.model} {self.batch}x{heads}x{length}x{self.dim}{' causal' * self.causal}"

    @property
    def flops(self) -> int:
        """Of the scores that count."""
        hidden = self.queries * (self.queries - 1) // 2 * self.causal
        return 4 * self.batch * self.heads * self.dim * (self.queries * self.keys - hidden)

    def inputs(self, dtype: str = "float32") -> list[np.ndarray]:
        random = np.random.default_rng(0)
        shapes = [(self.heads, self.queries), *[(self.kv_heads, self.keys)] * 2]
        arrays = (random.standard_normal((self.batch, *shape, self.dim), np.float32) for shape in shapes)
        return [aligned(array.astype(dtype)) for array in arrays]

    def checker(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Callable[[Any], bool]:
        """Compares the last rows of every head, and the first ones, with float64."""
        rows = min(self.queries, 32)
        causal = "bottom_right" if self.causal else False
        seen = self.keys - (self.queries - rows) * self.causal
        first = rowmax.testing.reference_attention(
            q[:, :, :rows], k[:, :, :seen], v[:, :, :seen], causal=causal
        )
        last = rowmax.testing.reference_attention(q[:, :, -rows:], k, v, causal=causal)
        tolerance = TOLERANCE[q.dtype.name]

        def check(out: Any) -> bool:
            values = out.float().numpy() if isinstance(out, torch.Tensor) else np.asarray(out, np.float32)
            pairs = ((values[:, :, :rows], first), (values[:, :, -rows:], last))
            return all(np.allclose(got, wanted, tolerance, tolerance) for got, wanted in pairs)

        return check


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as the tensors of torch and onnxruntime do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def as_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def contenders(problem: Problem, inputs: list[np.ndarray], threads: int) -> dict[str, Call]:
    calls = {OURS: ours(problem, inputs), "torch": torch_sdpa(problem, inputs)}
    calls["ort Attention"] = onnx_attention(problem, inputs, threads)
    if problem.heads == problem.kv_heads:
        calls["ort MHA/GQA"] = _multi_head_attention(problem, inputs, threads)
    elif problem.causal and (problem.batch == 1 or problem.queries in (1, problem.keys)):
        calls["ort MHA/GQA"] = _group_query_attention(problem, inputs, threads)
    calls |= in_openvino(problem, inputs, threads)
    # Stock IREE is wrong for a causal region or a head dim over 128, and too slow to wait for when large.
    if (not problem.causal or problem.queries == 1) and problem.dim <= 128 and problem.flops < 4e9:
        calls["stock IREE"] = _stock_iree(problem, inputs)
    return calls


def ours(problem: Problem, inputs: list[np.ndarray]) -> Call:
    return functools.partial(rowmax.attention, *inputs, causal="bottom_right" if problem.causal else False)


def _causal_mask(problem: Problem) -> np.ndarray | None:
    """Where a top-left flag cannot say it."""
    if not problem.causal or problem.queries in (1, problem.keys):
        return None
    return np.tri(problem.queries, problem.keys, problem.keys - problem.queries, dtype=bool)


def torch_sdpa(problem: Problem, inputs: list[np.ndarray]) -> Call:
    mask = _causal_mask(problem)
    q, k, v = map(as_torch, inputs)
    return functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        q,
        k,
        v,
        attn_mask=None if mask is None else torch.from_numpy(mask),
        is_causal=problem.causal and problem.queries == problem.keys,
        enable_gqa=problem.heads != problem.kv_heads,
    )


def in_openvino(problem: Problem, inputs: list[np.ndarray], threads: int) -> dict[str, Call]:
    """Its own operator, and the plain products, which it fuses in another way. Shapes are static.

    They have no head groups, so K and V are repeated, or a group becomes more rows. Decoding has a third
    form, which keeps the cache itself.
    """
    ov, op = openvino_peer.openvino, openvino_peer.operators
    (q, k, v), mask, group = inputs, _causal_mask(problem), problem.heads // problem.kv_heads
    is_causal = problem.causal and problem.queries == problem.keys
    if is_causal:
        feeds = [q, *(aligned(np.repeat(x, group, axis=1)) for x in (k, v))]
    else:
        feeds = [q.reshape(problem.batch, problem.kv_heads, -1, problem.dim), k, v]
    if mask is not None:
        feeds.append(np.where(np.tile(mask, (group, 1)), 0, -np.inf).astype(q.dtype)[None, None])
    precision = openvino_peer.PRECISIONS[q.dtype.name]
    element = getattr(ov.Type, precision)

    def products(q: Any, k: Any, v: Any, *masks: Any) -> Any:
        scores = op.multiply(op.matmul(q, k, False, True), op.constant(problem.dim**-0.5, element))
        return op.matmul(op.softmax(functools.reduce(op.add, masks, scores), 3), v, False, False)

    def bound(form: Callable[..., Any]) -> Call:
        parameters = [op.parameter(x.shape, element) for x in feeds]
        run = openvino_peer.compiled(ov.Model([form(*parameters)], parameters), threads, precision)
        run(list(map(openvino_peer.tensor, feeds)))

        def call(_alive: object = feeds) -> Any:
            return run(None).view(q.dtype).reshape(q.shape)

        return call

    forms: dict[str, Callable[..., Any]] = {
        "SDPA": functools.partial(op.scaled_dot_product_attention, causal=is_causal)
    }
    if not is_causal:  # The products could skip nothing.
        forms["MatMul"] = products
    calls = {f"{openvino_peer.NAME} {name}": bound(form) for name, form in forms.items()}
    if problem.keys > openvino_cache.STEPS * 2 * problem.queries:
        calls[openvino_cache.NAME] = openvino_cache.Stateful(q, k, v, problem.causal, threads)
    return calls


def _session(node: Any, feeds: dict[str, np.ndarray], threads: int) -> Any:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    element = inputs[0].type.tensor_type.elem_type
    outputs = [helper.make_tensor_value_info(name, element, None) for name in node.output]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "peer", inputs, outputs), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_attention(problem: Problem, inputs: list[np.ndarray], threads: int) -> Call:
    feeds = dict(zip("qkv", inputs, strict=True))
    if (mask := _causal_mask(problem)) is not None:
        feeds["mask"] = mask
    is_causal = int(problem.causal and problem.queries == problem.keys)
    session = _session(
        helper.make_node("Attention", list(feeds), ["out"], is_causal=is_causal), feeds, threads
    )
    return lambda: session.run(None, feeds)[0]


def _tokens_first(array: np.ndarray) -> np.ndarray:
    return aligned(array.transpose(0, 2, 1, 3).reshape(array.shape[0], array.shape[2], -1))


def _heads_first(array: np.ndarray, problem: Problem) -> np.ndarray:
    """A view, so it costs the peer nothing."""
    return array.reshape(problem.batch, problem.queries, problem.heads, problem.dim).transpose(0, 2, 1, 3)


def _multi_head_attention(problem: Problem, inputs: list[np.ndarray], threads: int) -> Call:
    q, k, v = inputs
    feeds = {"q": _tokens_first(q), "k": k, "v": v}
    names = list(feeds)
    if (mask := _causal_mask(problem)) is not None:
        feeds["bias"] = np.where(mask, 0, -np.inf).astype(np.float32)[None, None]
        names += ["", "", "bias"]
    unidirectional = int(problem.causal and problem.queries == problem.keys)
    settings: dict[str, Any] = {"num_heads": problem.heads, "unidirectional": unidirectional}
    node = helper.make_node("MultiHeadAttention", names, ["out"], domain="com.microsoft", **settings)
    session = _session(node, feeds, threads)
    return lambda: _heads_first(session.run(None, feeds)[0], problem)


def _group_query_attention(problem: Problem, inputs: list[np.ndarray], threads: int) -> Call:
    """With its cache shared between past and present, so that it copies only the new keys."""
    q, k, v = inputs
    new = slice(problem.keys - problem.queries, None)
    feeds = {"q": _tokens_first(q), "k": _tokens_first(k[:, :, new]), "v": _tokens_first(v[:, :, new])}
    feeds |= {"past_k": aligned(k), "past_v": aligned(v)}
    feeds |= {
        "last": np.full(problem.batch, problem.keys - 1, np.int32),
        "total": np.array(problem.keys, np.int32),
    }
    settings: dict[str, Any] = {"num_heads": problem.heads, "kv_num_heads": problem.kv_heads}
    outputs = ["out", "present_k", "present_v"]
    node = helper.make_node("GroupQueryAttention", list(feeds), outputs, domain="com.microsoft", **settings)
    session = _session(node, feeds, threads)
    binding, out = session.io_binding(), np.empty_like(feeds["q"])
    arrays = {**feeds, "out": out}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    for name in feeds:
        binding.bind_ortvalue_input(name, values[name])
    for name, held in zip(outputs, ("out", "past_k", "past_v"), strict=True):
        binding.bind_ortvalue_output(name, values[held])

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return _heads_first(arrays["out"], problem)

    return call


def _stock_iree(problem: Problem, inputs: list[np.ndarray]) -> Call:
    """IREE's own lowering, with static shapes and the inputs already on its device."""
    heads, rows = problem.batch * problem.kv_heads, problem.heads // problem.kv_heads * problem.queries
    q, kv = (f"tensor<{heads}x{length}x{problem.dim}xf32>" for length in (rows, problem.keys))
    maps = ", ".join(
        f"affine_map<(b, m, k, l, n) -> ({dims})>" for dims in ("b,m,k", "b,l,k", "b,l,n", "", "b,m,n")
    )
    mlir = f"""func.func @main(%q: {q}, %k: {kv}, %v: {kv}) -> {q} {{
      %scale = arith.constant {problem.dim**-0.5:.9e} : f32
      %empty = tensor.empty() : {q}
      %out = iree_linalg_ext.attention <indexing_maps = [{maps}]>
          ins(%q, %k, %v, %scale : {q}, {kv}, {kv}, f32) outs(%empty : {q}) {{
        ^bb0(%score: f32):
          iree_linalg_ext.yield %score : f32
      }} -> {q}
      return %out : {q}
    }}"""
    config = _stock_config()
    context = iree.runtime.SystemContext(config=config)
    vmfb = toolchain.compile_module(mlir, Target.parse("cpu"))
    context.add_vm_module(iree.runtime.VmModule.copy_buffer(context.instance, vmfb))
    arguments = [iree.runtime.asdevicearray(config.device, x.reshape(heads, -1, problem.dim)) for x in inputs]
    return lambda: np.array(context.modules.module["main"](*arguments).to_host()).reshape(inputs[0].shape)


@functools.cache
def _stock_config() -> Any:
    return iree.runtime.Config("local-task")
