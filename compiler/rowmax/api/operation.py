"""What makes a public function of the description of its calls.

An operation is written as a function that describes its call. The layers of a model make the same call over
and over, and on one token checking the arguments takes several times as long as the kernel. So a call that
passed is remembered by all that was checked, and then repeated on other addresses.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from rowmax import forks
from rowmax.api.call import Call, described, kernel_for, makers, run
from rowmax.api.mods import with_traced_mods
from rowmax.errors import ArgumentError
from rowmax_runtime import arrays
from rowmax_runtime.arrays import address_of
from rowmax_runtime.direct import Lender
from rowmax_runtime.memory import ALIGNMENT, LOW_ADDRESSES
from rowmax_runtime.repeats.launches import launcher
from rowmax_runtime.repeats.queued import Queued
from rowmax_runtime.repeats.shortcuts import SCALARS, Recent, is_holder
from rowmax_runtime.repeats.writing import MISS

P = ParamSpec("P")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Tracer = Callable[[tuple[Any, ...], dict[str, Any]], Arguments | None]
"""The arguments of one call with the user's functions traced, or None if it has no function."""

_SEQUENCES = frozenset({list, tuple})
_NO_ARRAYS = SCALARS | _SEQUENCES


class _Layout:
    """The calls that have the same options, and arrays of the same types, shapes and strides."""

    __slots__ = ("calls", "repeat")

    def __init__(self) -> None:
        self.calls = 0
        self.repeat: Callable[..., Any] | Queued | None = None


@functools.lru_cache(maxsize=512)
def _layout(*fingerprint: Any) -> _Layout:
    return _Layout()


def forget_calls() -> None:
    """Each function describes its next calls anew."""
    _layout.cache_clear()
    for recent in Recent.every:
        recent.clear()


def _mods_traced(given: tuple[Any, ...], named: dict[str, Any]) -> Arguments | None:
    traced = with_traced_mods(named)
    return None if traced is named else (given, traced)


def operation_with(trace: Tracer) -> Callable[[Callable[P, Call]], Callable[P, Any]]:
    """`operation`, for one that takes other functions than the mods of an attention."""
    return functools.partial(operation, trace=trace)


def operation(
    describe: Callable[P, Call], lend: Lender | None = None, trace: Tracer = _mods_traced
) -> Callable[P, Any]:
    """The public function that makes the call that `describe` gives. `out` and `target` are dealt with here.

    `lend` chooses the threads in place of the runtime.
    """

    name = describe.__name__
    makers[name] = functools.partial(operation, describe, trace=trace)
    # A function may read other values at each call, so a call that has one is known only after its trace.
    recent, recent_traced = Recent(), Recent()

    def first_time(
        given: tuple[Any, ...], named: dict[str, Any], untraced: Arguments, launch: Callable[..., Any]
    ) -> tuple[Call, Any]:
        call = describe(*given, **named)
        target, out = named.get("target"), named.get("out")
        try:
            if needs_autograd(call.inputs):
                with forks.importing:
                    from rowmax.api.tensors import autograd

                return call, autograd.differentiated(name, call, target, out)
            return call, launch(call, target, out, lend)
        except ArgumentError as error:
            if not call.tables:
                raise
            raise explained(error, *untraced) from None

    def explained(error: ArgumentError, given: tuple[Any, ...], named: dict[str, Any]) -> ArgumentError:
        if "outside table" not in str(error):
            return error
        tables = described(public, *given, **named).tables  # Only these know their variables.
        return tables.explained(error) if tables else error

    @functools.wraps(describe)
    def public(*given: Any, **originals: Any) -> Any:
        torch = sys.modules.get("torch") if not given or type(given[0]) is not np.ndarray else None
        if torch and torch.compiler.is_compiling():
            from rowmax.api.tensors import operators

            return operators.compiled_or_eager(name, given, originals, eager)
        if torch and torch.autograd._profiler_enabled():
            with torch.profiler.record_function(f"rowmax::{name}"):
                return eager(torch, given, originals)
        for shortcut in recent.shortcuts:
            if (results := shortcut(given, originals)) is not MISS:
                return results
        return eager(torch, given, originals)

    def eager(torch: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        untraced, known = (given, named), recent
        if traced := trace(given, named):
            (given, named), known = traced, recent_traced
            try:
                for shortcut in known.shortcuts:
                    if (results := shortcut(given, named)) is not MISS:
                        return results
            except ArgumentError as error:
                raise explained(error, *untraced) from None
        key: list[Any] = [describe, lend, *named]
        found: list[Any] = []
        addresses: list[int] = []
        is_plain = not (torch and _is_transformed(torch))
        if torch and torch._C._is_any_autocast_enabled():
            key += [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]
        if not (
            is_plain and _fingerprint((*given, *named.values()) if named else given, key, found, addresses)
        ):
            return first_time(given, named, untraced, _run_described)[1]
        layout = _layout(*key)
        if (repeat := layout.repeat) is not None:
            try:
                if isinstance(repeat, Queued):
                    return repeat.launch(found, addresses)
                results = repeat(*found)
            except ArgumentError as error:
                raise explained(error, *untraced) from None
            if results is not MISS:
                if known.is_due(id(layout)):
                    known.add(given, named, repeat)
                return results
        never_repeats = repeat is None and layout.calls >= 3
        call, results = first_time(given, named, untraced, _run_described if never_repeats else run)
        # A cache that grows makes calls that never come again, so the first of a kind is only counted.
        if 0 < layout.calls < 3 and repeat is None:
            if len(set(map(id, found))) < len(found):
                given, named, found = _unaliased(given, named, found)
                call = describe(*given, **named)
            layout.repeat = _remember(call, found, named.get("out"), named.get("target"), lend)
            if callable(layout.repeat):
                known.add(given, named, layout.repeat)
        layout.calls += 1
        return results

    return public


def _run_described(call: Call, target: Any, out: Any, lend: Lender | None) -> Any:
    """`run`, for a call that must be described each time, since that makes arrays or views.

    Its launch can still be repeated.
    """
    values = call.values
    used = values if out is None else [*values, out]
    key: list[Any] = [call.description, lend, out is None]
    found: list[Any] = []
    if not _fingerprint([*used, target], key, found, []) or list(map(id, found)) != list(map(id, used)):
        return run(call, target, out, lend)
    layout = _layout(*key)
    if callable(layout.repeat) and (results := layout.repeat(*found)) is not MISS:
        return results
    results = run(call, target, out, lend)
    if layout.calls == 1:
        entry = kernel_for(call, target).loaded.direct
        if entry is not None and (repeatable := entry.repeatable(values, out)) is not None:
            layout.repeat = launcher(entry, repeatable, found, range(len(found)), None, lend)
    layout.calls += 1
    return results


def _is_transformed(torch: Any) -> bool:
    """Whether a tensor may carry a tangent, or stand for a batch."""
    return bool(torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def needs_autograd(inputs: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not (tensors := [value for value in inputs if isinstance(value, torch.Tensor)]):
        return False
    return _is_transformed(torch) or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def _fingerprint(values: Sequence[Any], key: list[Any], found: list[Any], addresses: list[int]) -> bool:
    """Add the options and the layouts to `key`, and the arrays to `found`. False if they cannot be told."""
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            key += (value.dtype, value.shape, value.strides)
            address = address_of(value)
        elif kind in SCALARS:
            key += (kind, value)
            continue
        elif kind is tuple and SCALARS.issuperset(kinds := tuple(map(type, value))):
            key += (kinds, value)
            continue
        elif kind is list and {int}.issuperset(map(type, value)):
            key += (list, len(value))
            address = 0
        elif kind in _SEQUENCES and _NO_ARRAYS.isdisjoint(map(type, value)):
            key += (kind, len(value), "items")
            if not _fingerprint(value, key, found, addresses):
                return False
            continue
        elif not (address := _add_tensor(value, key)):
            if not is_holder(kind):
                return False
            held = value._rowmax_arrays()
            key += (kind, value._rowmax_options(), len(held))
            if not _fingerprint(held, key, found, addresses):
                return False
            continue
        found.append(value)
        addresses.append(address)
    return True


def _add_tensor(value: Any, key: list[Any]) -> int:
    """The address of a plain torch tensor, whose layout is added to `key`. 0 for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return 0
    is_cpu = value.is_cpu
    if not (is_cpu or value.is_cuda) or value.is_neg() or (value.requires_grad and torch.is_grad_enabled()):
        return 0
    try:
        key += (value.dtype, value.shape, value.stride())
        address: int = value.data_ptr()
        if not is_cpu:
            key += (value.get_device(), address % ALIGNMENT)
        # A view of a storage that was freed has its offset for an address.
        return address if address > LOW_ADDRESSES or value.untyped_storage().data_ptr() else 0
    except RuntimeError:  # It is sparse or nested, which the operation will report.
        return 0


def _unaliased(given: tuple[Any, ...], named: dict[str, Any], found: list[Any]) -> tuple[Any, Any, list[Any]]:
    """The same call, in which arguments that were one object can be told apart."""
    ids = set(map(id, found))

    def view(value: Any) -> Any:
        if id(value) in ids:
            return value[:] if type(value) is list else value[...]
        return type(value)(map(view, value)) if type(value) in _SEQUENCES else value

    given, named = tuple(map(view, given)), {name: view(value) for name, value in named.items()}
    views: list[Any] = []
    _fingerprint((*given, *named.values()), [], views, [])
    return given, named, views


def _remember(
    call: Call, found: list[Any], out: Any, target: Any, lend: Lender | None
) -> Callable[..., Any] | Queued | None:
    """None unless the kernel takes just the caller's arrays, and can use each where it lies."""
    kernel, values = kernel_for(call, target).loaded, call.values
    numbers = values[-1] if call.numbers else None
    places = {id(value): place for place, value in enumerate([*found, numbers])}
    used = [*values, *([] if out is None else [out])]
    if set(map(id, used)) | {id(numbers)} != places.keys() or len(places) <= len(found):
        return None
    order = [places[id(value)] for value in used]
    if kernel.queued and arrays.is_cuda(used[0]):
        return Queued.of(kernel.queued, used, order, numbers)
    if kernel.direct is None or (repeatable := kernel.direct.repeatable(values, out)) is None:
        return None
    return launcher(kernel.direct, repeatable, found, order, numbers, lend)
