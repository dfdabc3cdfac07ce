"""`--rowmax-differentiate`: the launches of a backward pass, of a forward-mode derivative, or of the weights.

The backward pass first works out a few numbers for each row. Then a walk over the keys gives the gradients of
Q and of all that the score looks up. Those of K and V come from the same walk where the target can sum across
a tile's rows, and otherwise from a walk over the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rowmax.codegen import emitter, tasks
from rowmax.codegen.backend import backend_for, derivative_backend
from rowmax.expr import nodes as ex
from rowmax.expr.derivative import NotDifferentiableError
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import ACC, COLUMN, KEY, ROW
from rowmax.ir import gpu, tensors
from rowmax.ir.attention import ONLINE_ATTENTION, PAGED, SCHEDULE
from rowmax.ir.control import each, when
from rowmax.ir.core import Op, erase_unused, identity, producer, users
from rowmax.ir.derivatives import OF_WEIGHTS, PULLBACK, PUSHFORWARD, WEIGHTS
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer, launch, thread
from rowmax.ir.memory import Pointer
from rowmax.ir.module import Module
from rowmax.ir.read import Reader
from rowmax.ir.value import Integer, Value, select
from rowmax.passes.gradients import DOT, Backward, Forward, Tangent, loads_of, place_of, weights_walk
from rowmax.passes.grid import Grid, Place, row_numbering
from rowmax.passes.lists import Lists
from rowmax.passes.readers.marks import read_attention
from rowmax.passes.readers.views import Access
from rowmax.passes.selection import SortedLists
from rowmax.passes.shares import Copies, Shares, cleared
from rowmax.passes.survey import surveyed
from rowmax.passes.tile import REPLACED, TARGET, require_all
from rowmax.passes.walks import PointwiseWalk, launch_walks
from rowmax.schedule import Tiling
from rowmax.spec import FLOATS
from rowmax.target import Target

_ROWS_PER_WORKGROUP = 128


@dataclass(frozen=True)
class Differentiate:
    """Derive the kernels of each rowmax.pullback, pushforward and weights from its attention's region."""

    target: Target

    def run(self, module: Module) -> None:
        for function in module.functions:
            found = function.find(PULLBACK, PUSHFORWARD, WEIGHTS)
            for op in found:
                try:
                    with op.before():
                        op.replace(*_Derivative(op, self.target).launch())
                except NotDifferentiableError as error:
                    raise op.error(f"cannot differentiate {error}") from None
                module.set(TARGET, self.target.name)
            if found:
                erase_unused(function, REPLACED)


class _Derivative:
    def __init__(self, op: Op, target: Target) -> None:
        self._op, self._target, self._backend = op, target, backend_for(target)
        self._read, self._host = Reader(), Emitter()
        operands = list(map(self._read.handle, op.operands))
        is_whole = len(operands) == 4 and len(op.results) == 1 if op.name == WEIGHTS else len(operands) >= 7
        if not is_whole or not op.results or not all(x.type.is_tensor for x in (*operands, *op.results)):
            rest = (
                "a maximum and a sum"
                if op.name == WEIGHTS
                else "a saved output, a maximum, a sum and more tensors"
            )
            raise op.error(f"takes an output, a log-sum-exp, {rest}")
        attention = producer(operands[0])
        while attention and attention.operands and attention.name != ONLINE_ATTENTION:
            attention = producer(attention.operands[0])
        if not attention or attention.name != ONLINE_ATTENTION:
            raise op.error("must start with the results of an online attention: run the conversion first")
        problem, self._selection = read_attention(attention, self._read)
        self._schedule = attention.get(SCHEDULE)
        outputs = {identity(output.destination.op.result): output for output in problem.outputs}
        out, lse = (outputs.get(identity(x)) for x in operands[:2])
        if not out or not lse or not _ends_with_column(out.destination.indices) or ex.depends(lse.value, ACC):
            raise op.error(
                "must start with an attention's output, whose last axis is V's, and its log-sum-exp"
            )
        if any(source and source.name == PAGED for source in map(producer, attention.operands[1:3])):
            raise op.error("cannot differentiate an attention over pages")
        of_weights = op.name == WEIGHTS or bool(op.get(OF_WEIGHTS))
        if of_weights and (problem.ragged_rows or problem.ragged_keys):
            raise op.error("cannot give the weights of ragged sequences")
        if op.name == WEIGHTS:
            operands.insert(2, self._empty(op.result, (*lse.destination.shape, problem.keys)))
        saved_out, peak, total, *self._rest = operands[2:]
        self._forward = Forward(problem, out, lse, saved_out, peak, total, of_weights)
        require_all(self._host, problem.agreements)
        self._require_shape(saved_out, self._forward.out_shape)
        for saved in (peak, total):
            self._require_shape(saved, lse.destination.shape)
        self._selected = SortedLists(problem, self._selection, target) if self._selection else None
        self._problem = problem if self._selected else surveyed(problem, target)

    def launch(self) -> list[Value]:
        forward, rest, count = self._forward, self._rest, len(self._op.results)
        shapes = [forward.out_shape, forward.lse.destination.shape]
        if self._op.name == WEIGHTS:
            return [self._launch_weights("weights", weights_walk(forward, forward.saved_out))]
        if self._op.name == PULLBACK:
            cotangents, inputs = rest[:-count], rest[-count:]
            self._check(inputs, len(cotangents))
            for cotangent, shape in zip(cotangents, shapes, strict=False):
                self._require_shape(cotangent, shape)
            return self._pull_back(Backward(forward, cotangents, inputs), inputs)
        tangents = dict(zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=False))
        self._check(rest[: len(rest) // 2], count + 2 * (len(rest) % 2))
        for primal, tangent in tangents.items():
            self._require_shape(tangent, self._shape(primal))
        results = [self._like(saved) for saved in (forward.saved_out, forward.peak)[:count]]
        walks = Tangent(forward, tangents)
        if not forward.of_weights:
            return self._launch_tiles("tangents", walks.walk(results), results)
        by_row = [self._like(forward.total), *results[1:]]
        changes, *others = self._launch_tiles("tangents", walks.walk(by_row), by_row)
        return [self._launch_weights("weight_tangents", walks.weights_walk(changes, results[0])), *others]

    def _check(self, inputs: Sequence[Value], results: int) -> None:
        """That every way from an input to the results is one that is differentiated."""
        op, problem = self._op, self._problem
        if results not in (1, 2):
            raise op.error("must have a derivative for the output, and may have one for the log-sum-exp")
        matrices = [problem.q.tensor, problem.k.tensor, *[problem.v.tensor] * (not self._forward.of_weights)]
        if problem.q.tensor not in inputs or len(set(inputs)) < len(inputs):
            raise op.error("must have the query among its inputs, and each input once")
        values = (problem.score, problem.bias, *(output.value for output in problem.outputs))
        for tensor in inputs:
            roles = matrices.count(tensor) + bool(loads_of([tensor], *values))
            is_unused = all(
                user == op or user.name in ("tensor.extract", "tensor.dim") for user in users(tensor)
            )
            if tensor.dtype not in (*FLOATS, "float64"):
                raise op.error(f"has an input of {tensor.dtype}, which has no derivative")
            if roles > 1 or not (roles or is_unused) or loads_of([tensor], problem.scale):
                raise op.error(
                    "has an input that is not just one of Q, K, V and a tensor that a region reads"
                )

    def _shape(self, tensor: Value) -> list[Expr]:
        return [self._read.size(tensor, axis) for axis in range(len(tensor.type.shape))]

    def _like(self, tensor: Value) -> Value:
        return self._empty(tensor, self._shape(tensor))

    def _empty(self, like: Value, shape: Sequence[Expr]) -> Value:
        if len(shape) != len(like.type.shape):
            raise self._op.error(f"has a {like.type} where floats with {len(shape)} axes belong")
        sizes = zip(shape, like.type.shape, strict=True)
        return tensors.empty(like.dtype, [self._host(size) if n is None else n for size, n in sizes])

    def _require_shape(self, tensor: Value, shape: Sequence[Expr]) -> None:
        if len(shape) != len(tensor.type.shape) or tensor.dtype not in (*FLOATS, "float64"):
            raise self._op.error(f"has a {tensor.type} where floats with {len(shape)} axes belong")
        message = "a saved result or a derivative does not have the shape of what it belongs to"
        pairs = zip(self._shape(tensor), shape, strict=True)
        require_all(self._host, [(a.eq(b), message) for a, b in pairs if a is not b])

    def _tiling(self, walk: PointwiseWalk, *, repeats: bool = False) -> Tiling:
        try:
            backend = derivative_backend(self._target, self._problem.shape, self._schedule)
            inputs, shape = replace(walk.inputs(self._problem), repeats=repeats), self._problem.shape
            if self._selection:
                most_rows = shape.most_rows if walk.outer is ROW else self._selection.keys
                inputs = replace(inputs, looks_up=inputs.looks_up or shape.looks_up, most_rows=most_rows)
            return backend.tiling(inputs)
        except (KeyError, TypeError, ValueError) as error:
            raise self._op.error(f"cannot be scheduled for {self._target.name}: {error}") from None

    def _lists(self, walk: PointwiseWalk) -> Lists | None:
        if self._selected is None:
            return None
        return self._selected.by_rows if walk.outer is ROW else self._selected.transposed()

    def _pull_back(self, backward: Backward, inputs: Sequence[Value]) -> list[Value]:
        statistics, number = self._row_statistics(backward), row_numbering(self._problem, ROW)[0]
        loads = [ex.load(statistics, n, number) for n in range(len(backward.statistics))]
        has_dense_rows = all(x.indices[-1] is COLUMN for x in (self._problem.k, self._problem.v))
        over_keys, *others = backward.walks(loads, crosses=self._backend.crosses and has_dense_rows)
        stored = {write.place.tensor for walk in (over_keys, *others) for write in walk.stores}
        results = {tensor: self._like(tensor) for tensor in inputs}
        added = {tensor: result for tensor, result in results.items() if tensor not in stored}
        by_row = list(zip(map(place_of, backward.row_loads), loads[3:], strict=True))
        if added:
            q = self._problem.q.tensor
            results |= self._launch_shares(over_keys, results[q], added, by_row)
        for walk in others if added else (over_keys, *others):
            own = [write.place.tensor for write in walk.stores]
            name = "key_gradients" if walk.outer is KEY else "gradients"
            results.update(zip(own, self._launch_tiles(name, walk, [results[x] for x in own]), strict=True))
        return [results[tensor] for tensor in inputs]

    def _row_statistics(self, backward: Backward) -> Value:
        """[statistic, row]."""
        problem, forward, host = self._problem, backward.forward, self._host
        number, count = row_numbering(problem, ROW)
        threads = 1 if self._target.kind == "cpu" else _ROWS_PER_WORKGROUP
        grid = Grid(problem, Tiling(_ROWS_PER_WORKGROUP, keys=1, row_step=1), host)
        output = tensors.empty("float32", [len(backward.statistics), host(count)])
        with launch("row_statistics", host(grid.count), [output], threads=threads) as kernel:
            place, target = grid.place(ex.var(kernel.workgroup)), Buffer.of(kernel.outputs[0])
            buffers = [Buffer.of(tensor) for tensor in (forward.saved_out, backward.grad_out.tensor)]
            start = [
                ex.substitute(index, dict.fromkeys((COLUMN, KEY), ex.const(0)))
                for index in backward.grad_out.indices
            ]
            width = place.emit(problem.keys) if forward.of_weights else problem.shape.width
            for emit in _each_row(place, thread(), threads):
                rows = [buffer.at(*map(emit, start)) for buffer in buffers]
                emit = emit.child({DOT: self._dot(*rows, width=width)})
                for n, value in enumerate(backward.statistics):
                    target.at(n, emit(number)).store(emit(value))
        return kernel.results[0]

    def _dot(self, out: Pointer, gradient: Pointer, *, width: Integer) -> Value:
        def terms(start: Integer, count: int) -> list[Value]:
            a, b = ((row + start).load(count) for row in (out, gradient))
            # The gradient of an entropy is infinite at the weight of an excluded key.
            return [select(a.eq(0.0), 0.0, a * b) if self._forward.of_weights else a * b]

        return tasks.totals(width, tasks.lanes_of(self._target), 1, terms)[0]

    def _launch_weights(self, name: str, walk: PointwiseWalk) -> Value:
        outputs = [walk.scatters[0].place.tensor]
        if self._selected or not self._problem.keep.is_const(True):
            outputs = cleared(self._host, outputs, [self._forward.out_shape], self._tiling(walk).threads)
        return self._launch_tiles(name, walk, outputs)[0]

    def _launch_tiles(self, name: str, walk: PointwiseWalk, outputs: Sequence[Value]) -> list[Value]:
        """A workgroup for each tile. There is an output for each store, or else one for a scatter."""
        problem, tiling = self._problem, self._tiling(walk)
        grid = Grid(problem, tiling, self._host, outer=walk.outer, lists=self._lists(walk))
        with launch_walks(name, self._host(grid.count), outputs, tiling, walk.outer) as kernel:
            place = grid.place(ex.var(kernel.workgroup))

            def address(element: Access) -> Expr:
                return emitter.address(Buffer.of(kernel.outputs[0]), element.indices)

            with when(place.emit(place.rows > 0)):
                walk.emit(problem, tiling, place, kernel.outputs[: len(walk.stores)], address)
        return kernel.results

    def _launch_shares(
        self,
        walk: PointwiseWalk,
        grad_q: Value,
        added: dict[Value, Value],
        by_row: Sequence[tuple[Access, Expr]],
    ) -> dict[Value, Value]:
        """The walk over the keys, where it adds to gradients. `by_row` is what each row adds after it."""
        problem, tiling, host = self._problem, self._tiling(walk, repeats=True), self._host
        places = [
            *(place for _, place in walk.crossed),
            *(x.place for x in (*walk.scatters, *walk.additions)),
        ]
        shapes = {tensor: self._shape(tensor) for tensor in added}
        shares = Shares(
            problem,
            tiling,
            host,
            self._backend.workgroups,
            [*places, *(p for p, _ in by_row)],
            shapes,
            self._lists(walk),
        )
        copies = Copies(shares, host, added, tiling.threads)
        with launch_walks("gradients", host(shares.count), [grad_q, *copies.written], tiling) as kernel:
            workgroup, buffers = ex.var(kernel.workgroup), list(map(Buffer.of, kernel.outputs[1:]))

            def address(place: Access) -> Expr:
                return copies.address(buffers, workgroup, place)

            for tile in shares.tiles(workgroup):
                walk.emit(problem, tiling, tile, kernel.outputs[:1], address)
                self._end_tile(tile, [(address(place), value) for place, value in by_row], tiling.threads)
        copies.update(kernel.results[1:])
        copies.add_up()
        return {problem.q.tensor: kernel.results[0], **copies.results}

    def _end_tile(self, tile: Place, additions: Sequence[tuple[Expr, Expr]], threads: int) -> None:
        if additions:
            with when(thread().eq(0)):
                for emit in _each_row(tile, 0, 1):
                    for address, value in additions:
                        place = Pointer.at(emit(address), "float32")
                        place.store(place.load() + emit(value))
        if threads > 1:  # The next tile uses the same shared memory.
            gpu.barrier(for_global=True)


def _ends_with_column(indices: Sequence[Expr]) -> bool:
    """Whether a head's elements are side by side, perhaps in a last axis that holds all heads."""
    return any(x is COLUMN or (x.op == "add" and x.args[1] is COLUMN) for x in indices[-1:])


def _each_row(place: Place, first: Integer, step: int) -> Iterator[Emitter]:
    emit = place.emit.child()
    start = emit(place.first_row)
    for row in each(first, emit(place.rows), step):
        yield emit.child({ROW: start + row})
