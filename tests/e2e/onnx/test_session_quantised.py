"""Narrow weights and convolutions on the matrix kernel, with each kind of instruction that it uses."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_graphs import LOWEST, assert_close, noise, ops, parse, session

from rowmax.errors import LoweringError
from rowmax.onnx import InferenceSession, fuse
from rowmax.onnx.fusion import fuse_ir
from rowmax.onnx.loader import load
from rowmax.onnx.lowering.module import set_weights_aside
from rowmax.onnx.program import lower
from rowmax.onnx.report import SLOW_NODES
from rowmax.target import Target
from rowmax_runtime.cpu_features import missing_features

CPUS = ["cpu", "cpu:haswell", "cpu:skylake-avx512", "cpu:sandybridge", "cpu:x86-64-v2", "cpu:alderlake"]
"""This one, AVX2, AVX-512 without VNNI, no wide integer instructions, SSE, and VNNI without AVX-512."""
ROWS = (0, 1, 2, 3, 7, 101, 200)


def opened(model, target="cpu"):
    ours = InferenceSession(model, target=target)
    assert not ours.report.slow_nodes
    if missing_features(Target.parse(target).features):
        pytest.skip(f"compiled, but this machine cannot run {target}")
    return ours


def lowered(model, target="cpu"):
    """The names of the builders that are called, the slow nodes, and the bytes of large constants."""
    model = load(model)
    fuse_ir(model)
    calls = lower(model, Target.parse(target)).calls
    used = [calls[int(x.attributes["call"].value)] for x in model.graph if "call" in x.attributes]
    size = sum(weight.nbytes for weight in set_weights_aside(model))
    return [call.build.__name__ for call in used], model.meta.get(SLOW_NODES, []), size


def integers(dtype, *shape, seed=0):
    """Half of them at the ends of the type's range."""
    rng, info = np.random.default_rng(seed), ml_dtypes.iinfo(dtype)
    ends = rng.choice([info.min, info.max], shape)
    return np.where(rng.random(shape) < 0.5, ends, rng.integers(info.min, info.max, shape)).astype(dtype)


def integer_products(*kinds):
    """One model of several products, each given as the type of x, the weights and their zero points."""
    inputs = [f"{x}[n,{len(w)}] x{n}, {x} p{n}" for n, (x, w, _) in enumerate(kinds)]
    outputs = [f"int32[n,{w.shape[1]}] y{n}" for n, (_, w, _) in enumerate(kinds)]
    nodes = [f"y{n} = MatMulInteger(x{n}, w{n}, p{n}, z{n})" for n in range(len(kinds))]
    weights = {f"{a}{n}": b for n, kind in enumerate(kinds) for a, b in zip("wz", kind[1:], strict=True)}
    return parse(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}", **weights)


def check_integer_products(target, *kinds):
    ours = opened(integer_products(*kinds), target)
    for rows in ROWS:
        feeds, expected = {}, []
        for n, (dtype, weight, zero) in enumerate(kinds):
            x, point = integers(dtype, rows, len(weight), seed=rows), integers(dtype, seed=rows)
            x[:1] = np.iinfo(dtype).max
            feeds |= {f"x{n}": x, f"p{n}": point}
            exact = (x.astype(float) - point) @ (weight.astype(float) - zero)
            expected.append(exact.astype(np.int32))
        assert_close(ours.run(None, feeds), expected, 0)


@pytest.mark.quick("haswell")
@pytest.mark.parametrize("target", CPUS)
def test_integer_products_are_exact_where_16_bit_sums_would_saturate(target):
    weight = integers("int8", 3204, 83)
    weight[:, 0] = 127
    check_integer_products(target, ("uint8", weight, integers("int8", 83)))


@pytest.mark.full
@pytest.mark.parametrize("target", CPUS)
def test_integer_products_of_other_types_and_depths(target):
    seven_bits = np.where(integers("int8", 64, 300) > 0, 64, -64).astype(np.int8)
    one_more = seven_bits.copy()
    one_more[:2, 0] = 64, 65
    check_integer_products(
        target,
        ("uint8", seven_bits, np.int8(0)),
        ("uint8", one_more, np.int8(0)),
        ("int8", integers("uint8", 1203, 17), np.uint8(3)),
        ("uint8", integers("uint8", 1, 1), np.uint8(128)),
    )


@pytest.mark.full
@pytest.mark.parametrize("target", CPUS)
def test_integer_products_so_wide_that_a_lone_row_streams_them(target):
    kinds = [(x, integers("int8", depth, 8300), np.int8(3)) for x, depth in (("uint8", 204), ("int8", 37))]
    check_integer_products(target, *kinds)


def test_dynamic_quantisation_gives_onnxruntimes_bytes():
    model = parse("g (float[n] x) => (uint8[n] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    ours, peer = opened(model), session(model)
    ties = np.arange(-100, 411, dtype=np.float32) / 2
    for x in (ties, noise(63), abs(noise(8192 * 3 + 5)), -abs(noise(65)), noise(8192 * 70 + 1)):
        assert_close(ours.run(None, {"x": x}), peer.run(None, {"x": x}), 0)
    for place in (0, 20000, -1):
        x = noise(30001)
        x[place] = np.nan
        assert np.isnan(ours.run(None, {"x": x})[1])


def blocked_model():
    """Weights that are only dequantised: in blocks, by column, and all alike."""
    return parse(
        """g (float[n,416] x) => (float[n,70] a, float[n,70] b, float[n,70] c) {
            u = DequantizeLinear<axis=0, block_size=32>(nibbles, by_block, block_zeros)
            v = DequantizeLinear<axis=0>(transposed, by_column)
            w = DequantizeLinear(unsigned, one, zero)
            a = MatMul(x, u)
            b = Gemm<transB=1, alpha=0.5>(x, v, by_column)
            c = MatMul(x, w)
        }""",
        21,
        nibbles=integers("int4", 416, 70),
        by_block=noise(13, 70) / 200,
        block_zeros=integers("int4", 13, 70, seed=1),
        transposed=integers("int8", 70, 416),
        by_column=noise(70) / 2000,
        unsigned=integers("uint8", 416, 70),
        one=2.0**-11,
        zero=np.uint8(120),
    )


@pytest.mark.full
@pytest.mark.parametrize("target", CPUS)
def test_dequantised_weights(target):
    ours, peer = opened(model := blocked_model(), target), session(model)
    for rows in ROWS:
        feeds = {"x": noise(rows, 416)}
        assert_close(ours.run(None, feeds), peer.run(None, feeds))


def qdq_model():
    """Scales are powers of two, so that no rounding of a float can move a result to the next integer."""
    return parse(
        """g (int64[n] ids) => (float[n,40] y) {
            table = DequantizeLinear(bytes, eighth, middle)
            rows = Gather(table, ids)
            q = QuantizeLinear(rows, quarter, low)
            x = DequantizeLinear(q, quarter, low)
            w = DequantizeLinear<axis=0>(weight, by_column)
            b = DequantizeLinear(bias, eighth)
            p = Gemm<transB=1>(x, w, b)
            r = QuantizeLinear(p, quarter, low)
            s = DequantizeLinear(r, quarter, low)
            y = Relu(s)
        }""",
        bytes=integers("uint8", 20000, 64),
        weight=integers("int8", 40, 64),
        bias=np.arange(40, dtype=np.int32),
        by_column=np.resize(np.float32([2**-10, 2**-9]), 40),
        eighth=0.125,
        quarter=0.25,
        middle=np.uint8(128),
        low=np.int8(-9),
    )


def test_qdq_is_one_integer_product_with_its_requantisation():
    ours, feeds = opened(model := qdq_model()), {"ids": np.arange(0, 20000, 199)}
    assert_close(ours.run(None, feeds), session(model).run(None, feeds), 0)
    builders, _, size = lowered(model)
    assert builders[-1] == "integer_product"
    assert size < 1.01 * 20000 * 64


def test_layers_with_different_scales_share_a_kernel():
    layer = """q{0}, s{0}, p{0} = DynamicQuantizeLinear(x{0}) t{0} = MatMulInteger(q{0}, w, p{0})
        f{0} = Cast<to=1>(t{0}) both{0} = Mul(s{0}, scale{0}) x{1} = Mul(f{0}, both{0})"""
    model = parse(
        f"g (float[n,8] x0) => (float[n,8] x2) {{ {layer.format(0, 1)} {layer.format(1, 2)} }}",
        w=integers("int8", 8, 8),
        scale0=0.25,
        scale1=0.5,
    )
    first, second = (call for call in lower(load(model), Target.parse("cpu")).calls if call.options)
    assert first == second


def low_bit_model(depth=2048, width=2048, **changes):
    blocks = depth // 32
    weights = {"w": integers("uint8", width, blocks, 16), "s": noise(width, blocks), **changes}
    node = f"com.microsoft.MatMulNBits<K={depth}, N={width}, bits=4, block_size=32>(x, {', '.join(weights)})"
    return parse(f"g (float[n,{depth}] x) => (float[n,{width}] y) {{ y = {node} }}", **weights)


@pytest.mark.quick("haswell")
@pytest.mark.parametrize("target", CPUS)
def test_a_few_rows_stream_low_bit_weights_in_several_pieces(target):
    depth, width = 2048 + 96, 1100
    model = low_bit_model(depth, width, s=noise(width, depth // 32) / 256)
    ours, peer = opened(model, target), session(model)
    for rows in (1, 2, 3):
        feeds = {"x": noise(rows, depth)}
        assert_close(ours.run(None, feeds), peer.run(None, feeds))


def test_weights_stay_narrow():
    assert lowered(blocked_model())[0].count("level_product") == 3
    assert lowered(low_bit_model())[2] == 2048 * 2048 * (4 + 1) // 8
    weight = integers("int8", 2048, 1024)
    assert lowered(integer_products(("uint8", weight, np.int8(0))))[2] == weight.size + 4 * 1024


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"s": noise(8, 3)}, r"'s' has shape \[8, 3\]; it must be \[8, 2\]"),
        ({"w": integers("int8", 8, 2, 16)}, "B is int8; it must be uint8"),
        ({"z": integers("uint8", 8, 1), "order": np.zeros(64, np.int32)}, "g_idx .* is not supported"),
    ],
)
def test_low_bit_weights_that_are_refused(changes, message):
    with pytest.raises(LoweringError, match=f"MatMulNBits node 'y': {message}"):
        InferenceSession(low_bit_model(64, 8, **changes))


@pytest.mark.full
def test_the_portable_form_of_low_bit_weights(monkeypatch, tmp_path):
    """What a GPU runs, on a CPU."""
    monkeypatch.setattr("rowmax.onnx.program.lower_products", lambda low: None)
    monkeypatch.setenv("ROWMAX_CACHE_DIR", str(tmp_path))
    model, feeds = low_bit_model(96, 10, z=integers("uint8", 10, 2)), {"x": noise(5, 96)}
    assert "level_product" not in lowered(model)[0]
    assert_close(InferenceSession(model).run(None, feeds), session(model).run(None, feeds), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu:neoverse-n1", "cuda:sm_80", "rocm:gfx942"])
def test_other_targets_compile(target):
    for model in (low_bit_model(96, 10), qdq_model()):
        assert InferenceSession(model, target=target).target == target


@pytest.mark.full
@pytest.mark.parametrize("target", CPUS[:2])
def test_convolutions_with_long_patches_and_what_follows_them(target):
    model = parse(
        """g (float[b,5,t] x, uint8[b,6,h,w] image, uint8 p) => (float[b,u,70] y, int32[b,20,i,j] z) {
            first = Conv<pads=[1,1]>(x, wide, bias)
            gelu = Gelu(first)
            second = Conv<pads=[1,1], strides=[2]>(gelu, deep)
            scaled = Mul(second, by_channel)
            y = Transpose<perm=[0,2,1]>(scaled)
            z = ConvInteger<pads=[1,2,0,1], strides=[2,1]>(image, bytes, p, zero)
        }""",
        20,
        wide=noise(301, 5, 3) / 4,
        bias=noise(301),
        deep=noise(70, 301, 3) / 30,
        by_channel=noise(70, 1),
        bytes=integers("uint8", 20, 6, 3, 3),
        zero=np.uint8(100),
    )
    ours, peer = opened(model, target), session(model)
    assert lowered(model)[0].count("float_product") == 2
    for batch, length in ((1, 2), (3, 133)):
        image = integers("uint8", batch, 6, length, 9)
        feeds = {"x": noise(batch, 5, length), "image": image, "p": np.array(77, np.uint8)}
        assert_close(ours.run(None, feeds), peer.run(None, feeds))


def test_the_report_lists_heavy_nodes_on_a_slow_path():
    model = parse(
        """g (float[n,256] x, float[256,256] fed, float[b,64,t] z, float[4,4] small)
            => (float[n,256] a, float[n,256] c, float[b,64,u] d, float[4,4] e) {
            a = MatMul(x, fed)
            c = MatMul(x, w)
            d = Conv<group=2>(z, grouped)
            e = MatMul(small, small)
        }""",
        w=noise(256, 256),
        grouped=noise(64, 32, 3),
    )
    assert list(map(str, lowered(model)[1])) == [
        "MatMul node 'a': its second operand is not a constant",
        "Conv node 'd': the matrix kernel does not take its types, shapes or attributes",
    ]
    assert [node.reason for node in lowered(model, "cuda:sm_80")[1]] == [
        "only a CPU has a tuned matrix kernel"
    ] * 3


@pytest.mark.full
def test_a_cached_session_keeps_its_slow_nodes():
    model = parse("g (float[n,256] x, float[256,256] w) => (float[n,256] y) { y = MatMul(x, w) }")
    first, second = (InferenceSession(model).report for _ in range(2))
    assert first == second
    assert "slow path: MatMul node 'y': its second operand is not a constant" in str(second)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_lowest_float_stays_a_finite_mask_in_halves(dtype):
    model = parse(
        f"""g ({dtype}[B,S,8] x, int32[B,S] mask) => ({dtype}[B,S,8] y) {{
            y = com.microsoft.MultiHeadAttention<num_heads=2, mask_filter_value={LOWEST}>(x, x, x, , mask)
        }}"""
    )
    nodes = fuse(model, expand=True)[0].graph.node
    fill = next(node.input[2] for node in nodes if node.op_type == "Where")
    (tensor,) = (node.attribute[0].t for node in nodes if node.output[0] == fill)
    assert onnx.numpy_helper.to_array(tensor) == ml_dtypes.finfo(dtype).min


def test_attention_is_found_behind_what_onnxruntime_fused():
    model = parse(
        """g (float[B,2,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v, float[8] g) => (float[B,2,S,8] y) {
            scores = com.microsoft.FusedMatMul<alpha=0.25, transB=1>(q, k)
            weights = Softmax<axis=3>(scores)
            mixed = MatMul(weights, v)
            y = LayerNormalization<epsilon=0.25>(mixed, g, g)
        }""",
        11,
    )
    fused, report = fuse(model)
    assert report.counts["sdpa"] == 1
    assert "FusedMatMul" not in ops(fused)
    onnx.checker.check_model(fused, full_check=True)
    feeds = {name: noise(2, 2, 5, 8, seed=n) for n, name in enumerate("qkv")} | {"g": noise(8)}
    assert_close(session(fused).run(None, feeds), session(model).run(None, feeds))
