"""The layout of packed weights: panels of columns, each of which a register tile reads from end to end."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from rowmax.target import Target
from rowmax_runtime.memory import aligned_empty


def panel_width(target: Target) -> int:
    """The columns of a CPU's register tile. Each of its rows takes an eighth of the registers."""
    return target.registers // 8 * target.lanes


def to_panels(weight: NDArray[Any], columns: int) -> NDArray[Any]:
    """A copy of [K, N] as [panels, K, columns]. Zeros pad the last panel."""
    (depth, width), dtype = weight.shape, weight.dtype.newbyteorder("=")
    whole, rest = divmod(width, columns)
    panels = aligned_empty((whole + bool(rest), depth, columns), dtype)
    panels[:whole] = weight[:, : width - rest].reshape(depth, whole, columns).transpose(1, 0, 2)
    panels[whole:] = 0
    panels[whole:, :, :rest] = weight[:, width - rest :]
    return panels


def from_panels(panels: NDArray[Any], width: int) -> NDArray[Any]:
    """A copy of the matrix that had this many columns."""
    count, depth, columns = panels.shape
    return panels.transpose(1, 0, 2).reshape(depth, count * columns)[:, :width].copy()
