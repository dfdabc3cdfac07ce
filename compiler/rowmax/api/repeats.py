"""Repeating a call on other addresses.

The layers of a model make the same call over and over, and on one token checking the arguments takes
several times as long as the kernel. So a call that passed is remembered by all that was checked.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from rowmax.api.operation import KernelFor
from rowmax.kernel import Kernel
from rowmax_runtime.arrays import address_of, as_numpy, like
from rowmax_runtime.direct import DirectEntry, Plan
from rowmax_runtime.kernel import load_direct, read

_MAX_REPEATS = 256
_SCALARS = frozenset({type(None), bool, int, float, str})
_OPTIONS = _SCALARS | {tuple}
_ARGUMENTS = {"k_pages": "k", "v_pages": "v"}
"""The parameters that a kernel knows by another name."""

P = ParamSpec("P")


class _Repeat(NamedTuple):
    entry: DirectEntry
    plan: Plan
    order: list[int]
    """Where each argument of the kernel is among the arrays of the call."""
    is_checked: bool
    """Whether the contents of some array must be checked or converted each time."""


def repeatable(operation: Callable[P, Any]) -> Callable[P, Any]:
    """For an operation that writes no argument, and hands its arrays to a kernel under their own names.

    Given a `KernelFor` as its target, it gives that kernel, or None if it changed an array on the way.
    """
    positional = list(inspect.signature(operation).parameters)
    repeats: dict[tuple[Any, ...], _Repeat | None] = {}
    seen: set[tuple[Any, ...]] = set()

    def learn(key: tuple[Any, ...], given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        results = operation(*given, **named)
        if len(seen) >= _MAX_REPEATS:
            seen.clear()
            repeats.clear()
        # A cache that grows makes calls that never come again, so the first of a kind is only noted.
        if key in seen and key not in repeats:
            options: dict[str, Any] = named | {"target": KernelFor(named.get("target", "cpu"))}
            kernel = operation(*given, **options)
            values = dict(zip(positional, given, strict=False)) | named
            arrays = {_ARGUMENTS.get(name, name): x for name, x in values.items() if type(x) not in _OPTIONS}
            repeats[key] = _remember(kernel, arrays, results)
        seen.add(key)
        return results

    @functools.wraps(operation)
    def call(*given: Any, **named: Any) -> Any:
        if named.get("out") is not None:
            return operation(*given, **named)
        key: list[Any] = [*named]
        arrays, addresses = [], []
        for value in (*given, *named.values()) if named else given:
            kind = type(value)
            if kind is np.ndarray:
                key += (value.dtype, value.shape, value.strides)
                arrays.append(value)
                addresses.append(address_of(value))
            elif kind in _SCALARS:
                key += (kind, value)
            elif kind is tuple and _SCALARS.issuperset(kinds := tuple(map(type, value))):
                key += (kinds, value)
            elif address := _add_tensor(value, key):
                arrays.append(value)
                addresses.append(address)
            else:
                return operation(*given, **named)
        repeat = repeats.get(fingerprint := tuple(key))
        if repeat is None:
            return learn(fingerprint, given, named)
        entry, plan, order, is_checked = repeat
        if is_checked:
            accepted = entry.check(plan, [arrays[index] for index in order])
            addresses = list(map(address_of, accepted))
        else:
            addresses = list(map(addresses.__getitem__, order))
        outputs, first = [], arrays[order[0]]
        for allocate, shape, dtype in plan.results:
            output = allocate(shape, dtype)
            addresses.append(address_of(output))
            outputs.append(output if type(first) is np.ndarray else like(output, first))
        entry.launch(plan, addresses, plan.threads)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def _add_tensor(value: Any, key: list[Any]) -> int:
    """The address of a plain torch tensor, whose layout is added to `key`. 0 for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return 0
    if not value.is_cpu or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
        return 0
    try:
        key += (value.dtype, value.shape, value.stride())
        return int(value.data_ptr())
    except RuntimeError:  # It is sparse or nested, which the operation will report.
        return 0


def _remember(kernel: Kernel | None, arrays: Mapping[str, Any], results: Any) -> _Repeat | None:
    entry, names, has_checks = (None, [], False) if kernel is None else _direct(kernel)
    if entry is None or arrays.keys() != set(names):  # As when a number stands for an array.
        return None
    out = as_numpy(results[0] if type(results) is tuple else results, "out")
    values = [arrays[name] for name in names]
    plan, used = entry.prepare(values, out)
    accepted = entry.check(plan, values)
    if not out.size or any(a.strides != b.strides for a, b in zip(accepted, used, strict=False)):
        return None
    is_converted = any(
        address_of(a) != address_of(as_numpy(b, "")) for a, b in zip(used, values, strict=False)
    )
    return _Repeat(entry, plan, list(map(list(arrays).index, names)), has_checks or is_converted)


@functools.lru_cache(maxsize=256)
def _direct(kernel: Kernel) -> tuple[DirectEntry | None, list[str], bool]:
    """A kernel's direct entry, its arguments' names, and whether a check reads the contents of one."""
    signature = read(kernel.to_bytes()).signature
    entry = load_direct(kernel.to_bytes()) if signature.get("direct") else None
    return entry, [argument["name"] for argument in signature["arguments"]], bool(signature.get("checks"))
