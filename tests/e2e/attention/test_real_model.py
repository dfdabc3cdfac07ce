"""Q, K and V as a real language model makes them, with their outliers and attention sinks."""

import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer

import rowmax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived "
    "in Liberty, and dedicated to the proposition that all men are created equal. Now we are engaged in a"
    " great civil war, testing whether that nation, or any nation so conceived and so dedicated, can long"
    " endure. We are met on a great battle-field of that war. We have come to dedicate a portion of that "
    "field, as a final resting place for those who here gave their lives that that nation might live."
)


def sdpa(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def test_every_layer_of_smollm2_matches_torch():
    layers = []

    def record(module, q, k, v, attention_mask, **options):
        layers.append((q, k, v))
        return sdpa(q, k, v).transpose(1, 2), None

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="record", dtype=torch.float32)
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids)
    assert len(layers) == 30 and layers[0][0].shape[1] == 3 * layers[0][1].shape[1]

    for dtype, tolerance in ((torch.float32, 2e-5), (torch.bfloat16, 2e-2)):
        for layer in layers:
            q, k, v = (x.to(dtype) for x in layer)
            expected, limits = (
                sdpa(q.double(), k.double(), v.double()),
                {"rtol": tolerance, "atol": tolerance},
            )
            torch.testing.assert_close(rowmax.attention(q, k, v, causal=True).double(), expected, **limits)
            last = rowmax.attention(q[:, :, -1:], k, v, causal="bottom_right")
            torch.testing.assert_close(last.double(), expected[:, :, -1:], **limits)
