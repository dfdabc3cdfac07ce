"""One tile's walk as tiled IR: the loop and its bounds, the kind of each block, and a pointwise step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass

from rowmax.codegen import emitter
from rowmax.expr import nodes as ex
from rowmax.expr.dots import find_dot
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import ACCS, COLUMN, KEY, PRODUCTS, ROW, TOTAL, WEIGHT, other_axis
from rowmax.ir import tensors, tiles
from rowmax.ir.control import branch, loop
from rowmax.ir.emit import SCANS
from rowmax.ir.launch import Buffer, Launch, launch
from rowmax.ir.value import Value, as_value, minimum
from rowmax.passes.blocks import Blocks
from rowmax.passes.grid import Place
from rowmax.passes.readers.problem import Scores
from rowmax.passes.readers.views import Access
from rowmax.schedule import Tiling, WalkInputs


def launch_walks(
    name: str, count: Value, outputs: Sequence[Value], tiling: Tiling, outer: Expr = ROW
) -> AbstractContextManager[Launch]:
    settings = {"tiling": asdict(tiling), "outer": outer.value}
    return launch(name, count, outputs, threads=tiling.threads, attributes=settings)


class Walker:
    """The tile at `place` along the `outer` axis, which walks the other from `start` to `end`.

    If the place has a listing, those two and the inner index of every region count its slots.
    """

    def __init__(self, problem: Scores, tiling: Tiling, place: Place, outer: Expr = ROW) -> None:
        self._problem, self._tiling, self._place = problem, tiling, place
        self.emit, self._outer, self._inner = place.emit.child(), outer, other_axis(outer)
        tile = place.first_row, place.first_row + place.rows - 1
        self._blocks = Blocks(
            problem.keep, problem.bias, tile, outer=outer, cells=problem.cells, tiling=tiling
        )
        self.start, self.end = self._blocks.inner_range(
            self.emit, problem.keys if outer is ROW else problem.rows
        )
        if place.listing:
            self.start, self.end = place.listing.slot_range(self.emit, self.start, self.end)

    def in_slots(self, expr: Expr) -> Expr:
        listing = self._place.listing
        return ex.substitute(expr, {self._inner: listing.index(self._inner)}) if listing else expr

    def element(self, variables: Sequence[Expr], exprs: Sequence[Expr]) -> tiles.Element:
        """A region that gives `exprs`, and whose arguments are `variables`."""
        exprs = list(map(self.in_slots, exprs))
        return lambda *values: list(map(self.emit.child(dict(zip(variables, values, strict=True))), exprs))

    def held(self, access: Access, columns: int) -> Value:
        first, count = self.emit(self._place.first_row), self.emit(self._place.rows)
        indices = self.element((self._outer, COLUMN), access.indices)
        return tiles.load_tile(access.tensor, first, count, (self._tiling.rows, columns), indices)

    def streamed(self, access: Access, columns: int, start: Value) -> Value:
        count, indices = self._count(start), self.element((self._inner, COLUMN), access.indices)
        return tiles.load_tile(access.tensor, start, count, (self._tiling.keys, columns), indices)

    def mask(self, start: Value) -> Value:
        is_partial = self._blocks.is_partial(self._span(start))
        # A scan would also read all that lies between the listed blocks.
        if self._place.listing and any(node.op in SCANS for node in ex.walk(is_partial)):
            is_partial = ex.const(True)
        needed = self.emit.child()(is_partial)
        outline = [self._problem.cells.may_keep] if self._problem.cells else []
        element = self.element((ROW, KEY), (self._problem.keep, self._problem.bias, *outline))
        return tiles.mask_tile(needed, (self._tiling.rows, self._tiling.keys), element)

    def state(self, start: float, *columns: int) -> Value:
        return tensors.filled(as_value(start), [self._tiling.rows, *columns])

    def walk(
        self, state: Sequence[Value], step: Callable[[Value, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """Fold `step(start, state)` over the live blocks."""

        def if_live(start: Value, state: list[Value]) -> Sequence[Value]:
            live = self._blocks.is_live(self._span(start), scan=not self._place.listing)
            if live.is_const(True):
                return step(start, state)
            return branch(self.emit.child()(live), state, lambda: step(start, state))

        return loop(self.start, self.end, self._tiling.keys, state, if_live)

    def store(self, target: Value, state: Mapping[Expr, Value], write: Write) -> None:
        element = self.element((self._outer, COLUMN, *state), (write.value, *write.place.indices))
        tiles.store_tile(target, list(state.values()), write.columns, element)

    def _count(self, start: Value) -> Value:
        return minimum(self.end - start, self._tiling.keys)

    def _span(self, start: Value) -> tuple[Expr, Expr]:
        first, last, listing = ex.var(start), ex.var(start + self._count(start) - 1), self._place.listing
        return (listing.index(first), listing.index(last)) if listing else (first, last)


@dataclass(frozen=True)
class Product:
    held: Access
    streamed: Access
    columns: int
    scale: Expr


@dataclass(frozen=True)
class Sum:
    """The rows of `matrix`, each times a weight."""

    weight: Expr
    matrix: Access
    columns: int


@dataclass(frozen=True)
class Write:
    value: Expr
    place: Access
    """Its tensor may stand for a result of the same shape. `PointwiseWalk.emit` is told where that lies."""
    columns: int = 1


def _address(place: Access) -> Expr:
    return emitter.address(Buffer.of(place.tensor), place.indices)


def _row_start(address: Expr) -> Expr:
    return ex.substitute(address, {COLUMN: ex.const(0)})


@dataclass(frozen=True, kw_only=True)
class PointwiseWalk:
    """The terms are functions of ROW, KEY, WEIGHT and PRODUCTS, as `tiles.step` says."""

    outer: Expr = ROW
    products: Sequence[Product]
    peak: Expr | None = None
    """For a gradient step, each row's maximum."""
    sums: Sequence[Sum]
    """Over the inner axis, into ACCS."""
    total: Expr | None = None
    """A term whose sum over the inner axis is TOTAL."""
    stores: Sequence[Write]
    """Of the outer index, COLUMN, ACCS and TOTAL."""
    additions: Sequence[Write] = ()
    """Like `stores`, but added to their places, in f32."""
    crossed: Sequence[tuple[Sum, Access]] = ()
    """Sums over the outer axis, and the places that they are added to."""
    scatters: Sequence[Write] = ()
    """Terms, which are stored in their places."""
    adds: bool = False
    """Whether the scatters add to their places instead, in f32."""

    @property
    def _factors(self) -> list[Expr]:
        return [each.weight for each in (*self.sums, *(each for each, _ in self.crossed))]

    def inputs(self, problem: Scores) -> WalkInputs:
        used = problem.score, problem.keep, problem.bias, *(each.weight for each in self.sums)
        dot, read = find_dot(problem.score), (*used, *(each.value for each in self.scatters))
        return WalkInputs(
            tuple((p.held.tensor.dtype, p.streamed.tensor.dtype, p.columns) for p in self.products),
            tuple((each.matrix.tensor.dtype, each.columns) for each in self.sums),
            crossed=tuple(each.columns for each, _ in self.crossed),
            factors=len(set(self._factors)),
            looks_up=any(e.op == "load" and ex.depends(e, other_axis(self.outer)) for e in ex.walk(*used)),
            loads=sum(e.op == "load" for e in ex.walk(*map(dot.named, read) if dot else used)),
            dot=dot.length if dot else 0,
            adds=bool(self.scatters) and self.adds,
        )

    def emit(
        self,
        problem: Scores,
        tiling: Tiling,
        place: Place,
        targets: Sequence[Value],
        address: Callable[[Access], Expr] = _address,
    ) -> None:
        """`targets` has a tensor for each store. `address` finds the places of all other results."""
        walker, inner = Walker(problem, tiling, place, self.outer), other_axis(self.outer)
        totals, is_gradient = [] if self.total is None else [self.total], self.peak is not None
        terms = list(dict.fromkeys([*self._factors, *(each.value for each in self.scatters), *totals]))
        yielded = [problem.score, *([] if self.peak is None else [self.peak]), *terms]
        held = [(walker.held(p.held, p.columns), walker.emit(p.scale)) for p in self.products]
        crossing = [walker.held(each.matrix, each.columns) for each, _ in self.crossed]
        # A back end replaces the loop, so the buffers that these addresses use must be named before it.
        crossed_at = [_row_start(address(target)) for _, target in self.crossed]
        scattered_at = [address(write.place) for write in self.scatters]
        added_at = [_row_start(address(write.place)) for write in self.additions]

        def step(start: Value, state: list[Value]) -> list[Value]:
            products = [
                tiles.product(tile, walker.streamed(p.streamed, p.columns, start), scale)
                for p, (tile, scale) in zip(self.products, held, strict=True)
            ]
            element = walker.element((ROW, KEY, WEIGHT, *PRODUCTS[: len(products)]), yielded)
            name = tiles.GRADIENT if is_gradient else tiles.POINTWISE
            found = dict(
                zip(terms, tiles.step(name, walker.mask(start), products, len(terms), element), strict=True)
            )
            for (each, _), tile, at in zip(self.crossed, crossing, crossed_at, strict=True):
                tiles.cross(found[each.weight], tile, walker.element([inner], [at]))
            for write, at in zip(self.scatters, scattered_at, strict=True):
                where = walker.element((ROW, KEY), [at])
                dtype = "float32" if self.adds else write.place.tensor.dtype
                tiles.scatter(found[write.value], dtype, where, adds=self.adds)
            sums = [
                tiles.accumulate(acc, found[each.weight], walker.streamed(each.matrix, each.columns, start))
                for acc, each in zip(state, self.sums, strict=False)
            ]
            return [*sums, *(tiles.accumulate(state[-1], found[term]) for term in totals)]

        state = [
            *(walker.state(0.0, each.columns) for each in self.sums),
            *(walker.state(0.0) for _ in totals),
        ]
        names = [*ACCS[: len(self.sums)], *[TOTAL] * len(totals)]
        final = dict(zip(names, walker.walk(state, step), strict=True))
        for target, write in zip(targets, self.stores, strict=True):
            walker.store(target, final, write)
        for write, at in zip(self.additions, added_at, strict=True):
            element = walker.element((self.outer, COLUMN, *final), (write.value, at))
            tiles.add_tile(list(final.values()), write.columns, element)
