"""The order of the lowering rules, and the compile of what they leave."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from rowmax import toolchain
from rowmax.errors import CompileError, LoweringError
from rowmax.onnx import contrib
from rowmax.onnx.expand import DEFINED_ELSEWHERE, expand_all
from rowmax.onnx.loader import MICROSOFT, describe
from rowmax.onnx.lowering import attention, guards, layers
from rowmax.onnx.lowering.calls import DOMAIN, Call, Lowering
from rowmax.onnx.lowering.module import build_module, set_weights_aside
from rowmax.onnx.lowering.ordering import order_checks
from rowmax.onnx.lowering.products import LowerProducts
from rowmax.target import Target
from rowmax_runtime import container

_TO_FLOW = (
    "--compile-to=flow",
    "--mlir-print-debuginfo",
    "--iree-torch-emit-async-entry-points=false",
    "--iree-input-type=onnx",
    # Otherwise sizes that do not broadcast are taken on trust, and read out of bounds.
    "--iree-torch-use-strict-symbolic-shapes=false",
    "--iree-opt-const-eval=false",
)


def compile_model(
    model: ir.Model, target: Target, signature: Mapping[str, Any], progress: Callable[[str], object]
) -> container.Contents:
    """Lower a fused model, which this uses up, and compile it."""
    progress("lowering to kernels")
    calls = lower(model, target)
    weights = set_weights_aside(model)
    nodes = [describe(node) for node in model.graph.all_nodes()]
    text = build_module(model, calls, target)
    progress(f"compiling {len(nodes)} nodes for {target.name}")
    results = [
        {"name": result["name"], "dtype": result["dtype"], "shape": [None] * len(value.shape or ())}
        for result, value in zip(signature["results"], model.graph.outputs, strict=True)
    ]
    try:
        flow = toolchain.compile_module(text, target, extra_flags=_TO_FLOW).decode()
        text = order_checks(flow, [argument["shape"] for argument in signature["arguments"]])
        described = {**signature, "results": results}
        sealed = toolchain.build(text, target, described, extra_flags=["--compile-from=flow"])
    except CompileError as error:
        raise _name_the_node(error, nodes) from None
    return replace(container.unseal(sealed), weights=weights)


def lower(model: ir.Model, target: Target) -> list[Call]:
    """Replace the nodes that we have kernels for by calls, and restate or guard those that IREE gets."""
    attention.declare_flex_scores(model)
    low = Lowering(model, target, [])
    for value in model.graph.outputs:  # What a model declares of its outputs is often stale.
        if low.facts.shape(value) is not None:
            value.shape = None
    low.run(layers.lower_skip_norm)
    low.run(attention.lower_group_query)
    low.run(contrib.standardize)
    for rule in (attention.lower_attention, attention.lower_flex_attention):
        for name, reason in low.run(rule):
            message = f"the attention {name!r} runs unfused, with all its scores in memory, since {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
    for rule in (
        layers.lower_norm,
        layers.lower_rotary,
        layers.lower_tensor_scatter,
        layers.lower_causal_conv,
        layers.lower_linear_attention,
    ):
        low.run(rule)
    if target.kind == "cpu":
        low.run(LowerProducts())
    if any((node.domain, node.op_type) in DEFINED_ELSEWHERE for node in model.graph.all_nodes()):
        low.facts.annotate()
        expand_all(low)
        low = Lowering(model, target, low.calls)
    low.run(guards.guard_indices)
    low.run(guards.exact_function)
    low.run(guards.stretch_operands)
    low.run(guards.complete_expand)
    low.run(guards.settle_axes)
    low.facts.annotate()
    for node in model.graph.all_nodes():
        _require_importable(node)
    return low.calls


def _require_importable(node: ir.Node) -> None:
    if node.domain not in ("", DOMAIN, MICROSOFT):
        raise LoweringError(f"{describe(node)} is in domain {node.domain!r}, which is not supported")
    for value in node.outputs:
        if not value.name:
            continue
        if node.domain == MICROSOFT and value.type is None:
            raise LoweringError(f"{describe(node)} is an operator of {MICROSOFT} that is not supported")
        if value.type is None or (isinstance(value.type, ir.TensorType) and value.shape is None):
            raise LoweringError(
                f"{describe(node)}: the type or the rank of {value.name!r} is unknown; "
                "its inputs may not fit together, or else declare it in the model's value_info"
            )


def _name_the_node(error: CompileError, nodes: Sequence[str]) -> Exception:
    found = re.search(r'error: loc\([^\n]*?"node(\d+)"[^\n]*?\): ([^\n]*)', str(error))
    if found is None:
        return error
    node, reproducer = nodes[int(found[1])], str(error).splitlines()[-1]
    if "failed to legalize operation 'torch.operator'" in found[2]:
        return LoweringError(
            f"{node} is not supported: IREE cannot lower this operator with these attributes and types"
        )
    return CompileError(f"IREE cannot compile {node}: {found[2][:300]}\n{reproducer}")
