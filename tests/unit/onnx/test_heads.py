import numpy as np
import onnx
import pytest
from onnx_graphs import LOWEST, assert_missed, check, only, ops, parse, random_feeds

INPUTS = "float[B,6,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, float[B,2,P,8] pk, float[B,2,P,8] pv"
OUTPUTS = "float[B,6,S,8] y, float[B,2,?,8] ck, float[B,2,?,8] cv"
CONSTANTS = {"i0": 0, "i1": 1, "ax0": [0], "ax1": [1], "ax2": [2], "zero": 0.0, "low": float(LOWEST)}
SIZES = """b = Shape<end=1>(q) seq = Shape<start=2, end=3>(q) past = Shape<start=2, end=3>(pk)
    tk = Add(past, seq) tv = Add(seq, past) n = Squeeze(seq) start = Squeeze(past) total = Squeeze(tk)"""


def repeat(x, axis="ax2", counts=(2, 3)):
    return f"""c{x} = Concat<axis=-2>(p{x}, {x}) u{x} = Unsqueeze(c{x}, {axis})
        h{x} = Constant<value_ints={list(counts)}>() d{x} = Constant<value_ints=[8]>()
        a{x} = Constant<value_ints=[6]>()
        wide{x} = Concat<axis=0>(b, h{x}, t{x}, d{x}) e{x} = Expand(u{x}, wide{x})
        flat{x} = Concat<axis=0>(b, a{x}, t{x}, d{x}) r{x} = Reshape(e{x}, flat{x})"""


def decoder(body="y = Attention(q, rk, rv)", *, k=None, inputs=INPUTS, outputs=OUTPUTS, **weights):
    text = f"g ({inputs}) => ({outputs}) {{ {SIZES} {k or repeat('k')} {repeat('v')} {body} }}"
    return parse(text, 23, **(CONSTANTS | weights))


def test_gqa_takes_the_cache_and_keeps_the_attributes():
    fused, report = check(decoder("y = Attention<scale=0.2, softcap=3.0, softmax_precision=1>(q, rk, rv)"))
    node, attributes = only(fused, "Attention")
    assert (report.counts["gqa"], ops(fused)) == (1, ["Attention"])
    assert (node.input, node.output) == (["q", "k", "v", "", "pk", "pv"], ["y", "ck", "cv"])
    assert attributes == {"scale": pytest.approx(0.2), "softcap": 3.0, "softmax_precision": 1}


@pytest.mark.parametrize("causal", [0, 1])
def test_gqa_forgets_a_stated_number_of_repeated_heads(causal):
    model = decoder(f"y = Attention<q_num_heads=6, kv_num_heads=6, is_causal={causal}>(q, rk, rv)")
    assert check(model)[1].counts["gqa"] == 1


def test_a_top_left_causal_node_does_not_take_the_cache():
    fused, report = check(decoder("y = Attention<is_causal=1>(q, rk, rv)"))
    assert (report.counts["gqa"], only(fused, "Attention")[0].input) == (1, ["q", "ck", "cv"])


def test_the_scores_output_and_other_users_survive():
    body = (
        "m = ReduceMax<keepdims=0>(ck) x = Mul(q, m) y, , , s = Attention<qk_matmul_output_mode=3>(x, rk, rv)"
    )
    model = decoder(body, outputs=f"{OUTPUTS}, float[B,6,S,?] s, float[B,6,?,8] rv")
    assert check(model)[1].counts["gqa"] == 1


def test_heads_that_are_tiled_are_not_grouped():
    assert_missed(check(decoder(k=repeat("k", "ax1", (3, 2))))[1], "gqa", "may not repeat each head")


def test_only_the_values_are_repeated():
    model = decoder(
        k="ck = Concat<axis=2>(pk, k) rk = Concat<axis=1>(ck, ck, ck)", outputs="float[B,6,S,8] y"
    )
    assert_missed(check(model)[1], "gqa", "not those of both")


def test_caches_of_different_lengths_stay_outside():
    inputs = "float[B,6,S,8] q, float[B,6,S,8] k, float[B,6,P,8] v, float[B,6,P,8] pk, float[B,6,S,8] pv"
    body = "ck = Concat<axis=2>(pk, k) cv = Concat<axis=2>(pv, v) y = Attention(q, ck, cv)"
    fused, _ = check(parse(f"g ({inputs}) => (float[B,6,S,8] y) {{ {body} }}", 23))
    assert ops(fused) == ["Concat", "Concat", "Attention"]


GRID = """r = Range(start, total, i1) row = Unsqueeze(r, ax1) col = Range(i0, total, i1)
    grid = Concat<axis=0>(seq, tk)"""
FULL = "full = Expand(low, grid)"
MASKS = [
    (True, "m = LessOrEqual(col, row)"),
    (True, "f = Greater(col, row) m = Where(f, low, zero)"),
    (True, "f = Less(row, col) w = Cast<to=1>(f) m = Mul(w, low)"),
    (True, f"{FULL} next = Add(start, i1) m = Trilu(full, next)"),
    (True, "gap = Sub(row, col) f = Less(gap, i0) m = Not(f)"),
    (False, "m = Less(col, row)"),
    (False, "m = GreaterOrEqual(col, row)"),
    (False, "next = Add(row, i1) m = LessOrEqual(col, next)"),
    (False, "top = Sub(row, start) m = LessOrEqual(col, top)"),
    (False, "f = LessOrEqual(col, row) m = Where(f, zero, weak)"),
    (False, "f = LessOrEqual(col, row) gap = Sub(row, col) near = Less(gap, far) m = And(f, near)"),
    (False, "f = LessOrEqual(col, row) real = Gather(pad, col) m = And(f, real)"),
    (False, "f = LessOrEqual(col, row) bias = Cast<to=1>(col) m = Where(f, bias, low)"),
    (False, f"{FULL} m = Trilu(full, i1)"),
]


@pytest.mark.parametrize(("causal", "mask"), MASKS)
def test_only_a_proved_mask_becomes_is_causal(causal, mask):
    model = decoder(
        f"{GRID} {mask} y = Attention(q, rk, rv, m)", inputs=f"{INPUTS}, bool[20] pad", weak=-3.0, far=4096
    )
    for sizes in ({}, {"S": 1, "P": 6}, {"P": 0}):
        fused, _ = check(model, random_feeds(model, **sizes))
    node, attributes = only(fused, "Attention")
    assert (attributes.get("is_causal", 0), bool(node.input[3])) == (causal, not causal)


def with_hole(table):
    table[40, 3] = False
    return table


@pytest.mark.parametrize(
    ("table", "causal"),
    [
        (np.tri(48, dtype=bool), True),
        (np.triu(np.full((48, 48), -np.inf, np.float32), 1), True),
        (np.tri(48, k=1, dtype=bool), False),
        (np.tri(48, dtype=bool).T, False),
        (with_hole(np.tri(48, dtype=bool)), False),
    ],
)
def test_constant_masks(table, causal):
    text = "g (float[B,2,48,8] q, float[B,2,48,8] k) => (float[B,2,48,8] y) { y = Attention(q, k, k, m) }"
    fused, _ = check(parse(text, 23, m=table))
    assert only(fused, "Attention")[1].get("is_causal", 0) == causal


def encoder(*, q="[0,2,1,3]", merge="[0,2,1,3]", outputs="", length="S"):
    text = f"""g (float[B,{length},32] x, float[B,{length},32] z) => (float[B,?,?] y{outputs}) {{
        a = Reshape(x, split) q = Transpose<perm={q}>(a)
        b = Reshape(z, split) k = Transpose<perm=[0,2,1,3]>(b)
        h = Attention<is_causal=1, softcap=2.0>(q, k, k)
        t = Transpose<perm={merge}>(h) y = Reshape(t, flat) }}"""
    return parse(text, 23, split=[0, 0, 4, 8], flat=[0, 0, -1])


def test_mha_absorbs_the_split_and_the_merge():
    fused, report = check(encoder())
    assert (report.counts["mha"], ops(fused)) == (1, ["Attention"])
    assert only(fused, "Attention")[1] == {
        "is_causal": 1,
        "softcap": 2.0,
        "q_num_heads": 4,
        "kv_num_heads": 4,
    }


def test_mha_sees_through_a_reshape_that_changes_nothing():
    model = encoder()
    index = [node.op_type for node in model.graph.node].index("Attention")
    model.graph.node[index].output[0] = "h0"
    model.graph.node.insert(index + 1, onnx.parser.parse_node("h = Reshape(h0, same)"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([0, -1, 0, 8]), "same"))
    assert ops(check(model)[0]) == ["Attention"]


def test_mha_keeps_values_with_other_users():
    assert check(encoder(outputs=", float[B,4,S,8] k, float[B,S,4,8] t"))[1].counts["mha"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"q": "[0,1,2,3]", "length": 4}, "Q: not split"),
        ({"merge": "[0,1,3,2]"}, "not merged"),
        ({"outputs": ", float[B,4,S,8] h"}, "another user"),
    ],
)
def test_mha_near_misses(options, reason):
    assert_missed(check(encoder(**options))[1], "mha", reason)
