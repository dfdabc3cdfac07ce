"""SSA values with operators. A scalar or a Python number beside a vector is repeated across its lanes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from iree.compiler import ir

from rowmax.ir.attributes import Syntax, dense_array, encode, number, segments
from rowmax.ir.types import BOOL, F32, I64, Type, itemsize, vector

Number: TypeAlias = "Value | bool | int | float"
Integer: TypeAlias = "Value | int"

_INTEGER_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3}
_FLOAT_PREDICATES = {"eq": 1, "lt": 4, "le": 5, "ne": 13}


class Value:
    """A scalar, vector or tensor. Integers are signed; `//` and `%` need operands of 0 or more."""

    __slots__ = ("raw", "type")

    def __init__(self, raw: Any, type: Type | None = None) -> None:
        self.raw = raw
        self.type = type or Type.parse(str(raw.type))

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while compiling; use select, when or branch")

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return (self.type.shape[0] or 0) if self.type.container == "vector" else 0

    def __add__(self, other: Number) -> Value:
        return self if _is(other, 0) and not self.type.is_float else _arithmetic("add", self, other)

    def __radd__(self, other: Number) -> Value:
        return self + other

    def __sub__(self, other: Number) -> Value:
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return self if _is(other, 1) else _arithmetic("mul", self, other)

    def __rmul__(self, other: Number) -> Value:
        return self * other

    def __truediv__(self, other: Number) -> Value:
        return elementwise("arith.divf", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return elementwise("arith.divf", other, self)

    def __floordiv__(self, other: Integer) -> Value:
        return self if _is(other, 1) else elementwise("arith.divui", self, other)

    def __rfloordiv__(self, other: int) -> Value:
        return elementwise("arith.divui", other, self)

    def __mod__(self, other: Integer) -> Value:
        return elementwise("arith.remui", self, other)

    def __neg__(self) -> Value:
        return elementwise("arith.negf", self) if self.type.is_float else 0 - self

    def __and__(self, other: Integer) -> Value:
        return elementwise("arith.andi", self, other)

    def __or__(self, other: Integer) -> Value:
        return elementwise("arith.ori", self, other)

    def __xor__(self, other: Integer) -> Value:
        return elementwise("arith.xori", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Integer) -> Value:
        return elementwise("arith.shli", self, other)

    def __rshift__(self, other: Integer) -> Value:
        return elementwise("arith.shrsi", self, other)

    def __lt__(self, other: Number) -> Value:
        return compare("lt", self, other)

    def __le__(self, other: Number) -> Value:
        return compare("le", self, other)

    def __gt__(self, other: Number) -> Value:
        return compare("lt", other, self)

    def __ge__(self, other: Number) -> Value:
        return compare("le", other, self)

    def eq(self, other: Number) -> Value:
        return compare("eq", self, other)

    def ne(self, other: Number) -> Value:
        return compare("ne", self, other)

    def __getitem__(self, lane: int) -> Value:
        return emit("vector.extract", [self], Type(self.dtype), {"static_position": dense_array([lane])})

    def to(self, dtype: str, *, signed: bool = True) -> Value:
        """Convert the elements. Floats must be in an integer type's range."""
        if dtype == self.dtype:
            return self
        result = self.type.of(dtype)
        sign = "si" if signed and self.dtype != "bool" else "ui"
        if dtype == "bool":
            return self.ne(0)
        if "index" in (dtype, self.dtype):
            name = "index_cast"
        elif self.type.is_float != result.is_float:
            name = f"fpto{sign}" if self.type.is_float else f"{sign}tofp"
        elif self.dtype == "bool" or itemsize(dtype) > itemsize(self.dtype):
            name = "extf" if result.is_float else f"ext{sign}"
        else:
            name = "truncf" if result.is_float else "trunci"
        return emit(f"arith.{name}", [self], result)

    def bitcast(self, dtype: str) -> Value:
        """The same bits as other elements. A vector's lanes change with their size."""
        if itemsize(dtype) == itemsize(self.dtype):
            return self if dtype == self.dtype else emit("arith.bitcast", [self], self.type.of(dtype))
        lanes = self.lanes * itemsize(self.dtype) // itemsize(dtype)
        return emit("vector.bitcast", [self], vector(dtype, lanes))

    def splat(self, lanes: int) -> Value:
        return self if self.lanes == lanes else emit("vector.broadcast", [self], vector(self.dtype, lanes))


def emit(
    name: str, operands: Sequence[Value], result: Type, attributes: Mapping[str, object] | None = None
) -> Value:
    """Make an op that has one result and no region."""
    encoded = {key: encode(value) for key, value in attributes.items()} if attributes else None
    op = ir.Operation.create(name, [ir.Type.parse(str(result))], [v.raw for v in operands], encoded)
    return Value(op.result, result)


def constant(value: float, type: Type) -> Value:
    return emit("arith.constant", [], type, {"value": number(value, type)})


def as_value(value: Number) -> Value:
    """Python's bool, int and float become i1, i64 and f32."""
    if isinstance(value, Value):
        return value
    return constant(value, BOOL if isinstance(value, bool) else I64 if isinstance(value, int) else F32)


def alike(*operands: Number, lanes: int = 0) -> list[Value]:
    """The operands as values of one type."""
    values = [x for x in operands if isinstance(x, Value)] or [as_value(operands[0])]
    if any(value.dtype != values[0].dtype for value in values):
        raise TypeError(f"operands differ in type: {', '.join(str(value.type) for value in values)}")
    lanes = max(lanes, *(value.lanes for value in values))
    type = vector(values[0].dtype, lanes)
    return [x.splat(lanes) if isinstance(x, Value) else constant(x, type) for x in operands]


def elementwise(name: str, *operands: Number) -> Value:
    """An op whose operands and result share a type, such as `math.tanh`."""
    values = alike(*operands)
    return emit(name, values, values[0].type)


def compare(predicate: str, a: Number, b: Number) -> Value:
    x, y = alike(a, b)
    name, codes = ("cmpf", _FLOAT_PREDICATES) if x.type.is_float else ("cmpi", _INTEGER_PREDICATES)
    return emit(f"arith.{name}", [x, y], x.type.of("bool"), {"predicate": codes[predicate]})


def select(condition: Value, then: Number, otherwise: Number) -> Value:
    a, b = alike(then, otherwise, lanes=condition.lanes)
    return emit("arith.select", [condition, a, b], a.type)


def maximum(a: Number, b: Number) -> Value:
    """For floats, `b` if either is NaN: the form that is one instruction on x86."""
    x, y = alike(a, b)
    return select(x > y, x, y) if x.type.is_float else elementwise("arith.maxsi", x, y)


def minimum(a: Number, b: Number) -> Value:
    """For floats, `b` if either is NaN."""
    x, y = alike(a, b)
    return select(x < y, x, y) if x.type.is_float else elementwise("arith.minsi", x, y)


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, fused where the target can."""
    return elementwise("llvm.intr.fmuladd", a, b, c)


def ceil_div(a: Value, b: Integer) -> Value:
    return (a + (b - 1)) // b


def integers(values: Sequence[int], dtype: str = "int32") -> Value:
    """A constant vector."""
    type = vector(dtype, len(values))
    return emit("arith.constant", [], type, {"value": Syntax(f"dense<{list(values)}> : {type}")})


def from_lanes(elements: Sequence[Value]) -> Value:
    return emit("vector.from_elements", elements, vector(elements[0].dtype, len(elements)))


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes of `a` followed by `b`, by position."""
    return emit("vector.shuffle", [a, b], vector(a.dtype, len(picks)), {"mask": dense_array(picks)})


def intrinsic(name: str, operands: Sequence[Value], result: Type | None = None) -> Value | None:
    """Call an LLVM intrinsic."""
    attributes = {
        "intrin": name,
        "op_bundle_sizes": dense_array([], "i32"),
        **segments(len(operands), 0),
    }
    if result is not None:
        return emit("llvm.call_intrinsic", operands, result, attributes)
    encoded = {key: encode(value) for key, value in attributes.items()}
    ir.Operation.create("llvm.call_intrinsic", [], [operand.raw for operand in operands], encoded)
    return None


def _is(operand: Number, number: int) -> bool:
    return not isinstance(operand, Value) and operand == number


def _arithmetic(name: str, a: Number, b: Number) -> Value:
    x, y = alike(a, b)
    return emit(f"arith.{name}{'f' if x.type.is_float else 'i'}", [x, y], x.type)
