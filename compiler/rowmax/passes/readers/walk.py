"""Reading a tile's walk from the tiled IR, as the back ends take it."""

from __future__ import annotations

from rowmax.codegen.emitter import address
from rowmax.codegen.matrix import Matrix
from rowmax.codegen.steps import Crossed, GradientStep, PointwiseStep, Scatter, SoftmaxStep
from rowmax.codegen.walk import Product, Store, Walk
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import (
    ACC,
    ACCS,
    COLUMN,
    HEAD,
    KEY,
    PEAK,
    PRODUCTS,
    ROW,
    START,
    TOTAL,
    WEIGHT,
    other_axis,
)
from rowmax.ir import tiles
from rowmax.ir.attention import NO_SOFTMAX, ONLINE_ATTENTION, read_region
from rowmax.ir.core import Op, position, producer
from rowmax.ir.launch import Buffer
from rowmax.ir.read import Reader
from rowmax.ir.value import Value
from rowmax.schedule import Tiling

STEPS = (ONLINE_ATTENTION, tiles.POINTWISE, tiles.GRADIENT)
_MISPLACED = "is not in a key loop as --rowmax-tile writes it"


class _Buffers(dict[Value, Buffer]):
    """Each tensor's address and strides, found at the start of the kernel."""

    def __init__(self, launch: Op) -> None:
        self._first = launch.body.ops[0]

    def __missing__(self, tensor: Value) -> Buffer:
        with self._first.before():
            self[tensor] = Buffer.of(tensor)
        return self[tensor]


class WalkReader:
    """For the one step of a launch."""

    def __init__(self, launch: Op, step: Op) -> None:
        self._launch, self._step = launch, step
        self._guard = step.parent if step.parent and step.parent.name == "scf.if" else None
        loop = (self._guard or step).parent
        if not (loop and loop.name == "scf.for"):
            raise step.error(_MISPLACED)
        self.loop, self.buffers, self._read = loop, _Buffers(launch), Reader(boundary=launch)
        self._outer = KEY if launch.get("outer") == KEY.value else ROW
        self._inner = other_axis(self._outer)
        self._read.bind(loop.body.arguments[0], START)
        self._heads = loop.parent if loop.parent and loop.parent.get(tiles.HEADS) else None
        if self._heads:
            self._read.bind(self._heads.body.arguments[0], HEAD)
        for op in launch.find():  # In order, so that a long chain needs no deep recursion.
            if (
                op.parent in (loop, self._guard, loop.parent)
                and len(op.results) == 1
                and not op.result.type.container
            ):
                self._read(op.result)
        self._stores = {
            op: op.parent if op.parent != loop.parent else None for op in launch.find(tiles.STORE, tiles.ADD)
        }
        """Each with the `scf.if` that it is in, if any."""
        stores = dict.fromkeys(condition or store for store, condition in self._stores.items())
        self.ops = [self._heads] if self._heads else [loop, *stores]
        """Those that the walk stands for, in order."""

    def walk(self) -> Walk:
        read, operands, is_softmax = self._read, self._step.operands, self._step.name == ONLINE_ATTENTION
        mask = self._made_by(operands[4 if is_softmax else 0], tiles.MASK)
        keep, bias, *outline = read.region(mask, [ROW, KEY])
        step: SoftmaxStep | PointwiseStep
        if is_softmax:
            q, k, v, scale = operands[:4]
            factors, values, state = [[q, k, scale]], [v], [ACC, PEAK, TOTAL]
            first = read(self._made_by(q, tiles.LOAD).operands[1])
            score, retained = read_region(read, self._step, [ROW - first, COLUMN, KEY - START, COLUMN])
            normalizes = not self._step.get(NO_SOFTMAX)
            step = SoftmaxStep(score=score, keep=keep, bias=bias, retained=retained, normalizes=normalizes)
        else:
            factors = [self._made_by(product, tiles.PRODUCT).operands for product in operands[1:]]
            values = [op.operands[2] for op in self.loop.find(tiles.ACCUMULATE) if len(op.operands) == 3]
            step, state = self._pointwise(keep, bias), [*ACCS[: len(values)], TOTAL]
        _, first_index, count = self._made_by(factors[0][0], tiles.LOAD).operands
        return Walk(
            name=self._launch.get("name"),
            tiling=Tiling(**self._launch.get("tiling")),
            workgroup=read(self._launch.body.arguments[0]),
            outer=self._outer,
            first=read(first_index),
            count=read(count),
            start=read(self.loop.operands[0]),
            end=read(self.loop.operands[1]),
            is_live=read(self._guard.operands[0]) if self._guard else ex.const(True),
            is_partial=read(mask.operands[0]),
            may_keep=outline[0] if outline else ex.const(True),
            products=tuple(
                Product(self._loaded(held, self._outer), self._loaded(streamed, self._inner), read(scale))
                for held, streamed, scale in factors
            ),
            step=step,
            values=tuple(self._loaded(tile, self._inner) for tile in values),
            stores=tuple(self._stored(op, condition, state) for op, condition in self._stores.items()),
            heads=(read(self._heads.operands[0]), read(self._heads.operands[1])) if self._heads else None,
        )

    def _pointwise(self, keep: Expr, bias: Expr) -> PointwiseStep:
        read, step = self._read, self._step
        yielded = read.region(step, [ROW, KEY, WEIGHT, *PRODUCTS])

        def term(tile: Value) -> Expr:
            self._made_by(tile, step.name)
            return yielded[position(tile) - len(step.results)]

        def crossed(op: Op) -> Crossed:
            held, (start,) = self._loaded(op.operands[1], self._outer), read.region(op, [self._inner])
            return Crossed(term(op.operands[0]), held, Matrix("float32", held.columns, start, None))

        sums = [op.operands[1:] for op in self.loop.find(tiles.ACCUMULATE)]
        common = PointwiseStep(
            score=yielded[0],
            keep=keep,
            bias=bias,
            weights=tuple(term(weights) for weights, *values in sums if values),
            total=next((term(weights) for weights, *values in sums if not values), None),
            crossed=tuple(map(crossed, self.loop.find(tiles.CROSS))),
            scatters=tuple(
                Scatter(term(op.operands[0]), op.get("dtype"), read.region(op, [ROW, KEY])[0], op.get("adds"))
                for op in self.loop.find(tiles.SCATTER)
            ),
        )
        return GradientStep(**vars(common), peak=yielded[1]) if step.name == tiles.GRADIENT else common

    def _made_by(self, tile: Value, name: str) -> Op:
        op = producer(tile)
        if not op or op.name != name:
            raise self._step.error(_MISPLACED)
        return op

    def _loaded(self, tile: Value, along: Expr) -> Matrix:
        op = self._made_by(tile, tiles.LOAD)
        return self._matrix(op.operands[0], tile.type.shape[1] or 0, self._read.region(op, [along, COLUMN]))

    def _stored(self, op: Op, condition: Op | None, state: list[Expr]) -> Store:
        value, *indices = self._read.region(op, [self._outer, COLUMN, *state])
        holds = self._read(condition.operands[0]) if condition else ex.const(True)
        if op.name == tiles.ADD:
            return Store(holds, Matrix("float32", op.get("columns"), indices[0], None), value, adds=True)
        return Store(holds, self._matrix(op.operands[0], op.get("columns"), indices), value)

    def _matrix(self, tensor: Value, columns: int, indices: list[Expr]) -> Matrix:
        """The rows that `indices` pick. Views are linear in COLUMN, so one stride finds the columns."""
        buffer = self.buffers[self._read.handle(tensor)]

        def at(bindings: dict[Expr, int]) -> Expr:
            constants = {variable: ex.const(number) for variable, number in bindings.items()}
            return address(buffer, [ex.substitute(index, constants) for index in indices])

        *outer, last = indices or [ex.const(0)]
        terms = last.args if last.op == "add" else (last,)
        is_dense = COLUMN in set(terms) and sum(ex.depends(part, COLUMN) for part in (*outer, *terms)) == 1
        stride = at({ROW: 0, KEY: 0, COLUMN: 1}) - at({ROW: 0, KEY: 0, COLUMN: 0})
        return Matrix(buffer.dtype, columns, at({COLUMN: 0}), None if is_dense or columns == 1 else stride)
