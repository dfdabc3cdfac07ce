"""Replace torch's attention functions, also inside torch.compile."""

import torch

from rowmax.torch import flex_attention, scaled_dot_product_attention

q, k, v = torch.randn(3, 1, 4, 256, 64)
out = scaled_dot_product_attention(q, k, v, is_causal=True)
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))


@torch.compile(fullgraph=True, backend="aot_eager")  # The default backend works too, given a C++ compiler.
def within_documents(q, k, v, document):
    return flex_attention(q, k, v, mask_mod=lambda b, h, q_idx, kv_idx: document[q_idx] == document[kv_idx])


document = torch.arange(256) // 100
out = within_documents(q, k, v, document)
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, document[:, None] == document)
torch.testing.assert_close(out, expected)
print("both match torch")
