"""onnx's own node tests for the operators that we lower, at onnx's own tolerances."""

import importlib

import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.runner import Runner

from rowmax.onnx import InferenceSession

MODULES = "attention rotaryembedding rmsnormalization tensorscatter linear_attention causal_conv_with_state flexattention"
OPERATORS = {
    "Attention",
    "CausalConvWithState",
    "FlexAttention",
    "LinearAttention",
    "RMSNormalization",
    "RotaryEmbedding",
    "TensorScatter",
}


def load_cases():
    for module in MODULES.split():
        importlib.import_module(f"{node_cases.__name__}.{module}")
    found = [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]
    return {
        case.name.removeprefix("test_"): case
        for case in found
        if case.model.graph.node[0].op_type in OPERATORS
    }


CASES = load_cases()
SPREAD = set()


def test_all_cases_are_found():
    assert len(CASES) >= 176
    assert CASES.keys() >= SPREAD


@pytest.mark.filterwarnings("ignore:the attention .* runs unfused")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SPREAD else pytest.mark.full) for name in CASES]
)
def test_node(name):
    case = CASES[name]
    session = InferenceSession(case.model)
    for inputs, expected in case.data_sets:
        feeds = {entry.name: array for entry, array in zip(session.get_inputs(), inputs, strict=True)}
        Runner.assert_similar_outputs(expected, session.run(None, feeds), case.rtol, case.atol)
