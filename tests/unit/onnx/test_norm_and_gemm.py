import pytest
from onnx_graphs import assert_missed, check, noise, only, ops, parse

RMS = """sq = Pow(t, two) m = ReduceMean(sq, axes) e = Add(m, eps) r = Sqrt(e) i = Reciprocal(r)
    n = Mul(t, i) y = Mul(w, n)"""
LAYER = """mu = ReduceMean(t, axes) d = Sub(t, mu) sq = Mul(d, d) m = ReduceMean(sq, axes) e = Add(eps, m)
    r = Sqrt(e) n = Div(d, r) z = Mul(n, w) y = Add(z, bias)"""


def norm(body, *, skip="B,S,8", outputs="", before="", **weights):
    text = f"""g (float[B,S,8] x, float[{skip}] skip) => (float[B,S,8] y{outputs}) {{
        t = Add(x, skip) {before} {body} }}"""
    return parse(
        text,
        23,
        **({"w": noise(8), "bias": noise(8, seed=1), "two": 2.0, "eps": 0.1, "axes": [-1]} | weights),
    )


@pytest.mark.parametrize("skip", ["B,S,8", "1,S,8", "S,8"])
@pytest.mark.parametrize(
    ("body", "op_type"),
    [
        (RMS, "SkipSimplifiedLayerNormalization"),
        ("y = RMSNormalization<epsilon=0.1>(t, w)", "SkipSimplifiedLayerNormalization"),
        (LAYER, "SkipLayerNormalization"),
        ("y = LayerNormalization<epsilon=0.1>(t, w)", "SkipLayerNormalization"),
    ],
)
def test_skip_norm_returns_the_sum_as_output_3(body, op_type, skip):
    fused, report = check(norm(body, skip=skip, outputs=", float[B,S,8] t"))
    node, attributes = only(fused, op_type)
    assert (report.counts["skip_norm"], ops(fused), node.output) == (1, [op_type], ["y", "", "", "t"])
    assert attributes == {"epsilon": pytest.approx(0.1)}


def test_the_default_epsilon_is_the_standard_one():
    tiny = {"x": noise(2, 5, 8) * 1e-3, "skip": noise(2, 5, 8, seed=1) * 1e-3}
    assert check(norm("y = LayerNormalization(t, w)"), tiny)[1].counts["skip_norm"] == 1


def test_a_user_of_the_sum_that_runs_before_the_norm():
    model = norm(
        "y = LayerNormalization(t, peak)", before="peak = ReduceMax<keepdims=0>(t, axes)", axes=[0, 1]
    )
    assert check(model)[1].counts["skip_norm"] == 1


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (norm(RMS, skip="B,1,8"), "both must be"),
        (norm("y = LayerNormalization<axis=1>(t, w)", w=noise(5, 8)), "from axis 1"),
        (norm("y, mean = LayerNormalization(t, w)", outputs=", float[B,S,1] mean"), "another user"),
    ],
)
def test_skip_norm_near_misses(model, reason):
    assert_missed(check(model)[1], "skip_norm", reason)


@pytest.mark.parametrize(
    "model",
    [
        norm(RMS, two=4.0),
        norm(RMS, axes=[1]),
        norm(RMS, w=noise(5, 8)),
        norm(LAYER, outputs=", float[B,S,1] r"),
    ],
)
def test_what_only_resembles_a_norm_is_left(model):
    fused, report = check(model)
    assert report.counts["skip_norm"] == 0
    assert "Sqrt" in ops(fused)


def mlp(body, outputs="", x="B,S,8"):
    text = f"g (float[{x}] x) => (float[{x}] y{outputs}) {{ {body} }}"
    return parse(text, w=noise(8, 6) / 3, w2=noise(8, 6, seed=1), u=noise(6, 8), bias=noise(6), half=0.5)


@pytest.mark.parametrize(
    "model",
    [
        mlp("h = MatMul(x, w) y = MatMul(h, u)"),
        mlp("h = MatMul(x, w) a = LeakyRelu<alpha=0.3>(h) y = MatMul(a, u)"),
        mlp("h = MatMul(x, w) b = Add(bias, h) e = Erf(b) s = Mul(e, half) a = Mul(b, s) y = MatMul(a, u)"),
        mlp("h = Gemm<alpha=0.5>(x, w, bias) a = Relu(h) y = Gemm<transB=1>(a, w)", x="S,8"),
    ],
)
def test_gemm_gemm_is_opt_in(model):
    assert check(model)[1].counts["gemm_gemm"] == 0
    fused, report = check(model, gemm_gemm=True)
    assert report.counts["gemm_gemm"] == 1
    assert [node.domain for node in fused.graph.node] == ["rowmax"]
    assert not check(model, gemm_gemm=True, expand=True)[0].functions


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (mlp("h = MatMul(x, w) a = Relu(h) y = MatMul(a, u)", ", float[B,S,6] a"), "another user"),
        (mlp("h = MatMul(x, w) i = MatMul(x, w2) a = Mul(h, i) y = MatMul(a, u)"), "more than one product"),
        (mlp("h = MatMul(x, w) m = ReduceMax(x) a = Sub(h, m) y = MatMul(a, u)"), "not a scalar or a bias"),
    ],
)
def test_gemm_gemm_near_misses(model, reason):
    assert_missed(check(model, gemm_gemm=True)[1], "gemm_gemm", reason)
