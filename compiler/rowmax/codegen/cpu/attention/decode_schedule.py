"""Tile sizes for decoding on a CPU."""

from __future__ import annotations

from rowmax.ir.types import itemsize
from rowmax.schedule import ScheduleInputs, Tiling


def decode_tilings(shape: ScheduleInputs, lanes: int, registers: int) -> list[Tiling]:
    """The default, and then its neighbours."""
    rows = 15  # With more, the prefill schedule's lanes are full enough to win.
    group = shape.group or 2
    streams = {1: 8, 2: 4, 3: 4, 4: 2} if registers <= 16 else {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, 7: 2}
    panel = group if group in streams else 3 if group % 3 == 0 else 4
    # A longer block spreads the cost of its softmax, but the next is then fetched from further ahead.
    row_bytes = shape.depth * itemsize(shape.k_dtype) + shape.width * itemsize(shape.v_dtype)
    keys = min(max((32768 if group == 1 else 65536) // row_bytes // 16 * 16, 16), 64)
    choices = [(keys, panel, streams[panel]), (keys, panel, streams[panel] // 2)]
    choices += [(other, panel, streams[panel]) for other in (16, 32, 64, 128)]
    choices += [(keys, other, streams[other]) for other in streams if 1 < other <= group]
    return [
        Tiling(rows, keys, rows, options={"lanes": lanes, "panel": panel, "streams": streams})
        for keys, panel, streams in dict.fromkeys(choices)
    ]
