"""pointwise(A B) C as one call of a model-local function, whose body is the original nodes."""

import numpy as np
import onnx_ir as ir

from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor, Mismatch
from rowmax.onnx.rules.matching import is_op, operand, optional, require_private

DOMAIN = "rowmax"

_PRODUCTS = ("MatMul", "Gemm")
_POINTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Max", "Min", "Clip", "Reciprocal", "Sqrt"),
    *("Exp", "Log", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "Softplus", "Relu", "LeakyRelu", "Elu", "Gelu"),
    *("HardSwish", "Swish", "Mish", "Identity"),
)
_LONGEST = 32


def fuse_gemm_gemm(ed: Editor, node: ir.Node) -> bool:
    """Rewrite a product whose left operand is a pointwise function of another product."""
    if not is_op(node, *_PRODUCTS):
        return False
    steps: list[ir.Node] = []
    leaves: list[ir.Value] = []
    if not _trace(ed, operand(node, 0), steps, leaves):
        return False
    products = [value.producer() for value in leaves if _is_product(value)]
    if not products or (first := products[0]) is None:
        return False
    if len(products) > 1:
        raise Mismatch("the pointwise step combines more than one product")
    require_private([first, *steps], node)
    middle = ed.shape(first.outputs[0], "the first product")
    extras = [value for value in leaves if value is not first.outputs[0]]
    for value in extras:
        if (shape := ed.shape(value, "a pointwise operand")) not in ((), (1,), middle[-1:]):
            raise Mismatch(
                f"the pointwise step reads {value.name}, {sizes.show(shape)}: not a scalar or a bias"
            )
    if node.attributes.get_int("transA", 0) or first.attributes.get_int("transA", 0):
        raise Mismatch("the left operand of a Gemm is transposed")
    matrices = [operand(first, 0), operand(first, 1), operand(node, 1)]
    if any(len(ed.shape(value, "an operand")) < 2 for value in matrices):
        raise Mismatch("an operand is a vector, not a matrix")
    extras += [bias for product in (first, node) if (bias := optional(product, 2)) is not None]
    scalars = [value for value in dict.fromkeys(extras) if ed.facts.scalar(value) is not None]
    arguments = [*matrices, *(value for value in dict.fromkeys(extras) if value not in scalars)]
    function = _outline(ed, [first, *steps, node], arguments, scalars)
    ed.model.functions[function.identifier()] = function
    ed.replace(node.outputs[0], ed.node(function.name, arguments, {}, domain=DOMAIN).outputs[0])
    return True


def _is_product(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and is_op(node, *_PRODUCTS)


def _trace(ed: Editor, value: ir.Value, steps: list[ir.Node], leaves: list[ir.Value], depth: int = 0) -> bool:
    """Collect the pointwise nodes behind a value, in the order that they run, and what they read."""
    node = value.producer()
    if node in steps or value in leaves:
        return True
    if node is None or not is_op(node, *_POINTWISE) or ed.facts.constant(value) is not None:
        leaves.append(value)
        return True
    if depth > _LONGEST or not all(
        _trace(ed, x, steps, leaves, depth + 1) for x in node.inputs if x is not None
    ):
        return False
    steps.append(node)
    return True


def _outline(
    ed: Editor, nodes: list[ir.Node], arguments: list[ir.Value], scalars: list[ir.Value]
) -> ir.Function:
    names = ["a", "b", "c", *(f"extra{n}" for n in range(len(arguments) - 3))]
    formals = [ir.Value(name=name) for name in names]
    inside: dict[ir.Value | None, ir.Value | None] = {
        None: None,
        **dict(zip(arguments, formals, strict=True)),
    }
    body = []
    for value in scalars:
        number = np.asarray(ed.facts.constant(value))
        body.append(ir.node("Constant", [], {"value": ir.tensor(number)}))
        inside[value] = body[-1].outputs[0]
    for node in nodes:
        inputs = [inside[value] for value in node.inputs]
        # By position, as one tensor may be passed for several of a, b and c.
        if node is nodes[0]:
            inputs[:2] = formals[:2]
        elif node is nodes[-1]:
            inputs[1] = formals[2]
        body.append(ir.node(node.op_type, inputs, dict(node.attributes)))
        inside[node.outputs[0]] = body[-1].outputs[0]
    imports = {"": ed.model.opset_imports[""]}
    graph = ir.Graph(formals, body[-1].outputs, nodes=body, opset_imports=imports)
    return ir.Function(DOMAIN, f"GemmGemm{len(ed.model.functions)}", graph=graph, attributes=[])
