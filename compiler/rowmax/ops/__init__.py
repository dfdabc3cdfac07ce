"""Attention's relatives, each as one fused kernel."""

from rowmax.ops.compiling import compile
from rowmax.ops.conv import causal_conv
from rowmax.ops.gemm_gemm import gemm_gemm
from rowmax.ops.norm import skip_layer_norm
from rowmax.ops.packed_attention import packed_multi_head_attention
from rowmax.ops.packed_weights import PackedWeights
from rowmax.ops.recurrent import linear_attention
from rowmax.ops.rotary import rotary_embedding

__all__ = [
    "PackedWeights",
    "causal_conv",
    "compile",
    "gemm_gemm",
    "linear_attention",
    "packed_multi_head_attention",
    "rotary_embedding",
    "skip_layer_norm",
]
