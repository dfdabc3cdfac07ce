"""Repeating a call on other addresses.

The layers of a model make the same call over and over, and on one token checking the arguments takes
several times as long as the kernel. So a call that passed is remembered by all that was checked.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from rowmax.api.operation import KernelFor
from rowmax.kernel import Kernel
from rowmax_runtime.arrays import address_of, as_numpy, like
from rowmax_runtime.direct import DirectEntry, Plan
from rowmax_runtime.kernel import load_direct, read

_MAX_REPEATS = 256
_SCALARS = frozenset({type(None), bool, int, float, str})

P = ParamSpec("P")


class _Repeat(NamedTuple):
    entry: DirectEntry
    plan: Plan
    order: list[int]
    """Where each argument of the kernel is among the values of the call."""


def repeatable(operation: Callable[P, Any]) -> Callable[P, Any]:
    """For an operation that writes no argument, and hands its arrays to a kernel under their own names."""
    positional = list(inspect.signature(operation).parameters)
    repeats: dict[tuple[Any, ...], _Repeat | None] = {}

    @functools.wraps(operation)
    def call(*given: Any, **named: Any) -> Any:
        values = (*given, *named.values())
        found = _fingerprint(named, values) if named.get("out") is None else None
        if found is None:
            return operation(*given, **named)
        key, addresses = found
        repeat = repeats.get(key)
        if repeat is None:
            results = operation(*given, **named)
            if key not in repeats:
                if len(repeats) >= _MAX_REPEATS:
                    repeats.clear()
                options: dict[str, Any] = named | {"target": KernelFor(named.get("target", "cpu"))}
                kernel = operation(*given, **options)
                names = [*positional[: len(given)], *named]
                repeats[key] = _remember(kernel, names, values, addresses, results)
            return results
        entry, plan, order = repeat
        outputs = [allocate(shape, dtype) for allocate, shape, dtype in plan.results]
        entry.launch(plan, [*map(addresses.__getitem__, order), *map(address_of, outputs)], plan.threads)
        first = values[order[0]]
        if type(first) is not np.ndarray:
            outputs = [like(output, first) for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def _fingerprint(names: Iterable[str], values: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]] | None:
    """All about a call but its arrays' contents, and the values' addresses. None unless all are plain."""
    key: list[Any] = [*names]
    addresses = []
    torch = sys.modules.get("torch")
    for value in values:
        kind, address = type(value), 0
        if kind is np.ndarray:
            key += (value.dtype, value.shape, value.strides)
            address = address_of(value)
        elif kind in _SCALARS:
            key += (kind, value)
        elif torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
            if not value.is_cpu or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
                return None
            try:
                key += (value.dtype, value.shape, value.stride())
                address = value.data_ptr()
            except RuntimeError:  # It is sparse or nested, which the operation will report.
                return None
            if not address:
                return None
        else:
            return None
        addresses.append(address)
    return tuple(key), addresses


def _remember(
    kernel: Kernel, names: list[str], values: Sequence[Any], addresses: Sequence[int], results: Any
) -> _Repeat | None:
    entry, arguments = _direct(kernel)
    if entry is None:
        return None
    order = [names.index(name) for name in arguments]
    out = as_numpy(results[0] if type(results) is tuple else results, "out")
    plan, arrays = entry.prepare([values[index] for index in order], out)
    is_in_place = all(address_of(array) == addresses[i] for array, i in zip(arrays, order, strict=False))
    return _Repeat(entry, plan, order) if is_in_place and out.size else None


@functools.lru_cache(maxsize=256)
def _direct(kernel: Kernel) -> tuple[DirectEntry | None, list[str]]:
    """A kernel's direct entry, unless some check reads the contents of an array, and its arguments' names."""
    signature = read(kernel.to_bytes()).signature
    if not signature.get("direct") or signature.get("checks"):
        return None, []
    return load_direct(kernel.to_bytes()), [argument["name"] for argument in signature["arguments"]]
