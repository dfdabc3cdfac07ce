"""What a back end is asked to emit: one tile's walk over blocks of scores, read from the tiled IR."""

from __future__ import annotations

from dataclasses import dataclass

from rowmax.codegen.matrix import Matrix
from rowmax.codegen.steps import PointwiseStep, SoftmaxStep
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import other_axis
from rowmax.ir.value import Value
from rowmax.schedule import Tiling, WalkInputs


@dataclass(frozen=True)
class Product:
    """Rows of `held`, which the tile keeps, times rows of `streamed`, which come by blocks."""

    held: Matrix
    streamed: Matrix
    scale: Expr


@dataclass(frozen=True)
class Store:
    """An output. If `condition` holds, each of the tile's rows gets `value`."""

    condition: Expr
    matrix: Matrix
    value: Expr
    """Of the outer index, COLUMN, ACCS, PEAK and TOTAL."""
    adds: bool = False
    """Whether it is added to what is there. Only a back end that `crosses` is asked to."""


@dataclass(frozen=True)
class Walk:
    """For START in range(start, end, tiling.keys), where `is_live`: the products, the step, and the sums.

    A tile holds some indices along the outer axis and walks the inner one. Back ends call the outer
    indices rows and the inner ones keys, which they are unless `outer` is KEY.

    Evaluate the expressions with a `KernelEmitter`, and only at rows and keys that exist: clamp the index
    of a lane that pads a tile. An index past `end` must have no effect, whatever its memory holds.
    """

    name: str
    """Of the launch. A softmax takes the decode schedule if it is "decode", and otherwise that of prefill."""
    tiling: Tiling
    workgroup: Expr
    """The variable that numbers the workgroups."""
    outer: Expr
    """ROW or KEY."""
    first: Expr
    count: Expr
    """The tile along the outer axis, which has from 1 to `tiling.rows` indices."""
    start: Expr
    end: Expr
    is_live: Expr
    """Of START."""
    is_partial: Expr
    """Of START. If false, the step's `keep` holds and its `bias` is 0 all over the block."""
    may_keep: Expr
    """Of ROW and KEY, from the mask's map. It is cheap to bound, and false only where `keep` is."""
    products: tuple[Product, ...]
    """The values of PRODUCTS."""
    step: SoftmaxStep | PointwiseStep
    values: tuple[Matrix, ...]
    """Streamed matrices. Each is multiplied by weights that the step gives, and summed into one of ACCS."""
    stores: tuple[Store, ...]
    heads: tuple[Expr, Expr] | None = None
    """The first HEAD and the end, if the walk is for each of them. All have the same rows and bounds."""
    scratch: Value | None = None
    """The address of this workgroup's own global memory, if the back end asked for some."""

    @property
    def inner(self) -> Expr:
        return other_axis(self.outer)

    @property
    def streamed(self) -> list[Matrix]:
        return [*(product.streamed for product in self.products), *self.values]

    @property
    def inputs(self) -> WalkInputs:
        return WalkInputs(
            tuple((p.held.dtype, p.streamed.dtype, p.held.columns) for p in self.products),
            tuple((matrix.dtype, matrix.columns) for matrix in self.values),
            softmax=isinstance(self.step, SoftmaxStep) and self.step.normalizes,
            unnormalised=isinstance(self.step, SoftmaxStep) and not self.step.normalizes,
            crossed=tuple(each.held.columns for each in self.step.crossed),
            factors=len(self.step.factors) if isinstance(self.step, PointwiseStep) else 1,
            adds=any(scatter.adds for scatter in self.step.scatters),
        )

    @property
    def expressions(self) -> list[Expr]:
        """Those that the loop evaluates, for hoisting their invariant parts out of it."""
        strides = [m.column_stride for m in self.streamed if m.column_stride is not None]
        addresses = [*(m.address for m in self.streamed), *strides]
        return [self.is_live, self.is_partial, *self.step.expressions, *addresses]
