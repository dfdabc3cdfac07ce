"""onnx's own node tests for the operators that we lower, at onnx's own tolerances.

A compile has a fixed cost, so several cases go side by side into one model.
"""

import functools
import importlib
import itertools

import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.runner import Runner

from rowmax.onnx import InferenceSession

MODULES = {
    "attention": "Attention",
    "causal_conv_with_state": "CausalConvWithState",
    "flexattention": "FlexAttention",
    "linear_attention": "LinearAttention",
    "rmsnormalization": "RMSNormalization",
    "rotaryembedding": "RotaryEmbedding",
    "tensorscatter": "TensorScatter",
}
BATCH = 8
SPREAD = """
    attention_4d_gqa_with_past_and_present_fp16 attention_3d_diff_heads_sizes_softcap
    attention_3d_with_past_and_present_qk_matmul_bias attention_4d_causal_padded_kv_bf16
    attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal attention_4d_attn_mask_bool
    attention_4d_causal_nonpad_negative_offset_structural_empty attention_4d_softcap_neginf_mask_poison
    attention_24_fullymasked_qk_matmul_output_mode3_zero attention_bidirectional_window
    attention_local_window_with_past attention_local_window_gqa_rank4_mask
    rotary_embedding_3d_input rotary_embedding_with_interleaved_rotary_dim rotary_embedding_no_position_ids
    rms_normalization_4d_axis1 rms_normalization_3d_axis_negative_1_epsilon
    tensorscatter_3d tensorscatter_circular
    linear_attention_state_trajectory_gated_delta_length_0 linear_attention_state_trajectory_delta_length_3
    linear_attention_gated_delta_mqa linear_attention_decode_step
    causal_conv_with_state_dilated_d3_l1_k4 causal_conv_with_state_dilated_d2_l0_k3
    causal_conv_with_state_kernel_size_one
    flexattention_causal_mask flexattention_relative_positional flexattention_prob_mod flexattention_double
""".split()  # noqa: SIM905


def load_cases():
    for module in MODULES:
        importlib.import_module(f"{node_cases.__name__}.{module}")
    return {
        case.name.removeprefix("test_"): case
        for case in node_cases._NodeTestCases
        if "_expanded" not in case.name and case.model.graph.node[0].op_type in MODULES.values()
    }


def batches(cases):
    """Each case's batch, in which all have the same opsets and run in the same suite."""

    def kind(name):
        return name not in SPREAD, sorted((x.domain, x.version) for x in cases[name].model.opset_import)

    groups = [list(names) for _, names in itertools.groupby(sorted(cases, key=kind), kind)]
    parts = [tuple(group[n : n + BATCH]) for group in groups for n in range(0, len(group), BATCH)]
    return {name: part for part in parts for name in part}


CASES = load_cases()
BATCHES = batches(CASES)


@functools.cache
def outputs_of(batch):
    models = [onnx.compose.add_prefix(CASES[name].model, f"{name}/") for name in batch]
    merged, feeds = onnx.ModelProto(), {}
    merged.CopyFrom(models[0])
    for model in models[1:]:
        merged.graph.MergeFrom(model.graph)
    for name, model in zip(batch, models, strict=True):
        ((inputs, _),) = CASES[name].data_sets
        feeds |= {entry.name: array for entry, array in zip(model.graph.input, inputs, strict=True)}
    session = InferenceSession(merged, progress=False)
    return dict(zip((entry.name for entry in session.get_outputs()), session.run(None, feeds), strict=True))


def test_all_cases_are_found():
    assert len(CASES) >= 176
    assert set(SPREAD) <= CASES.keys()


@pytest.mark.filterwarnings("ignore:the attention .* runs unfused.* DOUBLE")
@pytest.mark.filterwarnings("error:the attention .* runs unfused(?!.* DOUBLE)")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SPREAD else pytest.mark.full) for name in BATCHES]
)
def test_node(name):
    case, outputs = CASES[name], outputs_of(BATCHES[name])
    actual = [outputs[f"{name}/{entry.name}"] for entry in case.model.graph.output]
    Runner.assert_similar_outputs(case.data_sets[0][1], actual, case.rtol, case.atol)
