"""Arm's own code, under qemu. The attention tests that take every target run there too."""

import functools
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import assert_close as assert_outputs_close
from onnx_graphs import session
from released import cases
from support import arm, ops
from support.arrays import assert_close, normal, qkv, unaligned
from support.executors import ARM, executor
from support.training import check_gradients, check_tangents
from support.variants import everything

import rowmax
from models import model_path, text_feeds
from rowmax.onnx import InferenceSession
from rowmax.testing import reference_attention

pytestmark = pytest.mark.full

KINDS = [
    (dtype, *kind)
    for dtype in ("float32", "bfloat16")
    for kind in ((1, 64, 64), (4, 128, 128), (3, 37, 21), (2, 1, 6), (1, 576, 512))
]


@pytest.fixture(params=ARM)
def on(request):
    return executor(request.param)


@pytest.fixture
def newest():
    return executor(arm.GRAVITON_3)


@pytest.mark.parametrize(("dtype", "group", "depth", "width"), [*KINDS, ("float16", 2, 80, 80)])
def test_types_head_dims_and_tails(newest, dtype, group, depth, width):
    for queries, keys in ((1, 300), (17, 17), (26, 131), (75, 142), (101, 101)):
        arrays = qkv(1, 1, queries, keys, dtype, group=group, depth=depth, width=width)
        for window in ((300, 0), (61, 0)):
            newest.check(*arrays, causal="bottom_right", window=window, return_lse=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_option(on, dtype):
    q, k, v = qkv(2, 1, 70, 150, dtype)
    on.check(q, k, v, kv_lengths=[147, 150], **everything(*q.shape[:3], 150))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_views(newest, dtype):
    q, k, v = qkv(1, 2, 40, 53, dtype)
    newest.check(*map(unaligned, (q, k, v)))
    newest.check(*(np.asfortranarray(x)[:, :, ::-1] for x in (q, k, v)))


@pytest.mark.parametrize("keys", range(41, 45))
def test_keys_that_pad_the_matrix_instruction_add_nothing(newest, keys):
    q, k, v = qkv(1, 2, 40, keys, "bfloat16")
    v[0, 0, -1, 3], v[0, 1, -2, 5] = np.inf, np.nan
    newest.check(q, k, v)
    newest.check(q, k, v, causal="bottom_right", window=(20, 0))


@pytest.mark.parametrize(("target", "has_it"), [(arm.GRAVITON_2, False), (arm.GRAVITON_3, True)])
def test_bf16_uses_the_matrix_instruction_where_the_target_has_it(target, has_it):
    kernel = rowmax.compile(rowmax.AttentionSpec(8, "bfloat16", group=1), target)
    assert ("bfmmla" in kernel.assembly()) == has_it


@pytest.mark.parametrize(("dtype", "depth"), [("float32", 64), ("bfloat16", 22)])
def test_derivatives(newest, dtype, depth):
    q, k, v = qkv(2, 1, 50, 75, dtype, group=3, depth=depth, width=depth - 3)
    options = {"mask": normal((1, 1, 50, 75)), "causal": "bottom_right", "return_lse": True}
    check_gradients(newest.target, q, k, v, **options)
    check_tangents(newest.target, q, k, v, **options)


def check_operation(on, name, arrays, **options):
    actual = ops.run(on.target, getattr(rowmax.ops, name), arrays, **options)
    expected = getattr(ops, name)(**arrays, **options)
    for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        assert_close(*pair)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_small_operations(newest, dtype):
    def arrays(**shapes):
        return {name: normal(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}

    check_operation(newest, "skip_layer_norm", arrays(x=(2, 5, 83), skip=(2, 5, 83), weight=83, bias=83))
    check_operation(newest, "rotary_embedding", arrays(x=(2, 3, 5, 38), cos=(2, 5, 19), sin=(2, 5, 19)))
    check_operation(newest, "causal_conv", arrays(x=(2, 9, 37), weight=(9, 1, 4)), activation="silu")


@pytest.mark.parametrize("length", [1, 77])
def test_the_gated_delta_rule(on, length):
    q, k, v = normal((3, 1, length, 2, 36))
    gate = np.random.default_rng(0).random((1, length, 2), np.float32)
    unit = k / np.linalg.norm(k, axis=-1, keepdims=True)
    check_operation(on, "linear_attention", {"q": q, "k": unit, "v": v, "decay": -gate, "beta": gate})


@pytest.mark.parametrize("rows", [1, 50])
def test_gemm_gemm(on, rows):
    a, b, c = normal((rows, 37)), normal((37, 301), seed=1) / 6, normal((301, 29), seed=2) / 17
    kernel = rowmax.ops.compile(rowmax.ops.gemm_gemm, a, b, c, np.tanh, target=on.target)
    assert_close(on.call(kernel, a, b, c), np.tanh(ops.wide(a) @ b) @ c)


@pytest.fixture
def load(newest):
    """Gives a function that calls a saved file."""
    if not arm.is_emulated(newest.target):
        pytest.skip("on Arm itself, the tests of models and of releases cover this")
    return lambda path: functools.partial(arm.call, newest.target, path.read_bytes())


def test_a_whole_model(load, tmp_path):
    InferenceSession(model_path("minilm"), target=arm.GRAVITON_3).save(tmp_path / "model.vmfb")
    feeds = text_feeds([19, 7])
    expected = session(model_path("minilm")).run(None, feeds)
    assert_outputs_close([load(tmp_path / "model.vmfb")(**feeds)], expected, 2e-4)


def test_kernels_of_the_first_release(load):
    folder, inputs = Path(cases.__file__).parent / "0.1.0/aarch64", (cases.Q, cases.K, cases.V)
    assert_close(load(folder / "plain.vmfb")(*inputs), reference_attention(*inputs, causal="bottom_right"))
    assert_close(load(folder / "variant.vmfb")(*inputs), reference_attention(*inputs, mask=cases.VARIANT))
