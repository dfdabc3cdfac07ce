"""Small ONNX models for tests, and their outputs under onnxruntime."""

import numpy as np
import onnx
import onnxruntime

from rowmax.onnx import fuse

LOWEST = "-3.4028234663852886e38"
SIZES = {"B": 2, "S": 5, "T": 7, "P": 3}


def parse(text, opset=18, **weights):
    """A model from onnx's text syntax, with arrays as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, value in weights.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_feeds(model, **sizes):
    rng, feeds = np.random.default_rng(0), {}
    for entry in model.graph.input:
        tensor = entry.type.tensor_type
        shape = [dim.dim_value or (SIZES | sizes)[dim.dim_param] for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = (
            rng.standard_normal(shape)
            if dtype.kind == "f"
            else rng.integers(0, 2 if dtype.kind == "b" else 9, shape)
        )
        feeds[entry.name] = np.asarray(values).astype(dtype)
    return feeds


def session(model):
    """A session that runs the graph as written, without onnxruntime's own fusions."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def assert_close(actual, expected, tolerance=2e-5):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True, equal_nan=False)


def check(model, feeds=None, *, tolerance=2e-5, **options):
    """Fuse a model, and check that the result is valid, has the same interface and gives the same numbers."""
    before = model.SerializeToString()
    fused, report = fuse(model, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(fused, full_check=True)
    assert list(fused.graph.input) == list(model.graph.input)
    assert [entry.name for entry in fused.graph.output] == [entry.name for entry in model.graph.output]
    feeds = random_feeds(model) | (feeds or {})
    assert_close(session(fused).run(None, feeds), session(model).run(None, feeds), tolerance)
    return fused, report


def ops(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def only(model, op_type):
    """The one node of a type, and its attributes."""
    (node,) = [node for node in model.graph.node if node.op_type == op_type]
    return node, {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def assert_missed(report, rule, reason):
    assert report.counts[rule] == 0
    reasons = [miss.reason for miss in report.near_misses if miss.rule == rule]
    assert any(reason in text for text in reasons), reasons
