"""Writing results that are too large for the caches straight to memory.

A plain store first reads its line. In a norm, that is a third of all the traffic.
"""

from __future__ import annotations

from collections.abc import Sequence

from rowmax.codegen.cpu.rows import CACHE_LINE
from rowmax.ir import tensors
from rowmax.ir.attributes import UNIT
from rowmax.ir.control import when
from rowmax.ir.core import create
from rowmax.ir.memory import Pointer, narrow
from rowmax.ir.types import I64, itemsize
from rowmax.ir.value import Value, as_value, emit, intrinsic
from rowmax.target import Target

# With inputs as large, this fills a last-level cache. Whatever reads smaller results may find them there.
LEAST_BYTES = 16 << 20
# Unless one is volatile, LLVM joins the two stores into a plain one.
_STREAMED = {"alignment": CACHE_LINE, "nontemporal": UNIT, "volatile_": UNIT}


def finish(target: Target) -> None:
    """End a workgroup. Nothing else orders its stores before the one that tells that it is done."""
    if target.arch == "x86_64":
        intrinsic("llvm.x86.sse.sfence", [])


class RowWriter:
    """Stores into one row of each of some results, which are all like `model`."""

    def __init__(self, target: Target, model: Value, rows: Sequence[Pointer]) -> None:
        self._streams: Value | None = None
        width = model.type.shape[-1]
        if target.arch == "x86_64" and width and not width * itemsize(model.dtype) % CACHE_LINE:
            sizes = [tensors.extent(model, axis) for axis in range(len(model.type.shape))]
            self._streams = (
                as_value(tensors.product(sizes)) * (itemsize(model.dtype) * len(rows)) >= LEAST_BYTES
            )
            for row in rows:
                self._streams &= (emit("llvm.ptrtoint", [row.value], I64) & (CACHE_LINE - 1)).eq(0)

    def store(self, pointer: Pointer, value: Value) -> None:
        """A value that fills whole lines must be a whole number of lines from the start of its row."""
        bits = narrow(value, pointer.dtype)
        if self._streams is None or value.lanes * itemsize(pointer.dtype) % CACHE_LINE:
            pointer.store_bits(bits)
            return
        with when(self._streams):
            create("llvm.store", [bits, pointer.value], attributes=_STREAMED)
        with when(~self._streams):
            pointer.store_bits(bits)

    def prefetch(self, pointer: Pointer) -> None:
        """Ask for a line that plain stores will need."""
        with when(as_value(True) if self._streams is None else ~self._streams):
            pointer.prefetch(2)
