"""The chart of speed-ups in the docs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import Case

_PANELS = {
    "prefill": "Prefill, against the fastest of torch, onnxruntime and OpenVINO",
    "decode": "Decode, against the fastest of torch, onnxruntime and OpenVINO",
    "variants": "Variants, against compiled FlexAttention",
    "training": "Forward plus backward, against torch's SDPA",
    "models": "ONNX models, against the faster of onnxruntime and OpenVINO",
}


def draw(cases: Sequence[Case], machine: str, path: Path) -> None:
    """One panel of bars for each headline suite that ran."""
    by_title = {title: [c for c in cases if c.suite == suite and c.peers] for suite, title in _PANELS.items()}
    panels = {title: found for title, found in by_title.items() if found} or {
        "Speed-up": [c for c in cases if c.peers]
    }
    columns = min(len(panels), 2)
    counts = list(map(len, panels.values()))
    heights = [1 + 0.2 * max(counts[first : first + columns]) for first in range(0, len(counts), columns)]
    figure = Figure(figsize=(6.5 * columns, sum(heights)), layout="constrained")
    places = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    figure.suptitle(f"How many times faster rowmax is ({machine})")
    for number, (title, found) in enumerate(panels.items()):
        axes = figure.add_subplot(places[number])
        colours = ["#2a6fb0" if case.speedup >= 1 else "#c8553d" for case in found]
        bars = axes.barh([case.name for case in found], [case.speedup for case in found], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10, loc="right")
        axes.tick_params(labelsize=8)
        axes.margins(x=0.1, y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rowmax"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
