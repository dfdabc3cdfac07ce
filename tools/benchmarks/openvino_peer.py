"""OpenVINO as a peer, set up for the least latency at the precision of its inputs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Importing OpenVINO reports to Intel's analytics, unless the package that does so is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
from openvino import opset13 as operators  # noqa: E402

__all__ = ["NAME", "compiled", "openvino", "operators"]

NAME = "OpenVINO"


def compiled(model: Any, threads: int, precision: str = "f32") -> Callable[[Any], Any]:
    """A function from the inputs, as a list or by name, to the first output. Neither is copied.

    Given None, it takes the inputs of its last call.

    `model` is OpenVINO's own, or an ONNX model's path or bytes. Without `precision`, OpenVINO would
    compute f32 models in bf16 on a CPU that can.
    """
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_HYPER_THREADING": True,  # Or it would take fewer threads than its peers.
    }
    read = core.read_model(model) if isinstance(model, Path | bytes) else model
    request = core.compile_model(read, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
