"""Attention's relatives, each as one fused kernel."""

from rowmax.ops.compiling import compile

__all__ = ["compile"]
