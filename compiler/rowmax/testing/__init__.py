"""Checking kernels."""

from rowmax.testing.emulation import emulate
from rowmax.testing.reference import reference_attention

__all__ = ["emulate", "reference_attention"]
