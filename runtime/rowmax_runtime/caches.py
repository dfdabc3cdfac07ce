"""Runs a decoder whose module extends its caches in rooms, behind the model's own inputs and outputs.

After the model's arguments the module takes a table with a `Place` for each cache, and then their rooms.
It reads only the shape of a past, and gives a present's length in place of the present.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rowmax_runtime import memory, rooms
from rowmax_runtime.arrays import Array, address_of
from rowmax_runtime.errors import ArgumentError
from rowmax_runtime.plain import Executor
from rowmax_runtime.rooms import Form, Room
from rowmax_runtime.signature import MAX_AXIS, Signature, Sizes

NO_SPACE = "its cache outgrows its room"
REWRITES = "it changes rows of its past"
"""How the module's two refusals of a room end. Such a step is done again in another room."""

_FEWEST_TOKENS = 8
"""What a step is taken to add, unless the shape of an input says that it adds more."""
_SPARE_ROOMS = 2
"""A caller often holds the last step's results during the next. New pages cost more than copying a cache."""

T = TypeVar("T")


class Place(NamedTuple, Generic[T]):
    room: T
    capacity: T
    source: T
    """The address of the past to copy, or 0 if the room holds it already, and it must not change."""
    batch_stride: T
    head_stride: T
    row_stride: T


def of_module(described: Mapping[str, Any]) -> dict[str, Any]:
    """The signature of the module's own function, from that of the model."""
    arguments, results = list(described["arguments"]), list(described["results"])
    arguments.append({"name": "places", "dtype": "int64", "shape": [None, len(Place._fields)]})
    for cache in described["caches"]:
        arguments.append({**arguments[cache["past"]], "shape": [None] * 4})
        results[cache["present"]] = {**results[cache["present"]], "dtype": "int64", "shape": [1]}
    return {**described, "arguments": arguments, "results": results}


class Extender:
    """An executor that takes pasts with any strides."""

    def __init__(self, signature: Signature, module: Executor) -> None:
        self._module, self._caches = module, signature.caches
        self._token_axes = signature.token_axes
        self._recent: collections.deque[Room] = collections.deque(maxlen=_SPARE_ROOMS)

    def __call__(self, inputs: list[Array], sizes: Sizes) -> list[Array]:
        pasts = [inputs[index] for index in self._caches]
        kept = [past.shape[2] for past in pasts]
        is_rewritten = False
        if (snapshot := rooms.snapshot_of(pasts, list(map(address_of, pasts)))) is not None:
            room, is_rewritten = snapshot.room, snapshot.room.is_rewritten
            if not is_rewritten and room.claim(kept):
                results = self._attempt(room, inputs, None, sizes)
                if not isinstance(results, str):
                    return results
                is_rewritten = results == REWRITES
            pasts = room.arrays  # The same contents, in pages that are mapped already.
        else:
            pasts = [x if memory.has_dense_rows(x) else memory.packed(x) for x in pasts]
        capacity = max(kept) + max([_FEWEST_TOKENS, *(inputs[n].shape[axis] for n, axis in self._token_axes)])
        forms = [Form(past.shape[0], past.shape[1], past.shape[3], past.dtype) for past in pasts]
        while capacity < MAX_AXIS:
            capacity = min(2 * capacity, MAX_AXIS)
            room = self._empty_room(forms, capacity)
            room.is_rewritten = is_rewritten
            if not isinstance(results := self._attempt(room, inputs, pasts, sizes), str):
                return results
        raise ArgumentError(f"a cache would have more than {MAX_AXIS} rows")

    def _empty_room(self, forms: list[Form], capacity: int) -> Room:
        for room in self._recent.copy():
            if room.forms == forms and 0.75 * capacity <= room.capacity <= 2 * capacity and room.claim(None):
                return room
        while not (room := Room(forms, capacity)).claim(None):  # Another thread has forked.
            pass
        if room.is_shared:
            self._recent.append(room)
        return room

    def _attempt(
        self, room: Room, inputs: list[Array], sources: Sequence[Array] | None, sizes: Sizes
    ) -> list[Array] | str:
        """A step in a room that was claimed. Gives the results, or else why the module refuses the room."""
        try:
            origins = (
                [(address_of(x), *x.strides[:3]) for x in sources]
                if sources
                else [(0,) * 4] * len(room.arrays)
            )
            places = [
                (address_of(x), room.capacity, *rest) for x, rest in zip(room.arrays, origins, strict=True)
            ]
            arguments = [*inputs, memory.packed(np.array(places, np.int64)), *room.arrays]
            stand_ins: dict[tuple[Any, ...], Array] = {}  # Any memory will do, so equal pasts share one.
            for index, whole in zip(self._caches, room.arrays, strict=True):
                if (form := (inputs[index].shape, whole.dtype)) not in stand_ins:
                    stand_ins[form] = np.ndarray(*form, whole)
                arguments[index] = stand_ins[form]
            results = list(self._module(arguments, sizes))
            lengths = [int(results[position][0]) for position in self._caches.values()]
            for position, present in zip(self._caches.values(), room.presents(lengths), strict=True):
                results[position] = present
            return results
        except ArgumentError as error:
            for reason in NO_SPACE, REWRITES:
                if str(error).endswith(reason):
                    return reason
            raise
        finally:
            room.release()
