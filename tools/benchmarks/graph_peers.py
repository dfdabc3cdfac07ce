"""onnxruntime and OpenVINO as peers, on a graph of a few ONNX nodes with static shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

from benchmarks import openvino_peer
from benchmarks.harness import Call

_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}


def node(kind: str, inputs: str, outputs: str, **attributes: Any) -> Any:
    """The names are separated by commas. A kind such as "com.microsoft.Gelu" includes its domain."""
    domain, _, name = kind.rpartition(".")
    return helper.make_node(name, inputs.split(","), outputs.split(","), domain=domain, **attributes)


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Any]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    """Tensors like the results. A contender returns the first."""
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    """A peer may prepare these beforehand."""

    def model(self) -> bytes:
        inputs, outputs = (
            [helper.make_tensor_value_info(name, _TYPES[x.dtype], x.shape) for name, x in side.items()]
            for side in (self.inputs, self.outputs)
        )
        constants = [
            helper.make_tensor(name, _TYPES[x.dtype], x.shape, _as_numpy(x).tobytes(), raw=True)
            for name, x in self.constants.items()
        ]
        graph = helper.make_graph(self.nodes, "peer", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())

    def in_onnxruntime(self) -> dict[str, Call]:
        """Called with its inputs as rowmax is, and "bound" once to inputs and outputs that never move."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        session = onnxruntime.InferenceSession(self.model(), options, ["CPUExecutionProvider"])
        inputs = {key: x.contiguous() for key, x in self.inputs.items()}
        outputs = {key: x.new_empty(x.shape) for key, x in self.outputs.items()}
        binding, first = session.io_binding(), next(iter(outputs.values()))
        for bind, side in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for key, x in side.items():
                bind(key, "cpu", 0, _TYPES[x.dtype], x.shape, x.data_ptr())

        def bound(_alive: object = (inputs, outputs)) -> Tensor:
            session.run_with_iobinding(binding)
            return first

        if first.dtype == torch.bfloat16:  # It takes and gives those only through a binding.
            return {"ort bound": bound}
        feeds, names = {key: x.numpy() for key, x in inputs.items()}, list(outputs)
        return {"ort": lambda: session.run(names, feeds)[0], "ort bound": bound}

    def in_openvino(self) -> dict[str, Call]:
        """Bound once too, since a request keeps the tensors that it was last given."""
        ov, run = openvino_peer.openvino, openvino_peer.compiled(self.model(), torch.get_num_threads())
        arrays = {name: _as_numpy(x) for name, x in self.inputs.items()}
        feeds = {
            name: ov.Tensor(x, x.shape, ov.Type.bf16 if x.dtype == np.int16 else ov.Type(x.dtype))
            for name, x in arrays.items()
        }
        first = torch.from_numpy(run(feeds)).view(next(iter(self.outputs.values())).dtype)
        first.zero_()  # So that the check sees what a call without inputs wrote.

        def bound(_alive: object = (arrays, feeds)) -> Tensor:
            run(None)
            return first

        return {openvino_peer.NAME: bound}


def _as_numpy(x: Tensor) -> np.ndarray:
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).contiguous().numpy()
