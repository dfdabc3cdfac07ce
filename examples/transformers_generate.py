"""Generate text with a transformers model whose attention runs on rowmax."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rowmax.torch  # noqa: F401  (It registers attn_implementation="rowmax".)

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="rowmax", dtype=torch.float32)
tokens = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=8)
print(tokenizer.decode(tokens[0]))
