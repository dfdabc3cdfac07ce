"""Queuing a GPU kernel again. The runtime's call deals with all that depends on addresses and contents."""

from __future__ import annotations

from typing import Any, NamedTuple

from rowmax_runtime import queued
from rowmax_runtime.libraries import Library


class Queued(NamedTuple):
    call: queued.Call
    library: Library
    order: list[int]
    """Where each argument and then any `out` is among the arrays of the call, which end with the numbers."""
    numbers: Any
    numbers_address: int

    @staticmethod
    def of(entry: queued.QueuedEntry, used: list[Any], order: list[int], numbers: Any) -> Queued | None:
        found = entry.find(list(used))
        kept = found[0].keep(numbers, found[1]) if found and numbers is not None else None
        if kept:
            found = entry.find([kept if value is numbers else value for value in used])
        return found and Queued(*found[:2], order, kept or numbers, kept.address if kept else 0)

    def launch(self, found: list[Any], addresses: list[int]) -> Any:
        call, library, order, numbers, address = self
        found.append(numbers)
        addresses.append(address)
        results = call.queue(
            library, [found[place] for place in order], [addresses[place] for place in order]
        )
        return results[0] if len(results) == 1 else tuple(results) or None
