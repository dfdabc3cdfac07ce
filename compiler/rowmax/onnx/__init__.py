"""The ONNX front end: finds the attention in an exported model and fuses it."""

from importlib.util import find_spec

if _missing := [name for name in ("onnx", "onnx_ir", "sympy") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"rowmax.onnx needs {', '.join(_missing)}; in rowmax's folder: pip install '.[onnx]'",
        name=_missing[0],
    )

from rowmax.onnx.fusion import fuse
from rowmax.onnx.report import NearMiss, Report
from rowmax.onnx.session import InferenceSession

__all__ = [
    "InferenceSession",
    "NearMiss",
    "Report",
    "fuse",
]
