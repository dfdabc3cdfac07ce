"""Decoding as OpenVINO's language models do it, over a cache that is the state of the model."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks import openvino_peer
from benchmarks.harness import Prepared
from benchmarks.openvino_peer import openvino as ov
from benchmarks.openvino_peer import operators as op

NAME = f"{openvino_peer.NAME} stateful"
STEPS = 8
"""How many calls are timed before the cache is cut back."""


class Stateful(Prepared):
    """Each call appends the last keys, as many as there are queries, and attends to all that it then has.

    So only the first call gives the result for `k` and `v`. The cache never grows longer than they are.
    """

    def __init__(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool, threads: int) -> None:
        self._caches, self._dtype = {"k": k, "v": v}, q.dtype
        self._queries, self._keys = q.shape[2], k.shape[2]
        model = _model(q, k, causal)
        self._request = openvino_peer.request(model, threads, openvino_peer.PRECISIONS[q.dtype.name])
        operations = self._request.get_compiled_model().get_runtime_model().get_ops()
        if any(x.get_rt_info()["layerType"].astype(str) == "Concatenation" for x in operations):
            raise RuntimeError("OpenVINO did not fuse the cache into its attention, so it would copy it")
        self._feeds = [q, *(np.ascontiguousarray(x[:, :, -self._queries :]) for x in (k, v))]
        for number, array in enumerate(self._feeds):
            self._request.set_input_tensor(number, openvino_peer.tensor(array))
        self._request.set_input_tensor(3, ov.Tensor(np.arange(len(q), dtype=np.int32)))
        self._cut(self._keys - self._queries)

    def _cut(self, length: int) -> None:
        self._length = length
        for state in self._request.query_state():
            kept = np.ascontiguousarray(self._caches[state.name][:, :, :length])
            state.state = openvino_peer.tensor(kept)

    def prepare(self) -> None:
        if self._length >= self._keys:
            self._cut(self._keys - (STEPS + 1) * self._queries)
            self()  # This one moves the cache to a buffer with room to grow.

    def __call__(self) -> Any:
        self._length += self._queries
        return self._request.infer(share_outputs=True)[0].view(self._dtype)


def _model(q: np.ndarray, k: np.ndarray, causal: bool) -> Any:
    """The pattern that OpenVINO turns into one operator, which reads grouped heads in place."""
    (batch, heads, _, dim), kv_heads, element = q.shape, k.shape[1], openvino_peer.tensor(q).element_type
    parameters = [op.parameter([-1, count, -1, dim], element) for count in (heads, kv_heads, kv_heads)]
    beams, sinks, caches = op.parameter([-1], ov.Type.i32), [], []
    for name, new in zip("kv", parameters[1:], strict=True):
        about = ov.op.util.VariableInfo()
        about.variable_id, about.data_type, about.data_shape = name, element, new.partial_shape
        variable = ov.op.util.Variable(about)
        past = op.read_value(ov.op.Constant(element, ov.Shape([batch, kv_heads, 0, dim]), [0]), variable)
        cache = op.concat([op.gather(past, beams, 0), new], 2)
        sinks.append(op.assign(cache, variable))
        if heads != kv_heads:
            ones = ov.op.Constant(element, ov.Shape([1, 1, heads // kv_heads, 1, 1]), [1])
            cache = op.reshape(op.multiply(op.unsqueeze(cache, 2), ones), [0, heads, -1, dim], True)
        caches.append(cache)
    out = op.scaled_dot_product_attention(parameters[0], *caches, causal=causal)
    return ov.Model([op.result(out)], sinks, [*parameters, beams])
