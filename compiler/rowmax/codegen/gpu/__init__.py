"""One FlashAttention-2 kernel for all GPUs, written against a description of the matrix instruction."""
