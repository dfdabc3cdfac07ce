"""A block map as text or as a picture."""

from __future__ import annotations

import io
import shutil
import sys
from collections.abc import Mapping

import numpy as np

from rowmax.cli.block_map import BlockMap, Kind
from rowmax.errors import ArgumentError

MEANINGS = {Kind.FULL: "full, no mask", Kind.PARTIAL: "partial, masked", Kind.SKIPPED: "skipped"}
_COLOURS = {Kind.SKIPPED: "#f1f0ec", Kind.PARTIAL: "#eda63a", Kind.FULL: "#2a64a8"}
_MOST_LINES, _MOST_COLUMNS, _PIXELS = 32, 64, 1024


def glyphs() -> dict[Kind, str]:
    """Shaded blocks, or ASCII where standard output cannot take them."""
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    return dict(zip(Kind, "·▒█" if is_unicode else ".+#", strict=True))


def as_text(blocks: BlockMap) -> str:
    """Queries run down and keys across. A character shows what covers most of its area."""
    queries = blocks.rows // blocks.group
    margin = max(len(str(queries - 1)), len("query"))
    width = max(min(_MOST_COLUMNS, shutil.get_terminal_size().columns - margin - 2, blocks.keys), 1)
    height = min(_MOST_LINES, queries)
    shares = blocks.shares(height, width)
    cells = shares.argmax(axis=-1)
    # A thin band must not vanish: each line shows where most of its work is.
    computed = 1 - shares[..., Kind.SKIPPED]
    shown = (computed >= 0.5 * computed.max(axis=1, keepdims=True)) & (computed > 1e-9)
    cells = np.where(shown, shares[..., Kind.PARTIAL :].argmax(axis=-1) + Kind.PARTIAL, cells)
    marks, last = glyphs(), str(blocks.keys - 1)
    lines = [f"{'query':>{margin}} key 0 {last:>{max(width - 6, 0)}}" if width > 1 else "query key 0"]
    for number, row in enumerate(cells):
        label = number * queries // height if number % 4 == 0 else ""
        lines.append(f"{label:>{margin}} {''.join(marks[Kind(cell)] for cell in row)}")
    return "\n".join(lines)


def as_png(blocks: BlockMap, title: str, shares: Mapping[Kind, float]) -> bytes:
    try:
        from matplotlib.colors import to_rgb
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
        from matplotlib.ticker import MaxNLocator
    except ModuleNotFoundError:
        raise ArgumentError("--png needs matplotlib; in rowmax's folder: pip install '.[plot]'") from None
    palette = np.array([to_rgb(_COLOURS[kind]) for kind in Kind])
    image = blocks.shares(min(blocks.rows, _PIXELS), min(blocks.keys, _PIXELS)) @ palette
    figure = Figure(figsize=(7, 7.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        np.rint(image.clip(0, 1) * 255).astype(np.uint8),
        extent=(0, blocks.keys, blocks.rows / blocks.group, 0),
        aspect="auto",
    )
    axes.set(xlabel="key", ylabel="query")
    axes.set_title(title, fontsize=10, parse_math=False, wrap=True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    legend = [
        Patch(facecolor=_COLOURS[kind], edgecolor="grey", label=f"{meaning}: {shares[kind]:.1%}")
        for kind, meaning in MEANINGS.items()
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()
