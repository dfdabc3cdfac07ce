"""Common attention variants. Each is an ordinary mod: nothing here is special to the compiler.

Arrays given to these functions are run-time inputs. They are not copied, and may change between calls.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.trace.table import Table, table

__all__ = [
    "alibi",
    "and_masks",
    "document_mask",
    "neighbourhood_2d",
    "or_masks",
    "prefix_lm",
    "relative_bias",
]

_ScoreMod: TypeAlias = Callable[[Any, Any, Any, Any, Any], Any]
_MaskMod: TypeAlias = Callable[[Any, Any, Any, Any], Any]


def alibi(slopes: Any, *, symmetric: bool = False, q_offset: Any = None) -> _ScoreMod:
    """ALiBi: add `slopes[h] * (kv_idx - q_idx)`, the form for causal attention.

    `slopes` is [Hq], or the number of heads for the paper's slopes. `symmetric` subtracts the distance in
    both directions, for an encoder. `q_offset`, a number or [B], is the position of the first query.
    """
    if isinstance(slopes, numbers.Integral) and not isinstance(slopes, bool):
        slopes = _paper_slopes(int(slopes))
    slope, distance = _table("slopes", slopes, {1: "[Hq]"}), _distance(q_offset)

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        ahead = distance(b, q_idx, kv_idx)
        return score + slope[h] * (-abs(ahead) if symmetric else ahead)

    return score_mod


def relative_bias(bias: Any, *, q_offset: Any = None) -> _ScoreMod:
    """Add `bias[h, R + kv_idx - q_idx]`, where `bias` is [Hq, 2R + 1]. Farther keys get the outermost entry.

    `q_offset`, a number or [B], is the position of the first query.
    """
    entries, distance = _table("bias", bias, {2: "[Hq, 2R + 1]"}), _distance(q_offset)
    if entries.shape[1] % 2 == 0:
        raise ArgumentError(f"bias has {entries.shape[1]} columns; it needs an odd number, for -R to R")
    reach = entries.shape[1] // 2

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score + entries[h, np.maximum(distance(b, q_idx, kv_idx) + reach, 0)]

    return score_mod


def prefix_lm(length: Any, *, q_offset: Any = None) -> _MaskMod:
    """Every query sees the first `length` keys, and the rest causally. `length` is a number or [B].

    `q_offset`, a number or [B], is the position of the first query.
    """
    prefix = _per_batch("length", length)
    offset = _per_batch("q_offset", q_offset) if q_offset is not None else lambda b: 0

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (kv_idx < prefix(b)) | (kv_idx <= q_idx + offset(b))

    return mask_mod


def document_mask(ids: Any, kv_ids: Any = None) -> _MaskMod:
    """A query sees the keys of its own document. `ids`, [L] or [B, L], gives each token's document.

    `kv_ids` gives the keys' documents where they differ from the queries'.
    """
    shapes = {1: "[L]", 2: "[B, L]"}
    of_query = _table("ids", ids, shapes)
    of_key = of_query if kv_ids is None else _table("kv_ids", kv_ids, shapes)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        query = of_query[b, q_idx] if of_query.ndim == 2 else of_query[q_idx]
        return query == (of_key[b, kv_idx] if of_key.ndim == 2 else of_key[kv_idx])

    return mask_mod


def neighbourhood_2d(grid: int | tuple[int, int], size: int | tuple[int, int]) -> _MaskMod:
    """Tokens fill a `grid` of (height, width) row by row, and each sees a patch of `size` around itself.

    At an edge the patch shifts inward, so every query sees the same number of keys.
    """
    (height, width), (tall, wide) = _pair("grid", grid), _pair("size", size)
    if tall > height or wide > width:
        raise ArgumentError(f"size is {size} but grid is {grid}; the patch must fit in the grid")

    def near(query: Any, key: Any, extent: int, patch: int) -> Any:
        first = np.clip(query - patch // 2, 0, extent - patch)
        return (first <= key) & (key < first + patch)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        rows = near(q_idx // width, kv_idx // width, height, tall)
        return rows & near(q_idx % width, kv_idx % width, width, wide)

    return mask_mod


def and_masks(*mask_mods: _MaskMod) -> _MaskMod:
    """Keep what all of `mask_mods` keep."""
    return _combined(operator.and_, True, mask_mods)


def or_masks(*mask_mods: _MaskMod) -> _MaskMod:
    """Keep what any of `mask_mods` keeps."""
    return _combined(operator.or_, False, mask_mods)


def _combined(join: Callable[[Any, Any], Any], neutral: bool, mask_mods: tuple[_MaskMod, ...]) -> _MaskMod:
    for mod in mask_mods:
        if not callable(mod):
            raise ArgumentTypeError(f"a mask_mod is of type {type(mod).__name__}; each must be a function")

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return functools.reduce(join, (mod(b, h, q_idx, kv_idx) for mod in mask_mods), neutral)

    return mask_mod


def _paper_slopes(heads: int) -> list[float]:
    """A geometric series for a power of two; other counts add every other slope of the next power."""
    if heads < 1:
        raise ArgumentError(f"slopes is {heads}; a number of heads must be at least 1")
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return [2 ** (-4 * step / power) for step in steps]


def _table(name: str, array: Any, shapes: dict[int, str]) -> Table:
    try:
        found = table(array)
    except (TypeError, ValueError) as error:
        kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
        raise kind(f"{name}: {error}") from None
    if found.ndim not in shapes:
        raise ArgumentError(f"{name} has shape {found.shape}; it must be {' or '.join(shapes.values())}")
    return found


def _per_batch(name: str, value: Any) -> Callable[[Any], Any]:
    """Even a single number is looked up, so that another one does not recompile."""
    found = _table(name, value, {0: "a number", 1: "[B]"})
    return lambda b: found[b] if found.ndim else found[()]


def _distance(q_offset: Any) -> Callable[[Any, Any, Any], Any]:
    if q_offset is None:
        return lambda b, q_idx, kv_idx: kv_idx - q_idx
    offset = _per_batch("q_offset", q_offset)
    return lambda b, q_idx, kv_idx: kv_idx - (q_idx + offset(b))


def _pair(name: str, value: Any) -> tuple[int, int]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(x, numbers.Integral) and int(x) > 0 for x in pair):
        raise ArgumentError(f"{name} is {value!r}; it must be a positive integer or a pair of them")
    return int(pair[0]), int(pair[1])
