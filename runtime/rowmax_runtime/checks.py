"""Checks of the arguments' values, which run before any kernel so that none reads out of bounds.

To add a kind, write a function that turns its description into a `Check`, and list it in `_KINDS`.
One that reads contents needs a twin in the compiler's `passes/guard.py`, for arguments on a GPU.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rowmax_runtime import appends
from rowmax_runtime.arrays import Array
from rowmax_runtime.errors import ArgumentError
from rowmax_runtime.signature import Dim, Signature, Sizes

Check = Callable[[Sequence[Array], Sizes], None]
Description = Mapping[str, Any]
_Lengths = Callable[[Sequence[Array], Sizes], list[int]]


def parse(descriptions: Sequence[Description], signature: Signature) -> tuple[Check, ...]:
    """The checks of a signature. Raises KeyError or ValueError for one that this runtime cannot run."""
    for description in descriptions:
        if description["kind"] not in _KINDS:
            raise ValueError(f"it needs the check {description['kind']!r}, which a newer rowmax may have")
    checks = [_KINDS[description["kind"]](description, signature) for description in descriptions]
    return (*checks, *[_slots(each, signature) for each in _slots_checked(descriptions, signature)])


def positions_read(descriptions: Sequence[Description], signature: Signature) -> list[set[int]]:
    """For each check that `parse` gives, the arguments whose contents it reads."""
    every = [*descriptions, *_slots_checked(descriptions, signature)]
    return [{signature.positions[name] for name in contents_read_by(each)} for each in every]


def _slots_checked(descriptions: Sequence[Description], signature: Signature) -> list[Description]:
    """The check of an append kernel's page table, whose slots are checked too."""
    return [each for each in descriptions if each["kind"] == "pages" and appends.is_append(signature)]


def contents_read_by(description: Description) -> set[str]:
    """The arguments whose contents a check reads. Of the others it reads only the shapes."""
    names = set() if description["kind"] in ("broadcasts", "lists") else {description.get("of")}
    for part in (description, *(x for x in description.values() if isinstance(x, Mapping))):
        names |= {part.get("lengths"), part.get("offsets")}
    return {name for name in names if name is not None}


def _dim(text: Any, signature: Signature) -> Dim:
    dim = Dim.parse(text)
    if not signature.knows(dim):
        raise ValueError(f"a check uses the size {dim}, which does not follow from the arguments")
    return dim


def _element(name: str, array: Array, flat_index: Any) -> str:
    index = np.unravel_index(flat_index, array.shape)
    return f"{name}[{', '.join(map(str, index))}] is {array[index]}" if index else f"{name} is {array}"


def _lengths(description: Description, signature: Signature) -> Check:
    name = description["of"]
    position = signature.positions[name]
    factors = [_dim(text, signature) for text in description["capacity"]]
    adding = _new_tokens(description, signature) if description.get("adding") else None

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        capacity = math.prod([factor.value(sizes) for factor in factors])
        lengths = arrays[position].ravel().tolist()
        counts = adding(arrays, sizes) if adding else None
        for index, length in enumerate(lengths):
            added = counts[index] if counts else 0
            if not 0 <= length <= capacity - added:
                element = _element(name, arrays[position], index)
                if added and length >= 0:
                    raise ArgumentError(f"{element}; adding {added} would pass the capacity of {capacity}")
                raise ArgumentError(f"{element}; it must be from 0 to the capacity, {capacity}")

    return check


def _pages(description: Description, signature: Signature) -> Check:
    name, lengths_name = description["of"], description["lengths"]
    table_position, lengths_position = signature.positions[name], signature.positions[lengths_name]
    adding = _new_tokens(description, signature) if description.get("adding") else None
    page_size, pages = _dim(description["page_size"], signature), _dim(description["pages"], signature)

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        table, lengths = arrays[table_position], arrays[lengths_position]
        size, count, ends = page_size.value(sizes), pages.value(sizes), lengths.ravel().tolist()
        if adding:
            ends = list(map(operator.add, ends, adding(arrays, sizes)))
        longest = max(ends, default=0)
        if longest > table.shape[-1] * size:
            raise ArgumentError(
                f"{lengths_name} needs room for {longest} keys, but a row of {name} has only "
                f"{table.shape[-1]} pages of {size}"
            )
        if longest <= 0 or _all_below(table[..., : -(-longest // size)], count):
            return
        in_use = np.arange(table.shape[-1]) * size < np.reshape(ends, (*lengths.shape, 1))
        wrong = in_use & ((table < 0) | (table >= count))
        if wrong.any():
            element = _element(name, np.broadcast_to(table, wrong.shape), wrong.argmax())
            raise ArgumentError(f"{element}, but there are {count} pages; an id in use must be below that")

    return check


def _slots(description: Description, signature: Signature) -> Check:
    table, lengths = (signature.positions[description[key]] for key in ("of", "lengths"))
    adding = _new_tokens(description, signature)
    return lambda arrays, sizes: appends.check_slots(
        arrays[lengths], arrays[table], adding(arrays, sizes), sizes
    )


def _new_tokens(description: Description, signature: Signature) -> _Lengths:
    """How many a call adds to each of the lengths that a check reads."""
    text = description.get("adding") or 0
    if isinstance(text, Mapping):
        return _sequence_lengths(text, signature)
    dim, position = _dim(text, signature), signature.positions[description.get("lengths", description["of"])]
    return lambda arrays, sizes: [dim.value(sizes)] * arrays[position].size


def _offsets(description: Description, signature: Signature) -> Check:
    name = description["of"]
    position, total = signature.positions[name], _dim(description["total"], signature)

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        offsets = arrays[position].ravel().tolist()
        if not offsets or offsets[0] != 0:
            got = f"starts at {offsets[0]}" if offsets else "is empty"
            raise ArgumentError(f"{name} {got}; it must start at 0")
        if offsets != sorted(offsets):
            index = next(i for i in range(1, len(offsets)) if offsets[i] < offsets[i - 1])
            raise ArgumentError(
                f"{name}[{index}] is {offsets[index]}, after {offsets[index - 1]}; it must never decrease"
            )
        if offsets[-1] != total.value(sizes):
            raise ArgumentError(
                f"{name} ends at {offsets[-1]}; it must end at the number of tokens, {total.value(sizes)}"
            )

    return check


def _indices(description: Description, signature: Signature) -> Check:
    name = description["of"]
    position, limit = signature.positions[name], _dim(description["limit"], signature)

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        indices, count = arrays[position], limit.value(sizes)
        if not _all_below(indices, count):
            element = _element(name, indices, ((indices < 0) | (indices >= count)).argmax())
            raise ArgumentError(f"{element}; it must be at least 0 and below {count}")

    return check


def _lists(description: Description, signature: Signature) -> Check:
    name, block, is_packed = description["of"], description["block"], bool(contents_read_by(description))
    position, counts = signature.positions[name], _sequence_lengths(description["queries"], signature)

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        shape, queries = arrays[position].shape, max(counts(arrays, sizes), default=0)
        needed = -(-queries // block)
        if shape[2] < needed or (shape[2] > needed and not is_packed):
            raise ArgumentError(
                f"{name} has shape {shape}; for {queries} queries in blocks of {block}, its axis 2 must have "
                f"size {'at least ' * is_packed}{needed}"
            )

    return check


def _blocks(description: Description, signature: Signature) -> Check:
    name, block = description["of"], description["block"]
    position = signature.positions[name]
    factors = [_dim(text, signature) for text in description["capacity"]]

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        ids, keys = arrays[position], math.prod([factor.value(sizes) for factor in factors])
        count = -(-keys // block)
        if not _all_below(ids, count, lowest=-1):
            element = _element(name, ids, ((ids < -1) | (ids >= count)).argmax())
            raise ArgumentError(
                f"{element}, but {keys} keys make {count} blocks of {block}; an id must be below that, or -1 "
                "for none"
            )

    return check


def _within(description: Description, signature: Signature) -> Check:
    name, offsets_name = description["of"], description["offsets"]
    position, spans = signature.positions[name], _sequence_lengths({"offsets": offsets_name}, signature)

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        lengths = arrays[position].ravel().tolist()
        for index, (length, span) in enumerate(zip(lengths, spans(arrays, sizes), strict=True)):
            if length > span:
                element = _element(name, arrays[position], index)
                raise ArgumentError(f"{element}, but {offsets_name} gives that sequence only {span} tokens")

    return check


def _broadcasts(description: Description, signature: Signature) -> Check:
    name, axis, exact = description["of"], description["axis"], "exactly" in description
    position = signature.positions[name]
    parameter = signature.arguments[position]
    counts = _sequence_lengths(description["exactly" if exact else "at_least"], signature)

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        shape = arrays[position].shape
        size = parameter.padded(shape)[axis]
        if size != 1:
            needed = max(counts(arrays, sizes), default=0)
            if size < needed or (exact and size != needed):
                raise ArgumentError(
                    f"{name} has shape {shape}; its axis {axis - len(parameter.dims)} must have size 1 or "
                    f"{'' if exact else 'at least '}{needed}"
                )

    return check


def _same_length(description: Description, signature: Signature) -> Check:
    queries, keys = (_sequence_lengths(description[side], signature) for side in ("queries", "keys"))

    def check(arrays: Sequence[Array], sizes: Sizes) -> None:
        left, right = queries(arrays, sizes), keys(arrays, sizes)
        if left == right:
            return
        count = len(right) if len(left) == 1 else len(left)
        pairs = zip(*(side * count if len(side) == 1 else side for side in (left, right)), strict=False)
        for index, (query_count, key_count) in enumerate(pairs):
            if query_count != key_count:
                where = f" in sequence {index}" if count > 1 else ""
                raise ArgumentError(
                    f"causal=True is ambiguous with {query_count} queries and {key_count} keys{where}; use "
                    'causal="top_left" (query i sits at key i) or causal="bottom_right" (the last query '
                    "sits at the last key)"
                )

    return check


def _sequence_lengths(text: Any, signature: Signature) -> _Lengths:
    if isinstance(text, Mapping) and "lengths" in text:
        position = signature.positions[text["lengths"]]
        return lambda arrays, _: arrays[position].ravel().tolist()
    if isinstance(text, Mapping) and "offsets" in text:
        position = signature.positions[text["offsets"]]
        return lambda arrays, _: [end - start for start, end in pairwise(arrays[position].ravel().tolist())]
    dim = _dim(text, signature)
    return lambda _, sizes: [dim.value(sizes)]


def _all_below(values: Array, limit: int, lowest: int = 0) -> bool:
    # `min` and `max` take microseconds to start, as all of NumPy's reductions do.
    return not values.size or lowest <= values.item(values.argmin()) <= values.item(values.argmax()) < limit


_KINDS: dict[str, Callable[[Description, Signature], Check]] = {
    "lengths": _lengths,
    "pages": _pages,
    "offsets": _offsets,
    "indices": _indices,
    "lists": _lists,
    "blocks": _blocks,
    "within": _within,
    "broadcasts": _broadcasts,
    "same_length": _same_length,
}
