"""LayerNorm and RMSNorm along the last axis, of a tensor or of a sum of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from rowmax.builders.signature import Dim, Operand, Size, entry
from rowmax.codegen.cpu.ops import norm as cpu
from rowmax.ir import tensors
from rowmax.ir.structured import broadcast_indices, contract, element, pointwise, static_size, tabulate
from rowmax.ir.value import Value, elementwise
from rowmax.target import Target


def build(
    target: Target,
    dtype: str,
    rank: int,
    hidden: int,
    skip_rank: int,
    weight_dtype: str,
    bias_dtype: str | None,
    epsilon: float,
    rms: bool,
) -> None:
    rows = ["batch", "length"][: rank - 1] if rank > 2 else ["rows"][: rank - 1]
    shape: list[Size] = [*rows, *(f"size_{axis}" for axis in range(2, rank - 1)), hidden]
    shared = [Dim("batch", broadcast=True), *shape[1:]] if rank > 2 else shape
    arguments = [
        Operand("x", dtype, shape),
        Operand("skip", dtype, shared[rank - skip_rank :]),
        Operand("weight", weight_dtype, [hidden]),
    ]
    if bias_dtype is not None:
        arguments.append(Operand("bias", bias_dtype, [hidden]))
    results = [Operand("out", dtype, shape), Operand("sum", dtype, shape)]
    with entry(arguments, results, work=[*shape, 3]) as call:
        inputs = call["x"], [call["skip"]], call["weight"], call.arguments.get("bias")
        call.results += normalize(target, *inputs, epsilon=epsilon, rms=rms, with_sum=True)


def normalize(
    target: Target,
    x: Value,
    addends: Sequence[Value],
    weight: Value,
    bias: Value | None,
    *,
    epsilon: float,
    rms: bool = False,
    with_sum: bool = False,
) -> list[Value]:
    """The norm of x plus the addends, and `with_sum` that sum. All but their last axes may broadcast."""
    if target.kind == "cpu":
        return cpu.normalize(target, x, addends, weight, bias, epsilon, rms, with_sum)

    def add(*index: Value) -> Value:
        return sum((element(a, *broadcast_indices(a, index)) for a in addends), element(x, *index))

    hidden = float(static_size(x, -1))
    rows = "".join(chr(ord("A") + axis) for axis in range(len(x.type.shape) - 1))
    whole = rows + "h"
    centred = tabulate("float32", tensors.sizes(x), add)
    # The second round removes what rounding left of a large mean.
    for _ in range(0 if rms else 2):
        sums = contract(f"{whole}->{rows}", [centred])
        centred = pointwise(f"{whole},{rows}->{whole}", [centred, sums], lambda v, s: v - s / hidden)
    squares = contract(f"{whole}->{rows}", [centred], lambda v: v * v)

    def scale(value: Value, square: Value, factor: Value, *shift: Value) -> Value:
        deviation = elementwise("math.sqrt", square / hidden + epsilon)
        return sum(shift, value / deviation * factor)

    parameters = [weight] if bias is None else [weight, bias]
    formula = f"{whole},{rows}{',h' * len(parameters)}->{whole}"
    out = pointwise(formula, [centred, squares, *parameters], scale, x.dtype)
    return [out, tabulate(x.dtype, tensors.sizes(x), add)] if with_sum else [out]
