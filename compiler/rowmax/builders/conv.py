"""The causal depthwise convolution with a state, as ONNX's CausalConvWithState defines it."""

from __future__ import annotations

from rowmax.builders.signature import Dim, Operand, Size, entry
from rowmax.codegen.cpu.ops import conv as cpu
from rowmax.codegen.cpu.ops.transpose import transpose
from rowmax.ir import tensors
from rowmax.ir.control import branch
from rowmax.ir.structured import element, pointwise, static_size, tabulate, zeros
from rowmax.ir.value import Value, as_value, elementwise
from rowmax.target import Target


def build(
    target: Target,
    dtype: str,
    taps: int,
    weight_dtype: str,
    bias_dtype: str | None,
    has_state: bool,
    silu: bool,
    dilation: int,
) -> None:
    shape: list[Size] = ["batch", "channels", "length"]
    state = Operand("state", dtype, ["batch", "channels", (taps - 1) * dilation])
    arguments = [
        Operand("x", dtype, shape),
        Operand("weight", weight_dtype, ["channels", 1, taps]),
        *([Operand("bias", bias_dtype, ["channels"])] if bias_dtype else []),
        *([state] if has_state else []),
    ]
    work: list[Size] = ["batch", "channels", Dim("length", plus=16), taps + 12]
    with entry(arguments, [Operand("out", dtype, shape), state], work=work) as call:
        inputs = call["x"], call["weight"], call.arguments.get("bias"), call.arguments.get("state")
        call.results += convolve(target, *inputs, silu=silu, dilation=dilation)


def build_channels_first(target: Target, dtype: str) -> None:
    """For a CPU: the copy that puts the samples of each channel side by side."""
    x = Operand("x", dtype, ["batch", "length", "channels"])
    with entry([x], [Operand("out", dtype, ["batch", "channels", "length"])], work=[*x.shape, 12]) as call:
        call.results.append(transpose(call["x"]))


def convolve(
    target: Target,
    x: Value,
    weight: Value,
    bias: Value | None,
    state: Value | None,
    *,
    silu: bool = False,
    dilation: int = 1,
) -> list[Value]:
    """The output and the next state. A state has the element type of x."""
    if target.kind == "cpu":
        return cpu.convolve(target, x, weight, bias, state, silu, dilation)
    batch, channels, length = tensors.sizes(x)
    history = (static_size(weight, 2) - 1) * dilation

    def sample(b: Value, c: Value, position: Value) -> Value:
        """Negative positions are in the state."""
        zero = as_value(0.0)
        before = None if state is None or not history else lambda: [element(state, b, c, position + history)]
        return branch(position >= 0, [zero], lambda: [element(x, b, c, position)], before)[0]

    def add(factor: Value, total: Value) -> list[Value]:
        b, c, position, _, tap = (tensors.loop_index(loop).to("int64") for loop in range(5))
        return [total + factor.to("float32") * sample(b, c, position + tap * dilation - history)]

    def finish(total: Value, *shift: Value) -> Value:
        total = sum(shift, total)
        return total / (1.0 + elementwise("math.exp", -total)) if silu else total

    sums = tensors.generic([(weight, (1, 3, 4))], [(zeros([batch, channels, length]), (0, 1, 2))], add).result
    formula, operands = ("bct->bct", [sums]) if bias is None else ("bct,c->bct", [sums, bias])
    first_kept = as_value(length).to("int64") - history
    kept = tabulate(x.dtype, [batch, channels, history], lambda b, c, i: sample(b, c, first_kept + i))
    return [pointwise(formula, operands, finish, x.dtype), kept]
