"""The ops on whole tiles that the tiling passes leave for `--rowmax-decompose`.

Most have a region that tells what one element is. Rows and keys are numbered from the start of their
sequence, not of the tile. A tile of scores is [outer, inner]: [rows, keys], or [keys, rows].
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from rowmax.ir.control import each
from rowmax.ir.core import Op, binder, create
from rowmax.ir.launch import YIELD
from rowmax.ir.types import F32, I64, Type, tensor
from rowmax.ir.value import Value, emit

LOAD = "rowmax.load_tile"
MASK = "rowmax.mask_tile"
STORE = "rowmax.store_tile"
ADD = "rowmax.add_tile"
PRODUCT = "rowmax.product"
POINTWISE = "rowmax.pointwise_step"
GRADIENT = "rowmax.gradient_step"
ACCUMULATE = "rowmax.accumulate"
CROSS = "rowmax.cross"
SCATTER = "rowmax.scatter"
HEADS = "rowmax.heads"
"""On a loop over key heads whose walks a back end may take together, block by block."""

Element = Callable[..., Sequence[Value]]


def _with_region(op: Op, arguments: Sequence[Type], element: Element) -> Op:
    with op.add_block(arguments).build() as values:
        create(YIELD, element(*values))
    return op


def each_head(first: Value, end: Value) -> Iterator[Value]:
    for head in each(first, end):
        binder(head).set(HEADS, True)
        yield head


def load_tile(source: Value, first: Value, count: Value, shape: tuple[int, int], indices: Element) -> Value:
    """`count` rows from `first` on, padded to `shape`. `indices` places (row, column) in `source`."""
    op = create(LOAD, [source, first, count], [tensor(source.dtype, shape)], regions=1)
    return _with_region(op, [I64, I64], indices).result


def mask_tile(needed: Value, shape: tuple[int, int], element: Element) -> Value:
    """An additive mask: zeros unless `needed`. `element` says if (row, key) is kept, and its bias if so.

    Keys that pad a tile are excluded either way. A third result, if any, is false only if it is not kept.
    """
    return _with_region(
        create(MASK, [needed], [tensor("float32", shape)], regions=1), [I64, I64], element
    ).result


def store_tile(target: Value, state: Sequence[Value], columns: int, element: Element) -> None:
    """Write the tile's rows. `element` maps a row, a column and the state there to a value and indices."""
    op = create(STORE, [target, *state], attributes={"columns": columns}, regions=1)
    _with_region(op, [I64, I64, *[F32] * len(state)], element)


def add_tile(state: Sequence[Value], columns: int, element: Element) -> None:
    """`store_tile` that adds to rows of f32. `element` gives a value and the address of its row."""
    op = create(ADD, state, attributes={"columns": columns}, regions=1)
    _with_region(op, [I64, I64, *[F32] * len(state)], element)


def product(held: Value, streamed: Value, scale: Value) -> Value:
    """`scale * held @ streamed.T`, of two loaded tiles."""
    return emit(
        PRODUCT, [held, streamed, scale], tensor("float32", (held.type.shape[0], streamed.type.shape[0]))
    )


def step(name: str, mask: Value, products: Sequence[Value], terms: int, element: Element) -> list[Value]:
    """Tiles of terms, which are 0 where the mask excludes a score.

    `element` gets a row, a key, the score's weight and its products. It gives the score, which may not use
    the weight, and then the terms. For POINTWISE the weight is the score plus the mask. For GRADIENT the
    row's maximum comes between the score and the terms, and the weight is exp(score + mask - maximum).
    """
    op = create(name, [mask, *products], [mask.type] * terms, regions=1)
    return _with_region(op, [I64, I64, F32, *[F32] * len(products)], element).results


def accumulate(acc: Value, weights: Value, values: Value | None = None) -> Value:
    """`acc + weights @ values`. With no values, `acc` plus the sum of each row."""
    return emit(ACCUMULATE, [acc, weights, *([] if values is None else [values])], acc.type)


def cross(weights: Value, held: Value, address: Element) -> None:
    """Add `weights.T @ held` to rows of f32 in memory. `address` says where an inner index's row starts."""
    _with_region(create(CROSS, [weights, held], regions=1), [I64], address)


def scatter(values: Value, dtype: str, address: Element, *, adds: bool) -> None:
    """Store each value at the `address` of its (row, key), or add it to what is there."""
    _with_region(
        create(SCATTER, [values], attributes={"dtype": dtype, "adds": adds}, regions=1), [I64, I64], address
    )
