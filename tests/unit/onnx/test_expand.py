import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_close, check, noise, ops, parse, random_feeds, session

from rowmax.errors import LoweringError
from rowmax.onnx import fuse

NEW = {
    "Attention",
    "RotaryEmbedding",
    "RMSNormalization",
    "TensorScatter",
    "LinearAttention",
    "FlexAttention",
}
ANY3, ANY4 = "float[?,?,?]", "float[?,?,?,?]"
CACHED = f"{ANY3} y, {ANY4} ck, {ANY4} cv"


def graph(inputs, outputs, call, opset=18, **weights):
    return parse(f"g ({inputs}) => ({outputs}) {{ {call} }}", opset, **weights)


def assert_elementary(model):
    assert [entry.domain for entry in model.opset_import] == [""]
    assert not NEW & set(ops(model))
    assert not model.functions


def check_expanded(model, feeds=None):
    assert_elementary(check(model, feeds, expand=True)[0])


QKV = "float[B,S,16] q, float[B,T,16] k, float[B,T,16] v"
SELF = QKV.replace("T", "S")
PAST = "float[B,2,P,8] pk, float[B,2,P,8] pv"
MHA = "com.microsoft.MultiHeadAttention<num_heads=2"


@pytest.mark.parametrize(
    ("inputs", "call", "feeds"),
    [
        (QKV, f"y = {MHA}, scale=0.2>(q, k, v)", {}),
        (QKV.replace("16] v", "12] v") + ", float[44] b", f"y = {MHA}>(q, k, v, b)", {}),
        (SELF, f"y = {MHA}, unidirectional=1>(q, k, v)", {}),
        (QKV, f"y = {MHA}, unidirectional=1>(q, k, v)", {}),
        (f"{QKV}, int32[B] m", f"y = {MHA}>(q, k, v, , m)", {"m": np.int32([7, 3])}),
        (
            f"{QKV}, int32[B,T] m",
            f"y = {MHA}, mask_filter_value=-2.0>(q, k, v, , m)",
            {"m": np.tri(2, 7, 2, "i")},
        ),
        (f"{QKV}, int32[B,S,T] m, float[1,2,S,T] b", f"y = {MHA}>(q, k, v, , m, b)", {}),
        ("float[B,S,16] q, float[B,2,T,8] k, float[B,2,T,8] v, float[48] b", f"y = {MHA}>(q, k, v, b)", {}),
        (SELF, f"y, ck, cv = {MHA}>(q, k, v)", {}),
        (f"{SELF}, {PAST}", f"y, ck, cv = {MHA}, unidirectional=1>(q, k, v, , , , pk, pv)", {}),
    ],
)
def test_multi_head_attention(inputs, call, feeds):
    check_expanded(graph(inputs, CACHED if "ck" in call else f"{ANY3} y", call), feeds)


def test_multi_head_attention_with_packed_operands():
    """onnxruntime's CPU kernel takes no packed operands, so it gets them unpacked."""
    packed = noise(2, 5, 2, 3, 8)
    q, k, v = (packed[:, :, :, n].reshape(2, 5, 16) for n in range(3))
    expected = session(graph(SELF, f"{ANY3} y", f"y = {MHA}>(q, k, v)")).run(None, {"q": q, "k": k, "v": v})
    for inputs, call, feeds in [
        ("float[B,S,2,3,8] x", "x", {"x": packed}),
        ("float[B,S,16] q, float[B,S,2,2,8] x", "q, x", {"q": q, "x": packed[:, :, :, 1:]}),
    ]:
        expanded, _ = fuse(graph(inputs, f"{ANY3} y", f"y = {MHA}>({call})"), expand=True)
        assert_close(session(expanded).run(None, feeds), expected)


STEPS = {  # new tokens, cache rows, each row's total length
    "prompt": (5, 0, [5, 5]),
    "padded prompt": (5, 0, [5, 3]),
    "token": (1, 6, [7, 7]),
    "ragged token": (1, 6, [7, 4]),
    "roomy cache": (1, 9, [5, 3]),
    "second prompt": (3, 4, [7]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("attributes", "extra"),
    [
        ("", ""),
        (", local_window_size=2, scale=0.3, softcap=1.5", ""),
        (", causal=0", ""),
        (", do_rotary=1", ", cos, sin"),
        (", do_rotary=1, rotary_interleaved=1", ", cos, sin, ids"),
        (", smooth_softmax=1", ""),
        ("", ", , , , bias, sinks"),
    ],
)
def test_group_query_attention(attributes, extra, step):
    new, rows, lengths = STEPS[step]
    inputs = """float[B,S,64] q, float[B,S,32] k, float[B,S,32] v, float[B,2,P,16] pk, float[B,2,P,16] pv,
        int32[B] last, int32 total, int64[B,S] ids, float[B,1,S,T] bias, float[4] sinks"""
    call = f"""y, ck, cv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>
        (q, k, v, pk, pv, last, total{extra})"""
    model = graph(inputs, CACHED, call, cos=noise(16, 8), sin=noise(16, 8, seed=1))
    feeds = random_feeds(model, B=len(lengths), S=new, P=rows, T=max(lengths))
    feeds |= {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), np.int32)}
    expanded, _ = fuse(model, expand=True)
    assert_elementary(expanded)
    onnx.checker.check_model(expanded, full_check=True)
    (y, *cache), (expected, *expected_cache) = (session(item).run(None, feeds) for item in (expanded, model))
    # What a padding token sees through a window differs between onnxruntime's own kernels.
    compared = np.arange(new) < np.array(lengths)[:, None] if "window" in attributes else ...
    assert_close([y[compared], *cache], [expected[compared], *expected_cache])


def test_group_query_attention_with_packed_operands_and_no_past():
    call = (
        "y, ck, cv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(x, , , , , last, total)"
    )
    check_expanded(graph("float[B,S,64] x", CACHED, call, last=np.int32([4, 4]), total=np.int32(5)))


def test_packed_multi_head_attention():
    """onnxruntime has this operator only on GPUs, so each sequence goes through its MultiHeadAttention."""
    model = graph(
        "float[T,16] q, float[T,16] k, float[T,16] v, float[48] b, "
        "int32[B,S] offsets, int32[3] bounds, float[B,2,S,S] m",
        "float[T,16] y",
        "y = com.microsoft.PackedMultiHeadAttention<num_heads=2>(q, k, v, b, offsets, bounds, m)",
    )
    feeds = random_feeds(model) | {
        "offsets": np.int32([[0, 1, 5, 6, 7], [8, 9, 2, 3, 4]]),
        "bounds": np.int32([0, 2, 7]),
    }
    (y,) = session(fuse(model, expand=True)[0]).run(None, feeds)
    one = session(
        graph(f"{SELF}, float[48] b, float[1,2,S,S] m", f"{ANY3} y", f"y = {MHA}>(q, k, v, b, , m)")
    )
    for n, (start, stop) in enumerate([(0, 2), (2, 7)]):
        parts = {name: feeds[name][None, start:stop] for name in "qkv"}
        bias = feeds["m"][None, n, :, : stop - start, : stop - start]
        assert_close([y[None, start:stop]], one.run(None, parts | {"b": feeds["b"], "m": bias}))


@pytest.mark.parametrize("ids", ["B,S", "1"])
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        ("B,S,16", "interleaved=0"),
        ("B,S,T", "interleaved=1"),
        ("B,3,S,8", "interleaved=1"),
        ("B,S,32", "num_heads=2, rotary_embedding_dim=8"),
        ("B,2,S,16", "num_heads=2, rotary_embedding_dim=8"),
    ],
)
def test_rotary_embedding(x, attributes, ids):
    call = f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, ids, cos, sin)"
    model = graph(
        f"float[{x}] x, int64[{ids}] ids", f"float[{x}] y", call, cos=noise(16, 4), sin=noise(16, 4, seed=1)
    )
    check_expanded(model, random_feeds(model, T=24))


@pytest.mark.parametrize("size", [1.0, 1e-4])
@pytest.mark.parametrize(
    "call",
    [
        "SkipLayerNormalization(x, skip, w)",
        "SkipLayerNormalization<epsilon=0.1>(x, skip, w, beta, bias)",
        "SkipSimplifiedLayerNormalization(x, skip, w)",
        "SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, w, bias)",
    ],
)
def test_skip_normalisation(call, size):
    inputs = "float[B,S,8] x, float[B,S,8] skip, float[8] w, float[8] beta, float[8] bias"
    model = graph(inputs, f"{ANY3} y, {ANY3} total", f"y, , , total = com.microsoft.{call}")
    check_expanded(model, {"x": noise(2, 5, 8) * size, "skip": noise(2, 5, 8, seed=1) * size})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (f"y = {MHA}, colour=1>(q, k, v)", "attribute colour=1"),
        (f"y = {MHA}>(q, k, v, , , , , , q)", "input 8"),
        (f"z, , , y = {MHA}>(q, k, v)", "output 3"),
        ("y = com.microsoft.MultiHeadAttention(q, k, v)", "num_heads is 0"),
        ("y = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(q, k, v)", "lacks its input"),
    ],
)
def test_what_cannot_be_expanded_is_named(call, message):
    with pytest.raises(LoweringError, match=message):
        fuse(graph(QKV, f"{ANY3} y", call), expand=True)


@pytest.mark.parametrize("opset", [23, 24, 25, 26])
def test_standard_operators(opset):
    call = """n = RMSNormalization(q, w) r = RotaryEmbedding<num_heads=2>(n, cos, cos)
        y, ck, cv = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1, softcap=2.0>(r, k, v, m, pk, pv)"""
    inputs = f"{SELF}, {PAST}, float[16] w, float[B,S,4] cos, float[S,8] m"
    check_expanded(graph(inputs, CACHED, call, opset))


@pytest.mark.parametrize("call", ["(cache, new)", "(cache, new, at)", '<mode="circular">(cache, new, late)'])
def test_tensor_scatter(call):
    inputs = "float[B,2,T,4] cache, float[B,2,P,4] new"
    check_expanded(graph(inputs, f"{ANY4} y", f"y = TensorScatter{call}", 24, at=[1, 4], late=[6, 12]))


@pytest.mark.parametrize(
    ("inputs", "outputs", "call"),
    [
        (
            SELF,
            f"{ANY3} y, {ANY4} s",
            'y, s = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(q, k, v)',
        ),
        ("float[B,4,S] x, float[4,1,3] w", f"{ANY3} y, {ANY3} s", "y, s = CausalConvWithState(x, w)"),
        (
            "float[B,2,S,8] q",
            f"{ANY4} y",
            f"y = ai.onnx.preview.FlexAttention"
            f"<score_mod = m ({ANY4} s) => ({ANY4} t) {{ t = Tanh(s) }}>(q, q, q)",
        ),
    ],
)
def test_operators_that_onnxruntime_lacks(inputs, outputs, call):
    model = graph(inputs, outputs, call, 27)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.preview", 1))
    expanded, _ = fuse(model, expand=True)
    assert_elementary(expanded)
    feeds = random_feeds(model)
    assert_close(session(expanded).run(None, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_a_subgraph_may_have_any_names_and_read_the_outer_graph():
    mod = f"m ({ANY4} s) => ({ANY4} t) {{ t = Mul(s, w) }}"
    call = f"y = ai.onnx.preview.FlexAttention<prob_mod = {mod}>(q, q, q)"
    model = graph("float[B,2,S,8] q, float[S] w", f"{ANY4} y", call, 27)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.preview", 1))
    (q, w) = random_feeds(model).values()
    expanded, _ = fuse(onnx.compose.add_prefix(model, "/a.b/"), expand=True)
    weights = np.exp(q @ q.swapaxes(2, 3) / np.float32(8**0.5))
    expected = weights / weights.sum(-1, keepdims=True) * w @ q
    assert_close(session(expanded).run(None, {"/a.b/q": q, "/a.b/w": w}), [expected])
