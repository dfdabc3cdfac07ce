"""Writes the fused and the com.microsoft operators as elementary standard ones."""

import onnx
import onnx_ir as ir

from rowmax.errors import LoweringError
from rowmax.onnx.contrib import standardize
from rowmax.onnx.editor import Editor
from rowmax.onnx.facts import subgraphs
from rowmax.onnx.loader import describe, inline_functions, schema_of
from rowmax.onnx.rules.matching import is_op, operand, optional

_DOMAIN = "rowmax.expanded"
_DEFINED_BY_FUNCTIONS = {
    ("", "Attention"),
    ("", "CausalConvWithState"),
    ("", "LinearAttention"),
    ("", "RMSNormalization"),
    ("", "RotaryEmbedding"),
    ("ai.onnx.preview", "FlexAttention"),
}


DEFINED_ELSEWHERE = _DEFINED_BY_FUNCTIONS | {("", "TensorScatter")}
"""The standard operators that `expand_all` removes."""


def expand_all(ed: Editor) -> Editor:
    """Expand the editor's model in place. Returns an editor that knows the new values."""
    model = ed.model
    ed.apply(standardize)
    ed.apply(_expand_scatter)
    ed.apply(_call_definition)
    inline_functions(model, check_opsets=False)
    ed = Editor(model)
    ed.apply(lambda editor, node: False)
    for domain in set(model.opset_imports) - {"", *(node.domain for node in model.graph.all_nodes())}:
        del model.opset_imports[domain]
    return ed


def _call_definition(ed: Editor, node: ir.Node) -> bool:
    """Turn a node into a call of the function by which the standard defines its operator."""
    schema = schema_of(node, ed.model.opset_imports)
    if schema is None or (node.domain, node.op_type) not in _DEFINED_BY_FUNCTIONS:
        return False
    captured = _plain_names(ed, node)
    types = []
    for value in node.inputs:
        if value is not None and (value.dtype is None or ed.facts.shape(value) is None):
            raise LoweringError(
                f"cannot expand {describe(node)}: the type or rank of {value.name!r} is unknown"
            )
        types.append(ed.facts.type_proto(value) if value is not None else onnx.TypeProto())
    try:
        body = schema.get_context_dependent_function(  # type: ignore[attr-defined,unused-ignore]
            ir.serde.serialize_node(node).SerializeToString(), [item.SerializeToString() for item in types]
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise LoweringError(f"cannot expand {describe(node)}: {error}") from error
    proto = onnx.FunctionProto.FromString(body)
    if not proto.node:
        raise LoweringError(f"cannot expand {describe(node)}: onnx has no definition for its attributes")
    proto.domain, proto.name = _DOMAIN, ed.fresh(node.op_type)
    # The definition lists optional outputs that it computes only when the node asks for them.
    computed = {name for step in proto.node for name in step.output}
    kept = [n for n, value in enumerate(node.outputs) if value.name and proto.output[n] in computed]
    proto.output[:] = [proto.output[n] for n in kept]
    inputs = [*node.inputs, *[None] * (len(proto.input) - len(node.inputs)), *captured]
    proto.input.extend(str(value.name) for value in captured)
    function = ir.serde.deserialize_function(proto)
    ed.model.functions[function.identifier()] = function
    defaults = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in schema.attributes.items()
        if formal.default_value.type
    }
    # A graph attribute is already part of the definition.
    attributes = {
        name: attribute
        for name, attribute in (defaults | dict(node.attributes)).items()
        if attribute.type != ir.AttributeType.GRAPH
    }
    for name in attributes:
        function.attributes.setdefault(name, ir.Attr(name, ir.AttributeType.UNDEFINED, None))
    call = ed.node(function.name, inputs, attributes, outputs=len(kept), domain=_DOMAIN)
    for n, new in zip(kept, call.outputs, strict=True):
        ed.replace(node.outputs[n], new)
    return True


def _plain_names(ed: Editor, node: ir.Node) -> list[ir.Value]:
    """Rename what the subgraphs use, since onnx pastes the names into text. Returns what they capture."""
    captured: dict[ir.Value, ir.Value] = {}
    for graph in subgraphs(node):
        own = [
            *graph.inputs,
            *graph.initializers.values(),
            *(x for n in graph.all_nodes() for x in n.outputs),
        ]
        for defined in own:
            defined.name = defined.name and ed.fresh("inner")
        for inner in graph:
            for index, value in enumerate(inner.inputs):
                if value is not None and value.graph is not graph:
                    captured.setdefault(value, ed.op("Identity", value))
                    inner.replace_input_with(index, captured[value])
    return list(captured.values())


def _expand_scatter(ed: Editor, node: ir.Node) -> bool:
    """TensorScatter, which the standard defines by no function."""
    if not is_op(node, "TensorScatter"):
        return False
    cache, update = operand(node, 0), operand(node, 1)
    if not (shape := ed.facts.shape(cache)):
        raise LoweringError(f"cannot expand {describe(node)}: the rank of {cache.name!r} is unknown")
    axis = node.attributes.get_int("axis", -2) % len(shape)
    rows = ed.op("Unsqueeze", ed.op("Range", 0, ed.op("Squeeze", ed.size(update, axis)), 1), [0])
    if (starts := optional(node, 2)) is not None:
        rows = ed.op("Add", rows, ed.op("Unsqueeze", starts, [1]))
    if node.attributes.get_string("mode", "linear") == "circular":
        rows = ed.op("Mod", rows, ed.size(cache, axis))
    if others := [n for n in range(1, len(shape)) if n != axis]:
        rows = ed.op("Unsqueeze", rows, others)
    indices = ed.op("Expand", rows, ed.op("Shape", update))
    ed.replace(node.outputs[0], ed.op("ScatterElements", cache, indices, update, axis=axis))
    return True
