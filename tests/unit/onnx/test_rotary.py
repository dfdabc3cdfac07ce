import numpy as np
import pytest
from onnx_graphs import assert_missed, check, noise, only, ops, parse

INV_FREQ = np.float32([1, 0.1, 0.01, 0.001])
HALVES = "lo = Slice(x, start, middle, last) hi = Slice(x, middle, end, last)"
BY_PRODUCT = "u = Unsqueeze(p, ax2) f = Mul(u, inv)"
BY_MATMUL = "u = Unsqueeze(p, ax1) t = MatMul(inv, u) f = Transpose<perm=[0,2,1]>(t)"
EXPANDED = "b = Shape<end=1>(x) to = Concat<axis=0>(b, rest) e = Expand(inv, to)" + BY_MATMUL.replace(
    "(inv", "(e"
)
TABLES = "both = Concat<axis=-1>(f, f) c = Cos(both) s = Sin(both)"


def rotary(angles=BY_PRODUCT, *, tables=TABLES, halves=HALVES, x="B,3,S,8", ids="B,S", inputs="", **weights):
    text = f"""g (float[{x}] x, int64[{ids}] ids{inputs}) => (float[{x}] y) {{
        p = Cast<to=1>(ids) {angles} {tables} cos = Unsqueeze(c, heads) sin = Unsqueeze(s, heads)
        {halves} minus = Neg(hi) turned = Concat<axis=-1>(minus, lo)
        left = Mul(x, cos) right = Mul(sin, turned) y = Add(right, left) }}"""
    slices = {"start": [0], "middle": [4], "end": [2**63 - 1], "last": [-1]}
    return parse(text, **(slices | {"inv": INV_FREQ, "ax1": [1], "ax2": [2], "heads": [1]} | weights))


@pytest.mark.parametrize(
    "model",
    [
        rotary(),
        rotary(ids="1,S"),
        rotary(x="B,S,3,8", heads=[2]),
        rotary(halves="lo, hi = Split<axis=3, num_outputs=2>(x)"),
        rotary(BY_MATMUL, inv=INV_FREQ.reshape(1, 4, 1)),
        rotary(EXPANDED, inv=INV_FREQ.reshape(1, 4, 1), rest=[4, 1]),
        rotary(tables=TABLES.replace("c = Cos(both)", "c0 = Cos(both) c = Mul(c0, gain)"), gain=1.2),
    ],
)
def test_rotary_and_its_cache(model):
    batch = model.graph.input[1].type.tensor_type.shape.dim[0].dim_value or 2
    fused, report = check(model, {"ids": np.int64([[-1, 0, 3, 70000, 2], [9, 8, 7, 6, 5]])[:batch]})
    assert (report.counts["rotary"], report.counts["cos_sin_cache"]) == (1, 1)
    assert not {"Neg", "MatMul", "Slice"} & set(ops(fused))
    assert len(only(fused, "RotaryEmbedding")[0].input) == 3


LOOK_UP = "c = Gather(table, ids) s = Gather(table, ids)"


def test_tables_with_equal_halves():
    _, report = check(rotary(tables=LOOK_UP, table=np.tile(noise(200, 4), 2)))
    assert (report.counts["rotary"], report.counts["cos_sin_cache"]) == (1, 0)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (rotary(tables=LOOK_UP, table=noise(200, 8)), "halves of table may differ"),
        (rotary(tables="", inputs=", float[B,S,8] c, float[B,S,8] s"), "halves of c may differ"),
        (rotary(tables="h = Neg(f)" + TABLES.replace("(f, f)", "(f, h)")), "halves of both may differ"),
        (rotary(middle=[3]), "not the two halves"),
        (rotary(halves="hi = Slice(x, start, middle, last) lo = Slice(x, middle, end, last)"), "not the two"),
        (rotary(x="1,3,S,8"), "may not fit"),
    ],
)
def test_rotary_near_misses(model, reason):
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()
    assert_missed(check(model)[1], "rotary", reason)


@pytest.mark.parametrize(
    "model",
    [
        rotary(EXPANDED, inv=np.float32([[[0.5]]]), rest=[4, 1]),
        rotary(EXPANDED, inv=INV_FREQ.reshape(1, 4, 1), rest=[4, 1], ids="1,S"),
        rotary(BY_MATMUL, inv=noise(2, 4, 1), x="2,3,S,8", ids="2,S"),
    ],
)
def test_the_expansion_of_inv_freq_is_checked(model):
    _, report = check(model)
    assert report.counts["rotary"] == 1
    assert_missed(report, "cos_sin_cache", "must be [1 or B, F, 1]")
