"""Sizes as polynomials over named dimensions, so that `past + seq` equals `seq + past`."""

import ast
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any
"""A Python int, or an expanded sympy expression. Equal sizes compare equal with `==`."""

Shape: TypeAlias = tuple[Size, ...]

_Broadcast = sympy.Function("broadcast", integer=True, nonnegative=True)


def normal(size: Size) -> Size:
    """The one spelling of a size."""
    if isinstance(size, sympy.Basic):
        size = size if size.is_Atom else sympy.expand(size)
        return int(size) if size.is_Integer else size
    return int(size)


def unknown() -> Size:
    """A size that equals no other."""
    return sympy.Dummy("unknown", integer=True, nonnegative=True)


def parse(dim: int | str | None) -> Size:
    """The size that a model declares. A name may be a sum or a product of other names."""
    if isinstance(dim, int):
        return dim if dim >= 0 else unknown()
    if dim is None or dim in ("", "?", "-1", "None"):
        return unknown()
    try:
        return normal(_evaluate(ast.parse(dim, mode="eval").body))
    except (SyntaxError, ValueError, RecursionError):
        return _symbol(dim)


def _symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def _evaluate(tree: ast.expr) -> Size:
    match tree:
        case ast.Name(name):
            return _symbol(name)
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate(left) + _evaluate(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _evaluate(left) * _evaluate(right)
        case ast.BinOp(left, ast.Sub(), ast.Constant(int(number))):  # 'batch-size' is a name
            return _evaluate(left) - number
    raise ValueError("not a polynomial")


def declare(size: Size) -> int | str | None:
    """A size as ONNX writes it: None unless it is a polynomial in the model's own names."""
    if isinstance(size, int):
        return size
    return str(size) if size.is_polynomial() and not size.has(sympy.Dummy) else None


def show(shape: Sequence[Size]) -> str:
    """A shape for a message."""
    return f"[{', '.join('?' if declare(size) is None else str(size) for size in shape)}]"


def product(sizes: Iterable[Size]) -> Size:
    """The number of elements."""
    return normal(math.prod(sizes))


def quotient(dividend: Size, divisor: Size) -> Size:
    """The result of a division that is known to leave no remainder."""
    if divisor == 0:
        return unknown()
    ratio = sympy.expand(sympy.sympify(dividend) / divisor)
    if not ratio.is_integer:
        ratio = sympy.cancel(ratio)
    return normal(ratio if ratio.is_integer else sympy.floor(ratio))


def at_most(left: Size, right: Size) -> bool | None:
    """Whether left <= right: True or False if that holds for all sizes, else None."""
    gap = normal(right - left)
    if isinstance(gap, int):
        return gap >= 0
    return True if gap.is_nonnegative else False if gap.is_negative else None


def minimum(left: Size, right: Size) -> Size:
    """The smaller size."""
    if at_most(left, right):
        return left
    return right if at_most(right, left) else sympy.Min(left, right)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that NumPy's broadcasting gives, in any run where it succeeds."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([_broadcast_sizes(set(column) - {1}) for column in columns]))


def _broadcast_sizes(sizes: set[Size]) -> Size:
    if len(sizes) <= 1:
        return next(iter(sizes), 1)
    if static := [size for size in sizes if isinstance(size, int)]:
        return max(static)
    parts = {part for size in sizes for part in (size.args if size.func == _Broadcast else [size])}
    parts = {part for part in parts if not _clamps(part, parts)}
    return parts.pop() if len(parts) == 1 else _Broadcast(*sorted(parts, key=sympy.default_sort_key))


def _clamps(size: Size, others: set[Size]) -> bool:
    """Whether size is min(n, limit) for another n: a table cut to the length, which never widens n."""
    return isinstance(size, sympy.Min) and any(part in others for part in size.args)
