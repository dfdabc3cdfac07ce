"""Running an operation of rowmax.ops in each of its lowerings, and float64 references for them."""

import numpy as np
import onnx
import pytest
from onnx_graphs import session

import rowmax
from support import arm
from support.arrays import assert_close
from support.executors import executor

CUDA, ROCM = "cuda:sm_80", "rocm:gfx942"
TARGETS = ["cpu", CUDA, ROCM]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def run(target, operation, arrays, **options):
    """Call it on this CPU, or emulate its kernel. `arrays` go by name, and None is left out."""
    arrays = {name: array for name, array in arrays.items() if array is not None}
    if target.startswith("cpu") and not arm.is_emulated(target):
        return operation(**arrays, **options, target=target)
    return executor(target).call(rowmax.ops.compile(operation, **arrays, **options, target=target), **arrays)


def assert_all_close(actual, expected, dtype):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype.name == dtype
        assert_close(ours, theirs)


def onnxruntime_op(name, inputs, outputs, opset, domain="", **attributes):
    """What onnxruntime gives for one f32 node. An input that is None, or an output "", is left out."""
    names = ["" if array is None else f"in{n}" for n, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    describe = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, names, outputs, domain=domain, **attributes)],
        name,
        [describe(n, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()],
        [describe(n, onnx.TensorProto.FLOAT, None) for n in outputs if n],
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return session(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)).run(None, feeds)


def wide(array):
    return None if array is None else np.asarray(array).astype(np.float64)


def skip_layer_norm(x, skip, weight, bias=None, epsilon=1e-5, rms=False):
    total = wide(x) + wide(skip)
    centred = total if rms else total - total.mean(-1, keepdims=True)
    out = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon) * wide(weight)
    return out if bias is None else out + wide(bias), total


def rotary_embedding(x, cos, sin, position_ids=None, interleaved=False, num_heads=None, layout="bhsd"):
    out = wide(x)
    if x.ndim == 3:
        heads = out.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads)
    else:
        heads = out.swapaxes(1, 2) if layout == "bhsd" else out
    turns = wide(cos) + 1j * wide(sin)
    turns = (turns if position_ids is None else turns[position_ids])[..., None, :]
    pairs = cos.shape[-1]
    first, second = np.s_[:pairs], np.s_[pairs : 2 * pairs]
    if interleaved:
        first, second = np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]
    turned = (heads[..., first] + 1j * heads[..., second]) * turns
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return out


def causal_conv(x, weight, bias=None, state=None, activation="none", dilation=1):
    taps, length = weight.shape[2], x.shape[2]
    before = np.zeros((*x.shape[:2], (taps - 1) * dilation)) if state is None else wide(state)
    padded = np.concatenate([before, wide(x)], axis=2)
    out = sum(wide(weight)[:, :, j] * padded[..., j * dilation :][..., :length] for j in range(taps))
    out = out if bias is None else out + wide(bias)[:, None]
    return out if activation == "none" else out * (1 + np.tanh(out / 2)) / 2, padded[..., length:]


def linear_attention(q, k, v, state=None, decay=None, beta=None, scale=None):
    """The recurrence, a token at a time."""
    q, k, v, state, decay, beta = map(wide, (q, k, v, state, decay, beta))
    (batch, length, heads, width), depth = v.shape, q.shape[3]
    out_heads = max(heads, q.shape[2])
    q, k = np.repeat(q, out_heads // q.shape[2], 2), np.repeat(k, heads // k.shape[2], 2)
    state = np.zeros((batch, heads, depth, width)) if state is None else state
    out = np.empty((batch, length, out_heads, width))
    for t in range(length):
        if decay is not None:
            state = state * np.exp(decay[:, t, :, None, None] if decay.ndim == 3 else decay[:, t, :, :, None])
        update = v[:, t]
        if beta is not None:
            update = beta[:, t, :, None] * (update - np.einsum("bhd,bhde->bhe", k[:, t], state))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        out[:, t] = np.einsum("bhd,bhde->bhe", q[:, t], np.repeat(state, out_heads // heads, 1))
    return out * (depth**-0.5 if scale is None else scale), state
