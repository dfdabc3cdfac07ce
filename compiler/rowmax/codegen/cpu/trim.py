"""Cutting from both ends of a partial block the keys that none of a few rows keeps."""

from __future__ import annotations

from rowmax.codegen.cpu.panels import KEY_STEP
from rowmax.codegen.cpu.workgroup import Block
from rowmax.ir.control import repeat_while
from rowmax.ir.value import Value, as_value, maximum, minimum
from rowmax.trace import expr as ex
from rowmax.trace.bounds import bounds
from rowmax.trace.expr import Expr
from rowmax.trace.variables import KEY, ROW


class Trim:
    """For the rows from `first_row` to `last_row`. Keys are counted from the block's start."""

    def __init__(self, keep: Expr, block: Block, first_row: Value, last_row: Value) -> None:
        self._keep, self._block, self._rows = keep, block, (_index(first_row), _index(last_row))

    def end(self, at_most: Value) -> Value:
        """The end of the keys to work on: `at_most`, or a multiple of KEY_STEP below it."""

        def last_step(end: Value) -> Value:
            return (end - 1) // KEY_STEP * KEY_STEP

        def ends_dead(state: list[Value]) -> Value:
            end = maximum(state[0], 1)
            return (state[0] > 0) & self._is_dead(last_step(end), end)

        return repeat_while([at_most], ends_dead, lambda state: [last_step(state[0])])[0]

    def first(self, end: Value) -> Value:
        """The first key to work on, a multiple of KEY_STEP."""

        def starts_dead(state: list[Value]) -> Value:
            step_end = state[0] + KEY_STEP
            return (step_end < end) & self._is_dead(state[0], minimum(step_end, self._block.count))

        return repeat_while([as_value(0)], starts_dead, lambda state: [state[0] + KEY_STEP])[0]

    def _is_dead(self, first: Value, end: Value) -> Value:
        keep, block = self._keep, self._block
        # Scanning a whole mask again would cost more than it saves; a table along one axis is cheap.
        scan = not any(e.op == "load" and ex.depends(e, ROW) and ex.depends(e, KEY) for e in ex.walk(keep))
        keys = (_index(block.start + first), _index(block.start + end - 1))
        return ~block.emit.child()(bounds(keep, {ROW: self._rows, KEY: keys}, scan=scan)[1])


def _index(value: Value) -> Expr:
    """A row or a key, with the range that the analysis needs to know."""
    return ex.clamp(ex.var(value), 0, ex.MAX_EXTENT)
