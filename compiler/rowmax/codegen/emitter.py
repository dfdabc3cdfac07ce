"""Expressions inside a kernel, where tensors are addresses and indices are as narrow as they can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rowmax.codegen import elementary
from rowmax.ir.emit import SCANS, Emitter
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import Pointer, gather
from rowmax.ir.types import itemsize
from rowmax.ir.value import Value
from rowmax.trace import expr as ex
from rowmax.trace.expr import Expr, Kind
from rowmax.trace.narrow import narrow
from rowmax.trace.ranges import StaticRanges
from rowmax.trace.variables import COLUMN, KEY, ROW, START

_NARROW = {index: ex.var((index.value, 32), Kind.I32) for index in (ROW, KEY, COLUMN, START)}
_KNOWN = dict.fromkeys([*_NARROW, *_NARROW.values()], (0, ex.MAX_EXTENT))


@dataclass(frozen=True)
class Memory:
    """The source of a load whose one index is an address. If it is dense, the other lanes follow that."""

    dtype: str
    is_dense: bool = False


def _by_key_then_row(term: Expr) -> int:
    by_key, by_row = (ex.depends(term, index, _NARROW[index]) for index in (KEY, ROW))
    return 2 * by_key + by_row


def address(
    buffer: Buffer, indices: Sequence[Expr], varies: Callable[[Expr], int] = _by_key_then_row
) -> Expr:
    """The address of an element, summed so that what `varies` least comes first and can be hoisted."""
    strides = [*map(ex.var, buffer.strides), ex.const(itemsize(buffer.dtype))]
    terms = [ex.cast(index, Kind.I64) * stride for index, stride in zip(indices, strides, strict=False)]
    return sum(sorted(terms, key=varies), start=ex.var(buffer.address))


class KernelEmitter(Emitter):
    """Bind ROW, KEY, COLUMN and START to integers of any width, scalars or vectors.

    A back end supplies `scan`, and may override `build` and `pointer`.
    """

    def __init__(self, buffers: Mapping[Value, Buffer]) -> None:
        super().__init__()
        self.buffers = buffers
        self._lowered: dict[Expr, Expr] = {}
        self._ranges = StaticRanges(_KNOWN)

    def child(self, bindings: Mapping[Expr, Value] | None = None) -> Self:
        pairs = (bindings or {}).items()
        return super().child({_NARROW.get(e, e): v.to("int32") if e in _NARROW else v for e, v in pairs})

    def __call__(self, root: Expr) -> Value:
        return super().__call__(self._lower(root))

    def hoist(self, roots: Iterable[Expr], varying: Iterable[Expr]) -> None:
        """Emit here every part of `roots` that depends on none of the `varying` variables."""
        names = {_NARROW.get(variable, variable).value for variable in varying}
        for expr in ex.walk(*map(self._lower, roots)):
            if names.isdisjoint(expr.variables) and expr.op != "const":
                super().__call__(expr)

    def pointer(self, address: Value, dtype: str) -> Pointer:
        return Pointer.at(address, dtype)

    def scan(self, op: str, buffer: Buffer, first: Sequence[Value], last: Sequence[Value]) -> Value:
        """The "least" or "most" element of a box, as `Pointer.load` would give it. NaN if any is."""
        raise NotImplementedError

    def build(self, expr: Expr, args: list[Value]) -> Value:
        if expr.op == "load":
            (where,), dtype = args, expr.value.dtype
            return (gather(where, dtype) if where.lanes else self.pointer(where, dtype).load()).to(
                expr.kind.value
            )
        if expr.op in SCANS:
            corners = [arg.to("int64") for arg in args]
            first, last = corners[: len(args) // 2], corners[len(args) // 2 :]
            return self.scan(expr.op, self.buffers[expr.value], first, last).to(expr.kind.value)
        if expr.op in ("floordiv", "mod") and all(self._ranges[arg][0] >= 0 for arg in expr.args):
            return args[0] // args[1] if expr.op == "floordiv" else args[0] % args[1]
        if expr.op in elementary.FUNCTIONS:
            return elementary.FUNCTIONS[expr.op](*args)
        return super().build(expr, args)

    def _lower(self, root: Expr) -> Expr:
        def by_address(expr: Expr) -> Expr:
            if expr.op != "load" or isinstance(expr.value, Memory):
                return expr
            return ex.load(Memory(expr.value.dtype), address(self.buffers[expr.value], expr.args))

        if root not in self._lowered:
            wide = {index: ex.cast(variable, Kind.I64) for index, variable in _NARROW.items()}
            self._lowered[root] = ex.rewrite(ex.substitute(narrow(root, _KNOWN), wide), by_address)
        return self._lowered[root]
