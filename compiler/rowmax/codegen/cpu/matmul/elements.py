"""Elementwise work beside a matrix product: expressions evaluated a vector at a time along one index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rowmax.codegen.cpu import functions
from rowmax.codegen.cpu.matmul.products import Span
from rowmax.codegen.emitter import KernelEmitter, Memory, address
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr, Kind
from rowmax.expr.variables import ROW
from rowmax.ir.control import each
from rowmax.ir.launch import Buffer
from rowmax.ir.memory import Pointer, stack
from rowmax.ir.value import Integer, Value, as_value, integers, maximum, minimum

PLACE = ex.var("place")
"""A row's number within its block."""

_FIRST = ex.var("first")
"""The index that runs along the lanes, in lane 0."""


@dataclass(frozen=True)
class Formula:
    """An expression whose loads are by address, for vectors along the index `along`."""

    expr: Expr
    along: Expr

    @property
    def is_dense(self) -> bool:
        """Whether this is just an element, and the next one along lies beside it."""
        return self.expr.op == "load" and isinstance(self.expr.value, Memory) and self.expr.value.is_dense


class Point(KernelEmitter):
    """The values of formulas at one place: scalars, or vectors of `lanes`."""

    def __init__(self, bindings: Mapping[Expr, Value], lanes: int = 0) -> None:
        super().__init__({}, bindings)
        self.lanes = lanes

    def lower(self, root: Expr) -> Expr:
        """A formula's loads are by address already."""
        return root

    def value(self, formula: Formula) -> Value:
        return self(formula.expr).splat(self.lanes)

    def place_of(self, element: Formula) -> Pointer:
        return Pointer.at(self(element.expr.args[0]), element.expr.value.dtype)

    def prefetch(self, formula: Formula) -> None:
        """Ask for the lines that `formula` reads densely."""
        for expr in ex.walk(formula.expr):
            if Formula(expr, formula.along).is_dense:
                Pointer.at(self(expr.args[0]), "int8").prefetch()

    def load(self, source: Memory | Pointer, where: Value) -> Value:
        if isinstance(source, Pointer):
            return (source + where).load()
        if source.is_dense and not where.lanes:
            return self.pointer(where, source.dtype).load(self.lanes)
        return super().load(source, where)

    def build(self, expr: Expr, args: list[Value]) -> Value:
        if expr.op in functions.FUNCTIONS:
            return functions.FUNCTIONS[expr.op](args[0])
        if expr.op in ("min", "max") and expr.kind is Kind.F32:
            # Beside a number, the one-instruction form passes NaN on too.
            for bound, (limit, other) in zip(expr.args, (args, args[::-1]), strict=True):
                if bound.op == "const" and bound.value == bound.value:
                    return (minimum if expr.op == "min" else maximum)(limit, other)
        return super().build(expr, args)


class Elements:
    """The formulas of one workgroup, which has at most `capacity` rows.

    Make it and its formulas before any loop.
    """

    def __init__(self, rows: Span, capacity: int, lanes: int) -> None:
        self._first, self.count, self.capacity, self.lanes = rows.start, rows.count, capacity, lanes
        self._buffers: dict[Value, Buffer] = {}
        self._tables: dict[Expr, Expr] = {}

    def formula(self, root: Expr, along: Expr) -> Formula:
        """Prepare `root`. What depends on no index but ROW is computed here, once for each row."""
        lowered = ex.rewrite(root, lambda expr: self._by_address(expr, along))
        nodes = list(ex.walk(lowered))
        parts = [arg for expr in nodes if not _is_per_row(expr) or expr is lowered for arg in expr.args]
        tables = {part: self._table(part) for part in parts if _is_per_row(part)}
        return Formula(ex.substitute(lowered, {**tables, ROW: PLACE + ex.var(self._first)}), along)

    def at(self, bindings: Mapping[Expr, Value], along: Expr, index: Integer, lanes: int = 0) -> Point:
        """The point where `along` is `index` and on. Bind PLACE to choose a row."""
        index = as_value(index)
        indices = index + integers(range(lanes), "int64") if lanes else index
        return Point({**bindings, _FIRST: index, along: indices}, lanes)

    def spans(
        self, count: Integer, *, vectors: bool = True, lanes: int = 0, together: int = 1
    ) -> Iterator[tuple[Integer, int]]:
        """Loops over [0, count) that give (offset, lanes): vectors, and then scalars, which have 0 lanes.

        The first vectors are `together` times as long, so that their parts do not wait for each other.
        """
        lanes = lanes or self.lanes
        start: Integer = 0
        whole = count - count % lanes if vectors else 0
        if vectors and together > 1:
            start = count - count % (together * lanes)
            yield from ((offset, together * lanes) for offset in each(0, start, together * lanes))
        if isinstance(start, int) and isinstance(whole, int) and whole - start <= 4 * lanes:
            yield from ((offset, lanes) for offset in range(start, whole, lanes))
        else:
            yield from ((offset, lanes) for offset in each(start, whole, lanes))
        yield from ((offset, 0) for offset in each(whole, count))

    def _by_address(self, expr: Expr, along: Expr) -> Expr:
        if expr.op != "load" or isinstance(expr.value, Pointer):
            return expr
        if expr.value not in self._buffers:
            self._buffers[expr.value] = Buffer.of(expr.value)
        buffer, indices = self._buffers[expr.value], list(expr.args)
        is_dense = indices[-1:] == [along] and not any(ex.depends(index, along) for index in indices[:-1])
        if is_dense:
            indices[-1] = _FIRST
        where = address(buffer, indices, lambda term: bool(_indices(term) - {ROW.value}))
        return ex.load(Memory(buffer.dtype, is_dense), where)

    def _table(self, part: Expr) -> Expr:
        if part is ROW:
            return PLACE + ex.var(self._first)
        if part not in self._tables:
            table = stack(part.kind.value, self.capacity)
            for place in each(0, self.count):
                (table + place).store(Point({ROW: self._first + place})(part))
            self._tables[part] = ex.node("load", part.kind, (PLACE,), table)
        return self._tables[part]


def _indices(expr: Expr) -> set[object]:
    """The variables that are not values of the program, and so vary within a workgroup."""
    return {name for name in expr.variables if not isinstance(name, Value)}


def _is_per_row(expr: Expr) -> bool:
    return _indices(expr) == {ROW.value}
