"""`--rowmax-lower-gemm-gemm`: each group of two matrix products becomes one launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rowmax.builders.gemm_gemm import PANELS
from rowmax.codegen.backend import backend_for
from rowmax.codegen.chain import Chain
from rowmax.codegen.cpu.matmul.chain import ChainKernel
from rowmax.codegen.cpu.matmul.products import RegisterTile
from rowmax.expr import nodes as ex
from rowmax.expr.variables import COLUMN, KEY, WEIGHT
from rowmax.ir import linalg, tensors
from rowmax.ir.control import when
from rowmax.ir.core import Op, erase_unused, producer
from rowmax.ir.emit import Emitter
from rowmax.ir.module import Module
from rowmax.ir.value import Value
from rowmax.passes.check import check
from rowmax.passes.grid import Grid
from rowmax.passes.readers.chain import read_chain
from rowmax.passes.readers.problem import Scores
from rowmax.passes.readers.structure import UnfitError
from rowmax.passes.readers.views import Access
from rowmax.passes.tile import TARGET, require_all
from rowmax.passes.walks import PointwiseWalk, Product, Sum, Write, launch_walks
from rowmax.schedule import Tiling
from rowmax.target import Target

GPU_MAX_DIM = 256
"""The greatest depth and width that a GPU's registers hold."""

_REPLACED = frozenset({"arith", "math", "tensor", "linalg"})


@dataclass(frozen=True)
class LowerGemmGemm:
    """Make one kernel of each GEMM+GEMM group. One that the target cannot fuse is left to IREE."""

    target: Target

    def run(self, module: Module) -> None:
        for function in module.functions:
            groups = [op for op in function.find(linalg.GROUP) if op.get(linalg.GEMM_GEMM)]
            for group in groups:
                try:
                    self._lower(group)
                    module.set(TARGET, self.target.name)
                except UnfitError:
                    _inline(group)
            if groups:
                erase_unused(function, _REPLACED)

    def _lower(self, group: Op) -> None:
        chain = read_chain(group.body.ops[:-1], group.body.yielded)
        tiling = None if self.target.kind == "cpu" else _gpu_tiling(chain, self.target)
        with group.before():
            host = Emitter()
            outputs = [
                tensors.empty(
                    result.dtype,
                    [
                        host(n) if s is None else s
                        for n, s in zip(result.shape, value.type.shape, strict=True)
                    ],
                )
                for result, value in zip((chain.output, *chain.intermediates), group.results, strict=True)
            ]
            require_all(host, chain.agreements)
            verdict = check(_scores(chain), chain.guarded, self.target)
            if tiling is None:
                results = ChainKernel(chain, self.target, _panels(chain, self.target)).launch(outputs)
            else:
                results = _launch_on_gpu(chain, tiling, host, outputs)
            verdict.enforce()
            group.replace(*results)


def _panels(chain: Chain, target: Target) -> tuple[Value, Value] | None:
    """Those that b and c are unpacked from, if the target's register tile can read them."""
    found = []
    for load, indices in ((chain.b, (COLUMN, KEY)), (chain.c, (KEY, COLUMN))):
        op = producer(load.value)
        if op and op.get(PANELS) and load.args == indices:
            found += [op.operands[0]] * (op.operands[0].type.shape[2] == RegisterTile.of(target).columns)
    return (found[0], found[1]) if len(found) == 2 else None


def _gpu_tiling(chain: Chain, target: Target) -> Tiling:
    if not all(n.op == "const" and 0 < n.value <= GPU_MAX_DIM for n in (chain.depth, chain.width)):
        raise UnfitError(f"the depth and the width are not both static and from 1 to {GPU_MAX_DIM}")
    if [result.value for result in chain.intermediates] not in ([], [chain.pointwise]):
        raise UnfitError("an intermediate other than the second product's own factor has users")
    if not all(_is_evenly_spaced(load) for load in (chain.a, chain.b)):
        raise UnfitError("the first product sums along several axes, as a convolution does")
    try:
        return backend_for(target).tiling(_walk(chain, []).inputs(_scores(chain)))
    except ValueError as error:
        raise UnfitError(str(error)) from None


def _is_evenly_spaced(load: ex.Expr) -> bool:
    """Whether the elements along the depth are one stride apart, which is how a GPU kernel reads them."""
    return all(node.op in ("var", "add", "mul") for node in ex.walk(*load.args) if ex.depends(node, COLUMN))


def _scores(chain: Chain) -> Scores:
    a, b = (Access(load.value, load.args) for load in (chain.a, chain.b))
    return Scores(
        batch=chain.batch,
        rows=chain.rows,
        keys=chain.keys,
        q=a,
        k=b,
        depth=chain.depth,
        scale=ex.const(1.0),
        score=chain.pointwise,
    )


def _walk(chain: Chain, outputs: Sequence[Value]) -> PointwiseWalk:
    """The chain as an attention whose scores are the weights themselves."""
    scores, width = _scores(chain), chain.width.value
    places = [
        Access(x, result.indices)
        for x, result in zip(outputs, (chain.output, *chain.intermediates), strict=False)
    ]
    return PointwiseWalk(
        products=[Product(scores.q, scores.k, chain.depth.value, scores.scale)],
        sums=[Sum(WEIGHT, Access(chain.c.value, chain.c.args), width)],
        stores=[Write(chain.output.value, place, width) for place in places[:1]],
        scatters=[Write(WEIGHT, place) for place in places[1:]],
    )


def _launch_on_gpu(chain: Chain, tiling: Tiling, host: Emitter, outputs: Sequence[Value]) -> list[Value]:
    scores = _scores(chain)
    require_all(host, [(chain.rows <= ex.MAX_EXTENT, "there are more than 2**29 rows")])
    grid = Grid(scores, tiling, host)
    with launch_walks("prefill", host(grid.count), outputs, tiling) as kernel:
        place, walk = grid.place(ex.var(kernel.workgroup)), _walk(chain, kernel.outputs)
        with when(place.emit(place.rows > 0)):
            walk.emit(scores, tiling, place, kernel.outputs[:1])
    return kernel.results


def _inline(group: Op) -> None:
    results = group.body.yielded
    for op in group.body.ops[:-1]:
        op.move_before(group)
    group.replace(*results)
