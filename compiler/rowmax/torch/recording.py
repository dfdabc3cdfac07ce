"""Mods as operands of a torch operator, which takes text, integers and tensors but no functions.

`record` calls the mods on stand-ins that only note what is done to them, which is simple enough for
TorchDynamo to follow; so the tensors that they capture become inputs of the graph. When the operator runs,
`replay` does the same to the tracer's stand-ins. The text is stored in exported programs.
"""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rowmax.errors import LoadError, TraceError
from rowmax.torch import checks
from rowmax.trace.proxy import Traced
from rowmax.trace.table import Table

Mod = Callable[..., Any]

_VERSION = 1
_ARGUMENTS = {"score_mod": 5, "mask_mod": 4}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")),
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
)


class Recording:
    """The mods of one call. Values are numbered: first a mod's arguments, then the result of each step."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self._mods = ""
        self._steps = ""
        self._count = 0

    def record(self, name: str, mod: Mod) -> None:
        self._steps, self._count = "", _ARGUMENTS[name]
        result = self._operand(mod(*[_StandIn(self, number) for number in range(self._count)]))
        self._mods += f"{name!r}: ([{self._steps}], {result}), "

    def text(self) -> str:
        return f"({_VERSION}, {{{self._mods}}})"

    def step(self, kind: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> _StandIn:
        named = "".join([f"{key!r}: {self._operand(value)}, " for key, value in kwargs.items()])
        self._steps += f"({kind!r}, {name!r}, {self._operand(tuple(args))}, {{{named}}}), "
        self._count += 1
        return _StandIn(self, self._count - 1)

    def _operand(self, value: Any) -> str:
        if isinstance(value, _StandIn):
            return f"('value', {value.number})"
        if isinstance(value, Tensor):
            checks.tensor(value, "a tensor that a mod reads")
            for number, known in enumerate(self.tensors):
                if known is value:
                    return f"('tensor', {number})"
            self.tensors.append(value)
            return f"('tensor', {len(self.tensors) - 1})"
        if value is None or isinstance(value, (bool, str)):
            return f"('plain', {value!r})"
        if isinstance(value, (int, torch.SymInt)):  # It may be a size that is not known yet.
            self.integers.append(value)  # type: ignore[arg-type]
            return f"('integer', {len(self.integers) - 1})"
        if isinstance(value, float):
            return f"('float', {value.hex()!r})"
        if isinstance(value, (tuple, list)):
            return f"('tuple', [{', '.join([self._operand(item) for item in value])}])"
        if isinstance(value, torch.dtype):
            return f"('dtype', {str(value)[len('torch.') :]!r})"
        if isinstance(value, torch.device):
            return "('plain', 'cpu')"
        raise TraceError(f"a compiled mod got a {type(value).__name__}; it may use numbers and torch tensors")


class _StandIn:
    """A number of a mod, or a tensor with some of its indices."""

    shape = ()
    ndim = 0
    device = torch.device("cpu")

    def __init__(self, recording: Recording, number: int) -> None:
        self.recording, self.number = recording, number

    @property
    def dtype(self) -> _StandIn:
        return self.recording.step("dtype", "", (self,), {})

    def __getattr__(self, name: str) -> Mod:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.recording.step("method", name, (self, *args), kwargs)

    def __getitem__(self, index: Any) -> _StandIn:
        return self.recording.step("index", "", (self, index), {})

    def __bool__(self) -> bool:
        raise TraceError("a mod cannot branch on its arguments; use torch.where, and &, | and ~")

    def __iter__(self) -> Any:
        raise TraceError("a mod cannot loop over a value that depends on its arguments")

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> _StandIn:
        kwargs, name = kwargs or {}, func.__name__
        operands = [*args, *kwargs.values(), *(args[-1] if args and isinstance(args[-1], (tuple, list)) else ())]
        recording = next(x.recording for x in operands if isinstance(x, _StandIn))
        if func is Tensor.where:
            args = (args[1], args[0], *args[2:])
        return recording.step("index" if name in ("__getitem__", "getitem") else "function", name, args, kwargs)


def _operator(name: str) -> Mod:
    return lambda self, *other: self.recording.step("method", name, (self, *other), {})


for _name in _OPERATORS:
    setattr(_StandIn, _name, _operator(_name))


def replay(text: str, tensors: Sequence[Tensor], integers: Sequence[int]) -> dict[str, Mod]:
    """The recorded mods, by their names."""
    return {name: functools.partial(_call, *mod, tensors, integers) for name, mod in _parse(text).items()}


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> dict[str, Any]:
    try:
        version, mods = ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        version = None
    if version != _VERSION or not isinstance(mods, dict) or not mods.keys() <= _ARGUMENTS.keys():
        raise LoadError("these mods were not recorded by this version of rowmax; export the program again")
    return mods


def _call(steps: Any, result: Any, tensors: Sequence[Tensor], integers: Sequence[int], *arguments: Any) -> Any:
    values = list(arguments)
    readers: dict[str, Mod] = {
        "value": values.__getitem__,
        "tensor": tensors.__getitem__,
        "integer": integers.__getitem__,
        "plain": lambda value: value,
        "float": float.fromhex,
        "dtype": lambda name: getattr(torch, name),
        "tuple": lambda items: tuple(map(read, items)),
    }

    def read(operand: tuple[str, Any]) -> Any:
        return readers[operand[0]](operand[1])

    for kind, name, operands, named in steps:
        args, kwargs = read(operands), {key: read(operand) for key, operand in named.items()}
        if kind == "index":
            values.append((Table(args[0]) if isinstance(args[0], Tensor) else args[0])[args[1]])
        elif kind == "dtype":
            values.append(args[0].dtype)
        elif kind == "function":
            values.append(Traced.__torch_function__(types.SimpleNamespace(__name__=name), (), args, kwargs))
        elif isinstance(args[0], Traced) and (name in _OPERATORS or not name.startswith("_")):
            values.append(getattr(args[0], name)(*args[1:], **kwargs))
        else:
            raise TraceError(f"{name} was applied to a part of a tensor; give it an index for each axis")
    return read(result)
