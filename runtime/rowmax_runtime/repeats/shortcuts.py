"""Knowing a recent call again. Comparing with one call takes a fraction of the time to look any call up."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rowmax_runtime.repeats.writing import Function

SCALARS = frozenset({type(None), bool, int, float, str})
Shortcut = Callable[[tuple[Any, ...], Mapping[str, Any]], Any]
"""Of the arguments by position and by name, the results or `MISS`."""

_CALLS_PER_SHORTCUT = 32
"""Making one takes as long as several calls. More kinds of call than are kept must not pay that each time."""

# A layer makes few kinds of call to one function, and each shortcut that is tried in vain costs time.
_MOST_RECENT = 3
_INTEGER = frozenset({int})


class Recent:
    """The shortcuts of one function, newest first."""

    every: ClassVar[weakref.WeakSet[Recent]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.clear()
        self.every.add(self)

    def clear(self) -> None:
        self.shortcuts: dict[Shortcut, object] = {}
        """With where each leads. It is replaced and never changed, since other threads go through it."""
        self._calls = functools.lru_cache(maxsize=512)(lambda kind: itertools.count())

    def is_due(self, kind: Hashable) -> bool:
        """Count a call that no shortcut took. True for the second of its kind, and then now and again."""
        return next(self._calls(kind)) % _CALLS_PER_SHORTCUT == 1

    def add(self, given: Sequence[Any], named: Mapping[str, Any], then: Callable[..., Any]) -> None:
        """Send calls like this one to `then`, which takes their arrays and their lists in order."""
        if (shortcut := _shortcut(given, named, then)) is not None:
            others = [pair for pair in self.shortcuts.items() if pair[1] is not then]
            self.shortcuts = dict([(shortcut, then), *others[: _MOST_RECENT - 1]])


def is_array(value: Any) -> bool:
    """Whether a shortcut can tell a value by its layout, and its elements lie in host memory as they are."""
    kind, torch = type(value), sys.modules.get("torch")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return value.is_cpu and not value.is_neg() and _has_guards()
    return kind is np.ndarray or (kind is list and _INTEGER.issuperset(map(type, value)))


def is_holder(kind: type) -> bool:
    """Whether it is a class of ours that holds arrays, as a traced mod holds its tables.

    Its `_rowmax_arrays()` are those, and its `_rowmax_options()` are all else that a call depends on.
    """
    return hasattr(kind, "_rowmax_arrays")


def _shortcut(given: Sequence[Any], named: Mapping[str, Any], then: Callable[..., Any]) -> Shortcut | None:
    function, found = Function("given", "named"), dict[str, Any]()
    function.miss_if(f"len(named) != {len(named)}")
    if not _compare_items(function, "given", given, found):
        return None
    for number, (key, value) in enumerate(named.items()):
        function.line(f"named{number} = named.get({function.name(key)}, MISS)")
        if not _compare(function, f"named{number}", value, found):
            return None
    if tensors := {x: value for x, value in found.items() if type(value) not in (np.ndarray, list)}:
        _compare_tensors(function, tensors)
    function.line(f"return {function.name(then)}({', '.join(found)})")
    return function.made()


def _compare_items(function: Function, x: str, values: Sequence[Any], found: dict[str, Any]) -> bool:
    items = [f"{x}_{number}" for number in range(len(values))]
    function.miss_if(f"len({x}) != {len(values)}")
    function.line(f"[{', '.join(items)}] = {x}")
    return all(_compare(function, *pair, found) for pair in zip(items, values, strict=True))


def _compare(function: Function, x: str, value: Any, found: dict[str, Any]) -> bool:
    """Write the test that `x` is like `value`, and add its arrays to `found`. False if there is no such test.

    Tensors are only added, since one test serves them all.
    """
    name, miss_if, kind = function.name, function.miss_if, type(value)
    if value is None or kind is bool:
        miss_if(f"{x} is not {name(value)}")
    elif kind in SCALARS:
        miss_if(f"type({x}) is not {name(kind)} or {x} != {name(value)}")
    elif kind is tuple and SCALARS.issuperset(kinds := tuple(map(type, value))):
        miss_if(f"type({x}) is not tuple or tuple(map(type, {x})) != {name(kinds)} or {x} != {name(value)}")
    elif is_array(value):
        found[x] = value
        if kind is list:
            miss_if(f"type({x}) is not list or len({x}) != {name(len(value))}")
            miss_if(f"not {name(_INTEGER.issuperset)}(map(type, {x}))")
        elif kind is np.ndarray:
            miss_if(f"type({x}) is not {name(kind)} or {x}.shape != {name(value.shape)}")
            miss_if(f"{x}.strides != {name(value.strides)} or {x}.dtype != {name(value.dtype)}")
    elif kind in (list, tuple):
        miss_if(f"type({x}) is not {name(kind)}")
        return _compare_items(function, x, value, found)
    elif is_holder(kind):
        miss_if(f"type({x}) is not {name(kind)} or {x}._rowmax_options() != {name(value._rowmax_options())}")
        function.line(f"{x} = {x}._rowmax_arrays()")
        return _compare_items(function, x, value._rowmax_arrays(), found)
    else:
        return False
    return True


def _compare_tensors(function: Function, tensors: Mapping[str, Any]) -> None:
    torch, name = sys.modules["torch"], function.name
    # A guard of several tensors refuses any that are one object.
    are_distinct = len(set(map(id, tensors.values()))) == len(tensors)
    for group in [list(tensors)] if are_distinct else [[x] for x in tensors]:
        function.miss_if(f"not {name(_guard(*(tensors[x] for x in group)))}({', '.join(group)})")
    function.miss_if(f"{name(torch.autograd.forward_ad)}._current_level >= 0")
    function.miss_if(f"{name(torch._C._are_functorch_transforms_active)}()")
    if any(tensor.requires_grad for tensor in tensors.values()):
        function.miss_if(f"{name(torch.is_grad_enabled)}()")
    if torch.is_autocast_enabled("cpu"):
        function.miss_if(
            f"{name(torch.get_autocast_dtype)}('cpu') != {name(torch.get_autocast_dtype('cpu'))}"
        )


def _guard(*tensors: Any) -> Callable[..., bool]:
    """TorchDynamo's test that tensors are like these, in one call where their attributes take six each.

    It compares their classes, types, devices, shapes, strides and `requires_grad`, and the dispatch keys that
    an op would meet. Those tell of lazy negation and of autocast.
    """
    guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    )
    return guards.check  # type: ignore[no-any-return]


@functools.cache
def _has_guards() -> bool:
    """They are not public, so they are used only if they are seen to notice each difference."""
    torch = sys.modules["torch"]
    was_autocast = torch.is_autocast_enabled("cpu")
    try:
        x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
        is_like, twin = _guard(x.detach()), x.detach()
        others = [x[:1], x.mT, x.int(), x._neg_view(), x.to("meta"), x.clone().requires_grad_(), None]
        if not is_like(twin) or any(map(is_like, others)):
            return False
        torch.set_autocast_enabled("cpu", not was_autocast)
        return not is_like(twin)
    except (AttributeError, RuntimeError, TypeError):
        return False
    finally:
        torch.set_autocast_enabled("cpu", was_autocast)
