"""Counters by which the workgroups of one launch learn which of them finishes last."""

from __future__ import annotations

from rowmax.ir import tensors
from rowmax.ir.control import branch
from rowmax.ir.memory import Pointer
from rowmax.ir.types import I32, tensor
from rowmax.ir.value import Value, constant, emit


def zeros(count: Value) -> Value:
    """Counters at 0. This is a fill of memory, not a dispatch."""
    return emit("flow.tensor.splat", [constant(0, I32), tensors.index(count)], tensor("int32", (None,)))


def arrive(counter: Pointer, expected: Value) -> Value:
    """Whether this is the last of `expected` arrivals. It then sees all that the others wrote before theirs.

    A lone arrival does not touch the counter.
    """

    def count() -> list[Value]:
        attributes = {"bin_op": 1, "ordering": 6}  # add, acq_rel
        earlier = emit("llvm.atomicrmw", [counter.value, constant(1, I32)], I32, attributes)
        return [(earlier.to("int64") + 1).eq(expected)]

    is_alone = expected.eq(1)
    return branch(~is_alone, [is_alone], count)[0]
