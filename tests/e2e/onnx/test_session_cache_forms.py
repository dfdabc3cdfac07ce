"""GroupQueryAttention's quantised and sliding caches, step by step against onnxruntime."""

import numpy as np
import pytest
from onnx_graphs import assert_close, noise, parse, session

from rowmax.errors import ArgumentError, LoweringError
from rowmax.onnx import InferenceSession, fuse

pytestmark = pytest.mark.filterwarnings("error:the attention .* runs unfused")

WINDOW = 5
SLIDING = f", sliding_window_cache=1, local_window_size={WINDOW}, do_rotary=1"
FORMS = {  # The bits, the scales of K and of V, whether it slides, and the type of the other operands.
    "growing int8": (8, "PER_CHANNEL", "PER_CHANNEL", False, "float"),
    "sliding int4": (4, "PER_TENSOR", "PER_TENSOR", True, "float"),
    "sliding": (0, "NONE", "NONE", True, "float"),
    "growing int4": (4, "PER_CHANNEL", "PER_CHANNEL", False, "float"),
    "sliding int8 half": (8, "PER_TENSOR", "PER_TENSOR", True, "float16"),
}


def model_of(bits, k_kind, v_kind, slides, t, stored=None):
    stored, width = stored or {0: t, 8: "int8", 4: "uint8"}[bits], 16 if bits == 4 else 32
    rng, step = np.random.default_rng(0), 0.3 if bits == 4 else 0.02
    scales = {
        name: np.float32(step * rng.uniform(0.5, 2, (1, 2, 1, 32) if kind == "PER_CHANNEL" else 1))
        for name, kind in (("ks", k_kind), ("vs", v_kind))
        if bits
    }
    tables = {"cos": noise(400, 16), "sin": noise(400, 16, seed=1)} if slides else {}
    optional = ("cos, sin" if slides else ",") + ", , bias" + ", , ks, vs" * bool(bits)
    return parse(
        f"""g ({t}[B,S,128] q, {t}[B,S,64] k, {t}[B,S,64] v, {stored}[B,2,P,{width}] pk,
            {stored}[B,2,P,{width}] pv, int32[B] last, int32 total, {t}[1,4,S,T] bias)
        => ({t}[?,?,?] y, {stored}[?,?,?,?] ck, {stored}[?,?,?,?] cv) {{
            y, ck, cv = com.microsoft.GroupQueryAttention<
                num_heads=4, kv_num_heads=2, kv_cache_bit_width={bits},
                k_quant_type="{k_kind}", v_quant_type="{v_kind}" {SLIDING * slides}
            >(q, k, v, pk, pv, last, total, {optional})
        }}""",
        23,
        **scales,
        **{name: (np.round(x * 4) / 4).astype("f4" if t == "float" else "f2") for name, x in tables.items()},
    )


def resident(length, capacity):
    at_once = capacity - WINDOW + 1
    return length - at_once * -(-max(length - capacity, 0) // at_once)


def feeds_for(inputs, cache, tokens, lengths):
    batch, total, dtype = len(lengths), max(lengths), inputs[0].dtype
    shapes = {
        "q": (batch, tokens, 128),
        "k": (batch, tokens, 64),
        "v": (batch, tokens, 64),
        "bias": (1, 4, tokens, total),
    }
    # Rotating these by quarters is exact, so both sides round the same numbers.
    feeds = {
        name: np.round(noise(*shape, seed=total + n) * 32) / 32
        for n, (name, shape) in enumerate(shapes.items())
    }
    return {name: array.astype(dtype) for name, array in feeds.items()} | {
        "pk": cache[0],
        "pv": cache[1],
        "last": np.int32(lengths) - 1,
        "total": np.array(total, np.int32),
    }


@pytest.mark.quick("growing int8")
@pytest.mark.parametrize("form", FORMS)
def test_steps(form):
    model, slides = model_of(*FORMS[form]), FORMS[form][3]
    ours, peer, expanded = InferenceSession(model), session(model), session(fuse(model, expand=True)[0])
    inputs, tolerance = ours.get_inputs(), 4e-3 if "half" in form else 2e-5
    runs = [
        (WINDOW, [3], [1, 1, 1, 9, 1]),
        (8, [20, 20 if slides else 4], [1] * 7),
        (8, [150], [1, 70, 2, 1]),
    ]
    for capacity, prompts, later in runs:
        shape = (len(prompts), 2, capacity * slides, inputs[3].shape[3])
        cache, lengths = [np.zeros(shape, inputs[3].dtype)] * 2, np.array(prompts)
        for tokens, following in zip((max(prompts), *later), (*later, 0), strict=True):
            feeds = feeds_for(inputs, cache, tokens, lengths)
            expected, (y, *cache) = peer.run(None, feeds), ours.run(None, feeds)
            for outputs in ([y, *cache], expanded.run(None, feeds)):
                assert [x.shape for x in outputs] == [x.shape for x in expected]
                for b, length in enumerate(lengths):
                    rows = resident(length, capacity) if slides else length
                    assert_close([outputs[0][b, :length]], [expected[0][b, :length]], tolerance)
                    assert_close(*([x[b, :, :rows] for x in side[1:]] for side in (outputs, expected)), 0)
            lengths = np.minimum(lengths, [400, 6 + lengths[0] - max(prompts)][: len(lengths)]) + following
    if slides:
        with pytest.raises(ArgumentError, match="must have local_window_size rows"):
            ours.run(None, feeds_for(inputs, [x[:, :, :4] for x in cache], 1, [9]))
    with pytest.raises(ArgumentError, match="seqlens_k must count"):
        ours.run(None, feeds_for(inputs, cache, 1, [9]) | {"last": np.int32([9])})


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ((8, "NONE", "PER_TENSOR", False, "float"), "needs PER_TENSOR or PER_CHANNEL for each"),
        ((8, "PER_TENSOR", "PER_TENSOR", False, "float", "uint8"), "a cache of 8 bits must be INT8"),
        ((8, "PER_TENSOR", "PER_TENSOR", False, "float", "float8e4m3fn"), "'pk' is FLOAT8E4M3FN"),
    ],
)
def test_other_forms_are_refused(form, message):
    with pytest.raises(LoweringError, match=message):
        InferenceSession(model_of(*form))
