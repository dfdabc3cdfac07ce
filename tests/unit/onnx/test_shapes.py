import onnx
import pytest
from onnx_graphs import SIZES, parse, random_feeds, session

from rowmax.onnx import sizes
from rowmax.onnx.fusion import fuse_ir
from rowmax.onnx.loader import load


@pytest.mark.parametrize(
    ("left", "right", "equal"),
    [
        ("past + seq", "seq + past", True),
        ("2*(past + seq)", "seq*2 + past + past", True),
        ("past + seq", "past + seq + 1", False),
        ("batch-size", "batch-size", True),
        ("past*seq", "past + seq", False),
        (None, None, False),
        (-1, -1, False),
    ],
)
def test_sizes_compare_algebraically(left, right, equal):
    assert (sizes.parse(left) == sizes.parse(right)) == equal


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Concat<axis=1>(x, z)", ["B", "P + S", 8]),
        ("y = Reshape(x, flat)", ["B", "8*S"]),
        ("y = Flatten<axis=2>(x)", ["B*S", 8]),
        ("c = Concat<axis=1>(x, z) n = Shape<start=1, end=2>(x) y = Slice(c, n, far, one)", ["B", "P", 8]),
        ("c = Concat<axis=1>(x, z) n = Shape<start=1, end=2>(x) y = Slice(c, zero, n, one)", ["B", "S", 8]),
        ("y = Slice(x, one, far, one)", ["B", None, 8]),
        ("y = Slice(x, zero, far, two, two)", ["B", "S", 4]),
        ("s = Shape(x) t = Mul(s, two) h = Div(t, two) y = ConstantOfShape(h)", ["B", "S", 8]),
        ("s = Shape(x) e = Equal(s, minus) t = Where(e, one, s) y = Expand(unit, t)", ["B", "S", 8]),
        ("s = Shape(x) t = Slice(s, before, before, zero, minus) y = ConstantOfShape(t)", ["B"]),
        ("s = Shape(z) y = Tile(x, s)", ["B**2", "P*S", 64]),
        ("t = Transpose<perm=[0,2,1]>(z) y = MatMul(x, t)", ["B", "S", "P"]),
    ],
)
def test_inferred_shapes_are_those_of_a_run(body, expected):
    constants = {"flat": [0, -1], "far": [2**63 - 1], "zero": [0], "one": [1], "two": [2], "minus": [-1]}
    constants["before"] = [-9]
    model = parse(f"g (float[B,S,8] x, float[B,P,8] z) => (float y) {{ {body} }}", unit=1.0, **constants)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    inferred = load(model)
    fuse_ir(inferred)
    assert [getattr(dim, "value", dim) for dim in inferred.graph.outputs[0].shape] == expected
    (y,) = session(model).run(None, random_feeds(model))
    for dim, size in zip(expected, y.shape, strict=True):
        assert dim is None or eval(str(dim), dict(SIZES)) == size
