"""Launching a CPU kernel again, on other arrays with the same types, shapes and strides."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowmax_runtime import arrays, invocation, memory, native
from rowmax_runtime.arrays import Array, address_of
from rowmax_runtime.direct import DirectEntry, Lender, Plan, Repeatable
from rowmax_runtime.repeats.writing import Function

# Up to this size, copying and comparing contents takes less time than checking them.
_MOST_REMEMBERED_BYTES = 1 << 16


def launcher(
    entry: DirectEntry,
    repeatable: Repeatable,
    found: Sequence[Any],
    places: Sequence[int],
    numbers: Array | None,
    lend: Lender | None,
) -> Callable[..., Any]:
    """A function of arrays like those `found` in a call, which gives its results or `MISS`.

    `places` says where each argument of the kernel is among them, and then any `out`. The place after the
    last is that of the `numbers`.
    """
    plan, accepted, inspected, written = repeatable
    values = [*found, numbers]
    names = [f"v{place}" for place in range(len(found))]
    function = Function(*names)
    name, line = function.name, function.line
    names.append(name(numbers))
    given, outs = places[: len(accepted)], places[len(accepted) :]
    views = {
        place: arrays.as_numpy(values[place], "an array")
        for place in places
        if type(values[place]) is not list
    }
    for place in views:
        _find_address(function, f"a{place}", names[place], values[place])
    targets = [*(given[index] for index in written), *outs]
    for number, target in enumerate(targets):
        if type(values[target]) is np.ndarray:
            function.miss_if(f"not {names[target]}.flags.writeable")
        for other in sorted(views.keys() - {*targets[: number + 1], len(found)}):
            _keep_apart(function, f"a{target} - a{other}", views[target], views[other])
    addresses = [f"a{place}" for place in places]
    if inspected:
        contents = _Contents(entry, plan, accepted, {index: views.get(given[index]) for index in inspected})
        line(f"held = {contents.written(function, [names[place] for place in given], addresses)}")
        for number, index in enumerate(inspected):
            addresses[index] = f"held.addresses[{number}]"
    if tensors := [names[place] for place in targets if type(values[place]) is not np.ndarray]:
        line(f"{name(sys.modules['torch'].autograd.graph.increment_version)}([{', '.join(tensors)}])")

    results = [names[place] for place in outs]
    for allocate, shape, dtype in plan.results[len(outs) :]:
        result = f"r{len(results)}"
        if type(values[given[0]]) is np.ndarray:
            line(f"{result} = {name(allocate)}({name(shape)}, {name(dtype)})")
            addresses.append(f"{name(address_of)}({result})")
        else:
            line(f"{result} = {name(arrays.tensor_maker(shape, dtype))}()")
            addresses.append(f"{result}.data_ptr()")
        results.append(result)
    if plan.cost < native.BRIEF_COST and not plan.idle and (brief := entry.brief):
        # With other calls running it may have to wait its turn, and at exit a daemon thread must end.
        is_free = f"not {name(invocation.running)} and {name(invocation)}.exiting_thread is None"
        packed = f"{name(entry.pack_addresses)}({', '.join(addresses)})"
        call = f"{name(brief)}.function({name(brief.words)}, {packed}, {name(plan.layout)})"
        line(f"if {is_free} and {call} == {native.DONE}: return {', '.join(results)}")
    threads = name(plan.threads) if lend is None else f"{name(lend)}({name(plan)})"
    line(f"{name(entry)}.launch({name(plan)}, {threads}, {', '.join(addresses)})")
    line(f"return {', '.join(results)}")
    return function.made()


def _find_address(function: Function, address: str, x: str, value: Any) -> None:
    if type(value) is np.ndarray:
        function.line(f"{address} = {function.name(address_of)}({x})")
    else:
        function.line(f"{address} = {x}.data_ptr()")
        # A view of a storage that was freed has its offset for an address.
        function.miss_if(f"{address} <= {memory.LOW_ADDRESSES} and not {x}.untyped_storage().data_ptr()")


def _span(array: Array) -> tuple[int, int]:
    """The bytes that it reaches, from its address."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return low - address_of(array), high - address_of(array)


def _keep_apart(function: Function, distance: str, first: Array, second: Array) -> None:
    """These two have no element in common, so nor have two that interleave just as they do."""
    (start, end), (low, high), name = _span(first), _span(second), function.name
    condition = f"{name(low - end)} < {distance} < {name(high - start)}"
    function.miss_if(f"{condition} and {distance} != {name(address_of(first) - address_of(second))}")


class _Held(NamedTuple):
    """The arguments whose contents were checked or converted, as the kernel takes them."""

    contents: tuple[Any, ...]
    arrays: list[Array]
    addresses: list[int]


class _Contents:
    """Checks lengths, offsets and ids. A model's layers all pass the same, which need only be compared."""

    def __init__(
        self, entry: DirectEntry, plan: Plan, accepted: Sequence[Array], views: dict[int, Array | None]
    ) -> None:
        """`views` are by the position of the argument, and None for a list."""
        self._entry, self._plan = entry, plan
        self._layouts = {
            index: None if view is None else (view.shape, view.dtype, view.strides, *_span(view))
            for index, view in views.items()
        }
        # Of the other arguments, a check reads only the shapes.
        self._shaped = [np.broadcast_to(False, array.shape) for array in accepted]
        self._last = _Held((), [], [])

    def written(self, function: Function, values: Sequence[str], addresses: Sequence[str]) -> str:
        """An expression for a `_Held`."""
        name, copies = function.name, []
        for index, layout in self._layouts.items():
            if layout is None:
                copies.append(f"tuple({values[index]})")
                continue
            *_, low, high = layout
            if high - low > _MOST_REMEMBERED_BYTES:
                return f"{name(self._checked)}([{', '.join(values[index] for index in self._layouts)}])"
            bytes_at = name((ctypes.c_char * (high - low)).from_address)
            copies.append(f"{bytes_at}({addresses[index]} + {name(low)}).raw")
        return f"{name(self._remembered)}({', '.join(copies)})"

    def _remembered(self, *contents: Any) -> _Held:
        """The kernel reads the very copies that were checked."""
        held = self._last
        if held.contents != contents:
            values = [
                copy if x is None else np.ndarray(x[0], x[1], copy, -x[3], x[2])
                for copy, x in zip(contents, self._layouts.values(), strict=True)
            ]
            held = self._last = self._checked(values, contents)
        return held

    def _checked(self, values: Sequence[Any], contents: tuple[Any, ...] = ()) -> _Held:
        given = list(self._shaped)
        for index, value in zip(self._layouts, values, strict=True):
            given[index] = self._entry.accept(index, value)
        self._entry.check(self._plan, given)
        accepted = [given[index] for index in self._layouts]
        return _Held(contents, accepted, list(map(address_of, accepted)))
