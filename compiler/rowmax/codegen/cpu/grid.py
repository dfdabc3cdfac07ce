"""Sharing the rows of a tensor among workgroups."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rowmax.ir import tensors
from rowmax.ir.control import each
from rowmax.ir.launch import Buffer, launch
from rowmax.ir.tensors import extent, unflatten
from rowmax.ir.value import Integer, Value, as_value, ceil_div, maximum, minimum

# Enough that starting a workgroup costs nothing, and few enough that all workers get some.
_ELEMENTS_PER_WORKGROUP = 16384


class Row(NamedTuple):
    indices: list[Value]
    outputs: list[Buffer]
    results: list[Value]
    """After the body, the outputs with what it wrote."""


@contextlib.contextmanager
def each_row(
    name: str,
    source: Value,
    axes: int,
    width: Integer,
    outputs: Sequence[Value],
    finish: Callable[[], None] = lambda: None,
) -> Iterator[Row]:
    """Run the ops made in this context for each index into the first `axes` axes of `source`.

    A row's work is about `width` elements. `finish` emits what a workgroup does after all its rows.
    """

    def sizes() -> list[Value]:
        return [extent(source, axis) for axis in range(axes)] or [as_value(1)]

    rows = as_value(tensors.product(sizes()))
    share = maximum(_ELEMENTS_PER_WORKGROUP // maximum(width, 1), 1)
    with launch(name, ceil_div(rows, share), outputs) as kernel:
        *outer, run = sizes()
        first = kernel.workgroup * share
        end = minimum(first + share, rows)
        buffers = [Buffer.of(output) for output in kernel.outputs]
        # Two loops, so that there is no division for each row.
        for line in each(first // run, ceil_div(end, run)):
            indices, start = unflatten(line, outer), line * run
            for last in each(maximum(first - start, 0), minimum(end - start, run)):
                yield Row([*indices, last][:axes], buffers, kernel.results)
        finish()
