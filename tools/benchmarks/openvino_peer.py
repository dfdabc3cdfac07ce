"""OpenVINO as a peer, set up for the least latency at the precision of its inputs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Importing OpenVINO reports to Intel's analytics, unless the package that does so is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13 as operators  # noqa: E402

__all__ = ["NAME", "PRECISIONS", "compiled", "openvino", "operators", "request", "tensor"]

NAME = "OpenVINO"
PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def tensor(array: np.ndarray) -> Any:
    """A view of dense floats, which does not keep them alive."""
    element = getattr(openvino.Type, PRECISIONS[array.dtype.name])
    return openvino.Tensor(array.view(f"f{array.itemsize}"), array.shape, element)


def compiled(model: Any, threads: int, precision: str = "f32") -> Callable[[Any], Any]:
    """A function from the inputs, as a list or by name, to the first output. Neither is copied.

    Given None, it takes the inputs of its last call.
    """
    infer = request(model, threads, precision).infer
    return lambda inputs: infer(inputs, share_inputs=True, share_outputs=True)[0]


def request(model: Any, threads: int, precision: str) -> Any:
    """`model` is OpenVINO's own, or an ONNX model's path or bytes.

    Without `precision`, OpenVINO would compute f32 models in bf16 on a CPU that can, and keep 8-bit caches.
    """
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "ENABLE_HYPER_THREADING": True,  # Or it would take fewer threads than its peers.
    }
    read = core.read_model(model) if isinstance(model, Path | bytes) else model
    return core.compile_model(read, "CPU", settings).create_infer_request()
