"""The stand-in for a number that a mod is called with, and the state of one trace."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from rowmax.errors import TraceError
from rowmax.trace.expr import Expr, Kind, const
from rowmax.trace.functions import PLAIN, RANGED, Ranged
from rowmax.trace.lookup import Tables, clamped_load
from rowmax.trace.ranges import INDEX, LIMITS, StaticRanges, within
from rowmax.trace.table import Table, is_tensor

ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_CONVERSIONS = {
    **dict.fromkeys(("float", "double", "half", "bfloat16"), "float32"),
    "bool": "bool",
    "int": "int32",
    "long": "int64",
}
_FILLS = {"new_zeros": 0, "new_ones": 1, "zeros_like": 0, "ones_like": 1}
_USE_A_TABLE = "to index a NumPy array or a list, wrap it in rowmax.table(...)"


class Scope:
    """One call of a mod: turns what it computes with into expressions."""

    def __init__(self, arguments: Sequence[Expr], tables: Tables) -> None:
        self.tables = tables
        self.static = StaticRanges({x: INDEX for x in arguments if x.kind is Kind.I64 and x.op != "const"})
        self.ranged = Ranged(self.static)

    def expr(self, value: Any) -> Expr:
        if type(value) is Traced:
            if value._scope is not self:
                raise TraceError("a traced value was kept from another call; compute it from the arguments")
            return value._expr
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, bool | float):
            return const(value)
        if isinstance(value, int):
            if not within((value, value), LIMITS[Kind.I64]):
                raise TraceError(f"{value} does not fit a 64-bit integer; write it as a float")
            return const(value)
        if isinstance(value, Table) and not value.ndim:
            return self.expr(value[()])
        if is_tensor(value) and value.numel() == 1:
            return self.look_up(value, (0,) * value.ndim)._expr
        if isinstance(value, Table | np.ndarray) or is_tensor(value):
            if (element := self.tables.whole(value)) is not None:
                return element
            raise TraceError(
                f"an array of shape {tuple(value.shape)} is used as a number; give it an index for each axis "
                f"({_USE_A_TABLE})"
            )
        raise TraceError(f"expected a number or a traced value, but got {type(value).__name__}")

    def look_up(self, source: Any, indices: tuple[Any, ...]) -> Traced:
        exprs = [self.expr(index) for index in indices or (0,)]
        for index in exprs:
            if index.kind is not Kind.I64:
                raise TraceError(f"an index is a {index.kind.value}; convert it with .astype(int) or .long()")
        return Traced(clamped_load(self.tables.slot(source), exprs, self.static), self)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
        """Apply the function that NumPy or torch calls `name`."""
        if name in _FILLS or name in ("new_full", "full_like", "new_tensor"):
            return self._fill(name, *args, **kwargs)
        function = PLAIN.get(name) or RANGED.get(name)
        if function is None:
            raise TraceError(
                f"{name} cannot be traced; build it from the supported functions, or compute it beforehand "
                "and look it up in a rowmax.table(...)"
            )
        operands: list[Any] = [self.ranged] if name in RANGED else []
        operands += map(self._operand, args)
        options = {key: self._operand(value) for key, value in kwargs.items()}
        try:
            return Traced(function(*operands, **options), self)
        except (TypeError, AttributeError) as error:
            if isinstance(error, TraceError):
                raise
            got = ", ".join([*(type(x).__name__ for x in args), *(f"{key}=..." for key in kwargs)])
            takes = ", ".join(x for x in inspect.signature(function).parameters if x != "self")
            raise TraceError(f"{name} got ({got}); when traced it takes ({takes})") from None

    def _operand(self, value: Any) -> Any:
        return value if value is None or isinstance(value, str) else self.expr(value)

    def _fill(self, name: str, like: Any, *args: Any, dtype: Any = None, **options: Any) -> Traced:
        if name not in ("zeros_like", "ones_like", "full_like", "new_tensor"):
            size, *rest = args or (options.get("size"),)
            if size not in ((), [], 1, (1,), [1]):
                raise TraceError(f"{name} got the size {size}; a mod computes single numbers, of size ()")
            args = tuple(rest)
        value = _FILLS.get(name, args[0] if args else options.get("fill_value", options.get("data")))
        return self.convert(value, self.expr(like).kind.value if dtype is None else dtype)

    def convert(self, value: Any, dtype: Any) -> Traced:
        name = str(dtype).removeprefix("torch.") if _is_torch_dtype(dtype) else np.dtype(dtype).name
        if not name.startswith(("bool", "int", "uint", "float", "bfloat")):
            raise TraceError(f"cannot convert to {name}; a mod computes with booleans, integers and floats")
        return Traced(self.ranged.convert(self.expr(value), name), self)


def _is_torch_dtype(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].dtype)


class Traced:
    """A number that is known only in the kernel. It passes for a 0-d NumPy array and for a 0-d tensor."""

    __slots__ = ("_expr", "_scope")
    __hash__ = None  # type: ignore[assignment]

    shape = ()
    ndim = 0
    device = "cpu"

    def __init__(self, expr: Expr, scope: Scope) -> None:
        self._expr, self._scope = expr, scope

    def __repr__(self) -> str:
        return f"Traced({self._expr})"

    @property
    def dtype(self) -> Any:
        """Spelled for torch once that is imported, since its functions take no other."""
        name = self._expr.kind.value
        return getattr(sys.modules["torch"], name) if "torch" in sys.modules else np.dtype(name)

    def astype(self, dtype: Any) -> Traced:
        return self._scope.convert(self, dtype)

    type = astype

    def to(self, *args: Any, **kwargs: Any) -> Traced:
        for target in (*args, kwargs.get("dtype")):
            dtype = getattr(target, "dtype", target)
            if _is_torch_dtype(dtype) or dtype in (bool, int, float):
                return self.astype(dtype)
        return self

    type_as = to

    def where(self, condition: Any, other: Any) -> Traced:
        return self._scope.call("where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name in _CONVERSIONS:
            return lambda: self.astype(_CONVERSIONS[name])
        if name in PLAIN or name in RANGED or name.startswith("new_"):
            return lambda *args, **kwargs: self._scope.call(name, (self, *args), kwargs)
        raise AttributeError(f"a Traced value has no `{name}`")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc is np.divmod:
            return _divmod(self._scope, *inputs)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._scope.call(name, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Traced:
        if func in (np.min, np.max):
            raise TraceError(
                f"np.{func.__name__} reduces an array; for two numbers, use np.{func.__name__}imum"
            )
        return self._scope.call(func.__name__, args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__getitem__":
            return Table(args[0])[args[1]]
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        scope = next((x._scope for x in (*args, *kwargs.values()) if isinstance(x, Traced)), None)
        if scope is None:
            raise TraceError(f"{name} takes a sequence, but a mod computes single numbers; use `where`")
        if func is sys.modules["torch"].Tensor.where and len(args) > 1:
            args = (args[1], args[0], *args[2:])
        if name.startswith("__"):
            name = name.strip("_")
            if name.startswith("i") and name[1:] in ARITHMETIC:
                name = name[1:]
        return scope.call(name.removeprefix("special_"), args, kwargs)

    def __divmod__(self, other: Any) -> tuple[Traced, Traced]:
        return _divmod(self._scope, self, other)

    def __rdivmod__(self, other: Any) -> tuple[Traced, Traced]:
        return _divmod(self._scope, other, self)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a traced value is neither true nor false until the kernel runs. For `if`, use "
            "np.where(condition, a, b) or torch.where; for and, or, not and a < x < b, use &, | and ~; "
            "for min and max, use np.minimum and np.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value is not a Python number. For a function of `math`, use NumPy's or torch's, such "
            "as np.exp; for float(x), use x.astype(float)"
        )

    def __index__(self) -> NoReturn:
        raise TraceError(f"a traced value is not a Python int; {_USE_A_TABLE}; for int(x), use x.astype(int)")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TraceError(f"a traced value is not an array; {_USE_A_TABLE}; to convert it, use .astype(...)")


def _divmod(scope: Scope, a: Any, b: Any) -> tuple[Traced, Traced]:
    quotient, rest = scope.ranged.divmod(scope.expr(a), scope.expr(b))
    return Traced(quotient, scope), Traced(rest, scope)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Traced, *other: Any) -> Traced:
        return self._scope.call(name, (*other, self) if reflected else (self, *other), {})

    return method


for _name in (*ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _operator(_name))
for _name in ARITHMETIC:
    setattr(Traced, f"__r{_name}__", _operator(_name, reflected=True))
