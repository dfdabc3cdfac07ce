"""Checking kernels."""

from rowmax.testing.reference import reference_attention

__all__ = ["reference_attention"]
