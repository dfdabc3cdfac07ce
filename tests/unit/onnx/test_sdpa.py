import numpy as np
import pytest
from onnx_graphs import LOWEST, assert_missed, check, only, ops, parse, random_feeds, session

from rowmax.onnx import fuse

QKV = "float[B,4,S,8] q, float[B,4,T,8] k, float[B,4,T,6] v"
KEYS = "kt = Transpose<perm=[0,1,3,2]>(k)"
SCORES = "s = MatMul(q, kt)"
WEIGHTS = "p = Softmax<axis=-1>(s)"


def attention(
    scores=SCORES, *, keys=KEYS, weights=WEIGHTS, inputs=QKV, outputs="float[?,?,?,?] y", opset=18, **more
):
    text = f"g ({inputs}) => ({outputs}) {{ {keys} {scores} {weights} [context] y = MatMul(p, v) }}"
    return parse(text, opset, **({"c": 0.3, "zero": 0.0, "cap": 2.0} | more))


@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        (SCORES, 1.0),
        ("a = Mul(q, c) s = MatMul(a, kt)", 0.3),
        ("a = Div(q, c) s = MatMul(a, kt)", 1 / 0.3),
        ("a = Mul(c, kt) s = MatMul(q, a)", 0.3),
        ("a = MatMul(q, kt) s = Div(a, c)", 1 / 0.3),
        ("a = Mul(q, c) b = Div(kt, cap) d = MatMul(a, b) s = Mul(c, d)", 0.045),
        ("r = Sqrt(cap) a = MatMul(q, kt) s = Div(a, r)", 0.5**0.5),
    ],
)
def test_the_scale_is_found_wherever_it_is(scores, scale):
    fused, report = check(attention(scores))
    assert ops(fused) == ["Attention"]
    assert only(fused, "Attention")[1] == {"scale": pytest.approx(scale)}
    assert report.counts == dict.fromkeys(report.counts, 0) | {"sdpa": 1}


@pytest.mark.parametrize("shape", ["B,1,1,T", "B,4,S,T", "S,T", "T", "4,S,T", "B,1,S,1", "1"])
def test_additive_masks_broadcast(shape):
    model = attention("a = MatMul(q, kt) s = Add(m, a)", inputs=f"{QKV}, float[{shape}] m")
    assert check(model)[1].counts["sdpa"] == 1


@pytest.mark.parametrize("fill", [float(LOWEST), -1e9, -np.inf])
@pytest.mark.parametrize("where", ["m, a, fill", "m, fill, a"])
def test_overwritten_scores_with_an_empty_row(where, fill):
    model = attention(
        f"a = MatMul(q, kt) s = Where({where})",
        weights="w = Softmax(s) nan = IsNaN(w) p = Where(nan, zero, w)",
        inputs=f"{QKV}, bool[B,1,S,T] m",
        fill=fill,
    )
    mask = random_feeds(model)["m"]
    mask[0, 0, 1], mask[1, 0, 2] = False, True
    assert check(model, {"m": mask})[1].counts["sdpa"] == 1


def test_a_row_of_the_lowest_float_still_averages_the_values():
    model = attention("a = MatMul(q, kt) s = Add(a, m)", inputs=f"{QKV}, float[B,1,1,T] m")
    assert check(model, {"m": np.full((2, 1, 1, 7), float(LOWEST), np.float32)})[1].counts["sdpa"] == 1


def test_softcap_and_two_masks():
    scores = """a = MatMul(q, kt) b = Mul(a, c) d = Div(b, cap) e = Tanh(d) f = Mul(e, cap)
        h = Add(f, m) s = Add(n, h)"""
    fused, _ = check(attention(scores, inputs=f"{QKV}, float[S,T] m, float[B,1,1,T] n"))
    assert only(fused, "Attention")[1] == {"scale": pytest.approx(0.3), "softcap": 2.0}


def test_keys_as_bshd():
    inputs = "float[B,4,S,8] q, float[B,T,4,8] k, float[B,4,T,6] v"
    assert check(attention(keys="kt = Transpose<perm=[0,2,3,1]>(k)", inputs=inputs))[1].counts["sdpa"] == 1


RESHAPES = "a3 = Reshape(k, merge) b3 = Transpose<perm=[0,2,1]>(a3) kt = Reshape(b3, split)"
STATIC = "float[2,4,5,8] q, float[2,4,7,8] k, float[2,4,7,6] v"


def test_keys_transposed_between_reshapes():
    fused, _ = check(attention(keys=RESHAPES, inputs=STATIC, merge=[-1, 7, 8], split=[2, 4, 8, 7]))
    assert ops(fused) == ["Attention"]


def test_one_head_of_rank_3():
    model = attention(
        "a = MatMul(q, kt) s = Add(a, m)",
        keys="kt = Transpose<perm=[0,2,1]>(k)",
        inputs="float[B,S,8] q, float[B,T,8] k, float[B,T,6] v, float[B,S,T] m",
        outputs="float[B,S,6] y",
    )
    assert check(model)[1].counts["sdpa"] == 1


def test_one_key_head_serves_all_query_heads():
    assert check(attention(inputs=QKV.replace("4,T", "1,T")))[1].counts["sdpa"] == 1


def test_half_precision_with_a_float_softmax():
    model = attention(
        weights="a = Cast<to=1>(s) b = Softmax(a) p = Cast<to=10>(b)",
        inputs=QKV.replace("float", "float16"),
        outputs="float16[B,4,S,6] y",
    )
    fused, _ = check(model, tolerance=3e-3)
    assert only(fused, "Attention")[1]["softmax_precision"] == 1


@pytest.mark.parametrize("opset", [7, 11, 13, 23])
def test_old_opsets(opset):
    fused, _ = check(attention(weights="p = Softmax<axis=3>(s)", opset=opset))
    assert ops(fused) == ["Attention"]


NEAR_MISSES = {
    "over axis 2": attention(weights="p = Softmax<axis=2>(s)"),
    "reshaped around the Softmax": attention(weights="p = Softmax<axis=2>(s)", opset=11),
    "another user: the graph's outputs": attention(outputs="float[B,4,S,6] y, float[B,4,S,T] p"),
    "another user: Relu": attention(f"{SCORES} r = Relu(s)", outputs="float[B,4,S,6] y, float[B,4,S,T] r"),
    "must be positive": attention("a = MatMul(q, kt) s = Mul(a, c)", c=-0.3),
    "the scale is 0": attention("a = MatMul(q, kt) s = Mul(a, zero)"),
    "Mul gives s": attention("a = MatMul(q, kt) s = Mul(a, c)", c=np.float32([1, 2, 3, 4]).reshape(4, 1, 1)),
    "Add gives b": attention("a = MatMul(q, kt) b = Add(a, m) s = Mul(b, c)", inputs=f"{QKV}, float[S,T] m"),
    "Div gives s": attention("a = MatMul(q, kt) s = Div(c, a)"),
    "overwritten with -3.0": attention(
        "a = MatMul(q, kt) s = Where(m, a, c)", inputs=f"{QKV}, bool[S,T] m", c=-3.0
    ),
    "changed after the Softmax": attention(weights="w = Softmax(s) nan = IsNaN(w) p = Where(nan, c, w)"),
    "neither BHSd nor BSHd": attention(
        keys="kt = Transpose<perm=[1,0,3,2]>(k)",
        inputs="float[B,4,S,8] q, float[4,B,T,8] k, float[B,4,T,6] v",
    ),
    "is not a transpose": attention(keys=RESHAPES, inputs=STATIC, merge=[-1, 8, 7], split=[2, 4, 8, 7]),
    "batch sizes may differ": attention(inputs="float[B,4,S,8] q, float[1,4,T,8] k, float[1,4,T,6] v"),
    "may widen the scores": attention(
        "a = MatMul(q, kt) s = Add(a, m)", inputs=QKV.replace("B", "1") + ", float[B,1,S,T] m"
    ),
    "broadcast to [1, B, 4, S, T]": attention(
        "a = MatMul(q, kt) s = Where(m, a, fill)",
        inputs=f"{QKV}, bool[S,T] m",
        outputs="float[1,B,4,S,6] y",
        fill=np.full([1] * 5, -1e9, np.float32),
    ),
    "broadcast to [B, 4, S, T]": attention(
        "a = MatMul(q, kt) s = Add(a, m)", inputs=QKV.replace("T,8", "1,8") + ", float[S,T] m"
    ),
    "DOUBLE": attention(inputs=QKV.replace("float", "double"), outputs="double[B,4,S,6] y"),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses_keep_their_numbers(reason):
    _, report = check(NEAR_MISSES[reason])
    assert_missed(report, "sdpa", reason)
    assert [miss.node for miss in report.near_misses] == ["context"]


def test_an_initializer_that_may_be_fed_is_not_a_constant():
    model = attention("a = MatMul(q, kt) s = Mul(a, c)", inputs=f"{QKV}, float c")
    assert check(model, {"c": np.array(2, np.float32)})[1].counts["sdpa"] == 0


def test_transposed_keys_with_another_user_survive():
    fused, _ = check(attention(outputs="float[B,4,S,6] y, float[B,4,8,T] kt"))
    assert sorted(ops(fused)) == ["Attention", "Transpose"]


@pytest.mark.parametrize("flag", [True, False])
def test_attention_inside_a_branch(flag):
    model = parse(f"""g (bool flag, {QKV}) => (float[B,4,S,6] y) {{
        {KEYS}
        y = If<then_branch = t () => (float[B,4,S,6] a) {{ {SCORES} {WEIGHTS} a = MatMul(p, v) }},
               else_branch = e () => (float[B,4,S,6] b) {{ r = MatMul(q, kt) b = MatMul(r, v) }}>(flag) }}""")
    assert check(model, {"flag": np.array(flag)})[1].counts["sdpa"] == 1


def test_fusing_twice_changes_no_number():
    model = attention("a = MatMul(q, kt) s = Add(m, a)", inputs=f"{QKV}, float[B,1,1,T] m")
    once, _ = fuse(model)
    twice, report = check(once)
    assert not any(report.counts.values())
    assert session(twice).get_outputs()[0].name == "y"
