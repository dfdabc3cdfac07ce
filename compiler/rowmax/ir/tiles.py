"""The ops on whole tiles that `--rowmax-tile` leaves for `--rowmax-decompose`.

Each has a region that tells what one element is. Rows and keys are numbered from the start of their
sequence, not of the tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rowmax.ir.core import create
from rowmax.ir.launch import YIELD
from rowmax.ir.types import F32, I64, tensor
from rowmax.ir.value import Value

LOAD = "rowmax.load_tile"
MASK = "rowmax.mask_tile"
STORE = "rowmax.store_tile"
STORE_WEIGHTS = "rowmax.store_weights"


def load_tile(
    source: Value,
    first: Value,
    count: Value,
    shape: tuple[int, int],
    indices: Callable[[Value, Value], Sequence[Value]],
) -> Value:
    """`count` rows from `first` on, padded to `shape`. `indices` places (row, column) in `source`."""
    op = create(LOAD, [source, first, count], [tensor(source.dtype, shape)], regions=1)
    with op.add_block([I64, I64]).build() as (row, column):
        create(YIELD, indices(row, column))
    return op.result


def mask_tile(
    needed: Value, shape: tuple[int, int], element: Callable[[Value, Value], Sequence[Value]]
) -> Value:
    """An additive mask: zeros unless `needed`. `element` says if (row, key) is kept, and its bias if so.

    Keys that pad a tile are excluded either way.
    """
    op = create(MASK, [needed], [tensor("float32", shape)], regions=1)
    with op.add_block([I64, I64]).build() as (row, key):
        create(YIELD, element(row, key))
    return op.result


def store_tile(
    target: Value, state: Sequence[Value], columns: int, element: Callable[..., Sequence[Value]]
) -> None:
    """Write the query tile's rows. `element` maps (row, column, acc, max, sum) to a value and indices."""
    op = create(STORE, [target, *state], attributes={"columns": columns}, regions=1)
    with op.add_block([I64, I64, F32, F32, F32]).build() as arguments:
        create(YIELD, element(*arguments))


def store_weights(target: Value, indices: Callable[[Value, Value], Sequence[Value]]) -> None:
    """Write the weights of the step before this op. `indices` places (row, key) in `target`."""
    with create(STORE_WEIGHTS, [target], regions=1).add_block([I64, I64]).build() as (row, key):
        create(YIELD, indices(row, key))
