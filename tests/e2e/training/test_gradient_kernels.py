"""The backward and forward-mode kernels against the float64 reference. Most tests share a few kernels."""

from pathlib import Path

import numpy as np
import pytest
from support.arrays import LOWEST, assert_same, coin, guarded, normal, qkv, unaligned
from support.executors import full
from support.forms import offsets, pack
from support.training import Training, assert_gradient, check_gradients, check_tangents

import rowmax
import rowmax_runtime
from rowmax.codegen.cpu.attention.schedule import pointwise_tiling
from rowmax.codegen.cpu.backend import CpuBackend
from rowmax.descriptions.training import Backward
from rowmax.errors import ArgumentError
from rowmax.kernel import Kernel
from rowmax.target import Target
from rowmax.testing import reference_attention
from rowmax.testing.reference_training import reference_gradients

OTHER_GPUS = ("cuda:sm_90", "rocm:gfx1100", "rocm:gfx90a", "rocm:gfx950", "rocm:gfx1201")


def dtype_of(target):
    return "float32" if target == "cpu" else "float16"


def causal(q, k, lengths=None):
    lengths = np.int32([k.shape[2]] * len(q) if lengths is None else lengths)
    return {"causal": "bottom_right", "kv_lengths": lengths, "return_lse": True}


def everything(q, k, mask_shape=None, p=0.25):
    """A table of each kind of index: by both positions, by the row, by the key, and with no axes."""
    heads, keys = q.shape[1], k.shape[2]
    tables = [
        1 + normal((), seed=4) / 4,
        normal((heads, 5), seed=5),
        normal(heads, seed=6),
        normal(3, seed=9),
    ]
    tables[0] = np.array(tables[0], np.float32)
    temperature, relative, slopes, by_key = map(rowmax.table, tables)

    def score_mod(score, b, h, i, j):
        return (
            score * temperature[()]
            + relative[h, np.clip(i - j + 2, 0, 4)]
            + np.sin(slopes[h] * j / 64)
            + by_key[j % 3]
        )

    shape = mask_shape or (1, heads, q.shape[2], keys)
    mask = np.where(coin(shape, 0.9), normal(shape, seed=10), -np.inf).astype(np.float32)
    options = {"score_mod": score_mod, "softcap": 3.0, "mask": mask, "sinks": normal(heads, seed=11)}
    return {**options, "tables": tables, "dropout_p": p, "seed": -5, "return_lse": True}


@pytest.mark.parametrize(
    "sizes",
    [(2, 2, 1, 1), (1, 1, 5, 9), (2, 3, 37, 150), (1, 1, 170, 131), (1, 1, 330, 330), (9, 1, 13, 64)],
    ids=str,
)
def test_every_tail_of_a_tile(sizes):
    q, k, v = map(guarded, qkv(*sizes))
    check_gradients("cpu", q, k, v, **causal(q, k))


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)], ids=str)
def test_nothing_to_attend_to_gives_zeros(sizes):
    q, k, v = qkv(*sizes)
    assert not any(x.any() for x in check_gradients("cpu", q, k, v, **causal(q, k)).values())


@pytest.mark.quick("cpu", "gpu")
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", *full("rocm:gfx942", *OTHER_GPUS)])
def test_what_is_excluded_adds_nothing(target):
    q, k, v = qkv(3, 1, 50, 70, dtype_of(target))
    options, grad_out = causal(q, k, [70, 21, 0]), normal((3, 2, 50, 24), q.dtype, 7)
    clean = check_gradients(target, q, k, v, grad_out=grad_out, **options)
    k[1:, :, 21:] = v[1:, :, 21:] = np.nan
    q[1:, :, :29] = grad_out[1:, :, :29] = np.nan  # These rows keep no key.
    for name, gradient in check_gradients(target, q, k, v, grad_out=grad_out, **options).items():
        assert_gradient(gradient, clean[name].astype(np.float64), q.dtype)
        assert (
            not gradient[2].any() and not (gradient[1, :, :29] if name == "q" else gradient[1, :, 21:]).any()
        )


@pytest.mark.parametrize("target", ["cpu", *full("cuda:sm_80")])
def test_nan_in_a_query_reaches_only_the_keys_that_it_keeps(target):
    q, k, v = qkv(1, 1, 40, 40, dtype_of(target))
    q[0, 0, 10, 3] = np.nan
    training = Training(target, "dense", q, k, v, **causal(q, k))
    saved = training.forward()
    gradients = training.backward(np.ones_like(saved["out"]), np.ones_like(saved["lse"]))
    assert np.isnan(gradients["q"]).any(axis=3).nonzero()[2].tolist() == [10]
    for name in "kv":
        assert np.isnan(gradients[name]).any(axis=3).nonzero()[2].tolist() == list(range(11))


@pytest.mark.parametrize("target", ["cpu", *full("cuda:sm_80", "rocm:gfx942", *OTHER_GPUS)])
def test_mods_tables_mask_sinks_and_dropout(target):
    q, k, v = qkv(2, 2, 45, 75, dtype_of(target))
    assert len(check_gradients(target, q, k, v, **everything(q, k))) == 9


@pytest.mark.parametrize(
    "shape", [(3, 4, 130, 20), (3, 1, 1, 20), (1, 1, 130, 20), (1, 4, 130, 1), (1, 1, 1, 1)], ids=str
)
def test_a_mask_is_summed_over_its_broadcast_axes(shape):
    q, k, v = qkv(3, 2, 130, 20)
    check_gradients("cpu", q, k, v, **everything(q, k, shape))


def test_a_mask_too_large_for_a_copy_in_each_sequence():
    q, k, v = qkv(3, 4, 400, 400)
    options = everything(q, k, p=0.0)
    training = Training(
        "cpu", "dense", q, k, v, **{name: x for name, x in options.items() if name != "tables"}
    )
    saved = training.forward()
    actual = training.backward(saved["out"], saved["lse"])
    expected = reference_gradients(q, k, v, saved["out"], saved["lse"], **options | {"tables": ()})
    for name in ("q", "k", "v", "mask", "sinks"):
        assert_gradient(actual[name], expected[name], "float32", name)


def test_a_row_masked_throughout_with_the_lowest_float():
    q, k, v = qkv(1, 2, 20, 30)
    options = everything(q, k)
    options["mask"][:, :, 3] = options["mask"][:, :, 7, 5:] = LOWEST
    options["mask"][:, :, 9] = options["sinks"][:2] = -np.inf
    gradients = check_gradients("cpu", q, k, v, **options)
    assert gradients["q"][0, :2, 3].all() and not gradients["q"][0, :, 9].any()


@pytest.mark.parametrize("target", ["cpu", *full("cuda:sm_80", "cuda:sm_90", "rocm:gfx942", "rocm:gfx1100")])
def test_forward_mode(target):
    for sizes in [(2, 2, 45, 75), (1, 2, 1, 3)]:
        q, k, v = qkv(*sizes, dtype_of(target))
        options = everything(q, k)
        options["mask"][:, :, :1] = -np.inf
        check_tangents(target, q, k, v, **options)


@pytest.mark.parametrize("target", ["cpu", *full("cuda:sm_80", "cuda:sm_90", "rocm:gfx942")])
def test_packed_sequences(target):
    q_lengths, k_lengths = [5, 0, 210, 33, 4], [9, 6, 210, 20, 0]
    q, k, v = qkv(5, 2, 210, 210, dtype_of(target))
    grad_out, options = normal((5, 4, 210, 24), q.dtype, 7), {"causal": "bottom_right", "sinks": normal(4)}
    tokens = pack(q, q_lengths), pack(k, k_lengths), pack(v, k_lengths)
    training = Training(target, "varlen", *tokens, offsets(q_lengths), offsets(k_lengths), **options)
    training.forward()
    actual = training.backward(pack(grad_out, q_lengths))
    parts = [
        reference_gradients(
            q[b, None, :, :m], k[b, None, :, :n], v[b, None, :, :n], grad_out[b, None, :, :m], **options
        )
        for b, (m, n) in enumerate(zip(q_lengths, k_lengths, strict=True))
    ]
    for name in "qkv":
        assert_gradient(
            actual[name], np.concatenate([part[name][0].swapaxes(0, 1) for part in parts]), q.dtype
        )
    assert_gradient(actual["sinks"], sum(part["sinks"] for part in parts), q.dtype)


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "dtype", "depth", "width"),
    [
        ("cpu", "float32", 64, 64),
        ("cpu", "bfloat16", 128, 128),
        ("cpu", "float16", 7, 1),
        ("cpu", "float32", 576, 576),
        ("cuda:sm_80", "bfloat16", 128, 128),
        ("cuda:sm_90", "bfloat16", 128, 128),
        ("cuda:sm_80", "float32", 7, 40),
        ("rocm:gfx942", "float32", 128, 128),
        ("rocm:gfx1100", "float16", 256, 256),
    ],
)
def test_types_and_head_dims(target, dtype, depth, width):
    q, k, v = (x.swapaxes(1, 2) for x in qkv(2, 1, 70, 90, dtype, group=1, depth=depth, width=width))
    check_gradients(target, q, k, v, layout="bshd", window=(30, 12), k_scale=np.float32([0.5]))


@pytest.mark.parametrize(
    ("wrt", "message"),
    [(("k",), "must name q"), (("q", "kv_lengths"), "kv_lengths has no derivative"), (("q", "q"), "once")],
)
def test_what_has_no_derivative_is_refused(wrt, message):
    q, k, v = qkv(1, 1, 2, 2)
    with pytest.raises(ArgumentError, match=message):
        Backward(Training("cpu", "dense", q, k, v, **causal(q, k)).attention, wrt)


def test_the_same_bits_for_any_thread_count():
    q, k, v = qkv(2, 1, 300, 200)
    options = everything(q, k, (1, 1, 300, 200))
    del options["tables"]
    training, runs = Training("cpu", "dense", q, k, v, **options), []
    saved, threads = training.forward(), rowmax.get_num_threads()
    try:
        for count in (1, 2, 5, 5):
            rowmax.set_num_threads(count)
            runs.append(tuple(training.backward(saved["out"], saved["lse"]).values()))
    finally:
        rowmax.set_num_threads(threads)
    for run in runs[1:]:
        assert_same(run, runs[0])


def test_a_saved_backward_kernel_takes_any_views(tmp_path):
    q, k, v = qkv(2, 2, 30, 41)
    training = Training("cpu", "dense", q, k, v, **causal(q, k))
    saved, description = training.forward(), Backward(training.attention, training.wrt)
    grad_out = np.broadcast_to(np.float32(0.5), saved["out"].shape)
    expected = training.backward(grad_out.copy(), saved["lse"])
    Kernel(description, Target.parse("cpu")).save(tmp_path / "backward.vmfb")
    given = training.arguments | saved | {"grad_out": grad_out, "grad_lse": saved["lse"]}
    given |= {
        "q": unaligned(q),
        "k": k.swapaxes(1, 2).copy().swapaxes(1, 2),
        "v": np.repeat(v, 2, axis=2)[:, :, ::2],
    }
    kernel = rowmax_runtime.load(tmp_path / "backward.vmfb")
    assert_same(kernel(*(given[x.name] for x in description.declare().arguments)), tuple(expected.values()))


@pytest.mark.full
def test_a_transposed_key_in_mlir_takes_a_walk_over_rows():
    text = (
        (Path(__file__).parents[2] / "lit/passes/differentiate.mlir")
        .read_text()
        .partition("// Forward mode")[0]
    )
    text = text.replace("(b, j, d)", "(b, d, j)").replace("300x32xf16", "70x70xf32").replace("300", "70")
    kernel, table = rowmax.compile(text.replace("cmpi ne, %i, %j", "cmpi eq, %i, %i")), normal(70)
    assert "key_gradients" in kernel.report().launches
    q, k, v, grad_out = normal((4, 2, 1, 70, 70), seed=1)
    options = {
        "scale": 0.25,
        "causal": True,
        "score_mod": lambda s, b, h, i, j: np.tanh(s) + rowmax.table(table)[i - j],
    }
    out, lse = (x[:, 0].astype(np.float32) for x in reference_attention(q, k, v, **options, return_lse=True))
    actual = kernel(
        q[:, 0], k[:, 0].swapaxes(1, 2), v[:, 0], table, out, lse, np.ones_like(lse), grad_out[:, 0]
    )
    expected = reference_gradients(q, k, v, grad_out, tables=[table], **options)
    expected["k"] = expected["k"].swapaxes(2, 3)
    for ours, theirs in zip(actual, expected.values(), strict=True):
        assert_gradient(ours, theirs, "float32")


@pytest.mark.full
@pytest.mark.parametrize(("lanes", "depth"), [(16, 64), (16, 576), (4, 40)])
def test_the_tiles_of_other_cpus(lanes, depth, monkeypatch, tmp_path):
    """LLVM splits or widens their vectors for this machine."""
    monkeypatch.setenv("ROWMAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CpuBackend, "tiling", lambda self, inputs: pointwise_tiling(inputs, lanes, 32))
    q, k, v = qkv(2, 1, 150, 170, group=3, depth=depth, width=depth - 3)
    options = {"mask": normal((1, 1, 150, 170)), **causal(q, k, [170, 99])}
    check_gradients("cpu", q, k, v, **options)
    check_tangents("cpu", q, k, v, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "kv_dtype"), [("cpu", "int8"), ("cpu", "float8_e4m3fn"), ("cuda:sm_80", "int8")]
)
def test_the_query_of_a_quantised_cache(target, kv_dtype):
    q, k, v = qkv(1, 2, 30, 50, dtype_of(target), kv_dtype=kv_dtype)
    scales = {"k_scale": np.float32([0.03, 0.02]), "v_scale": np.float32([0.02, 0.04])}
    assert list(check_gradients(target, q, k, v, causal="top_left", **scales)) == ["q", "k_scale"]


@pytest.mark.parametrize("target", full("rocm:gfx942", "cuda:sm_80"))
def test_a_learned_bias_with_dropout_on_a_gpu(target):
    q, k, v = qkv(2, 1, 45, 75, "float16", depth=16, width=16)
    buckets = normal((2, 7))

    def relative(score, b, h, i, j):
        return score + rowmax.table(buckets)[h, np.clip(i - j + 3, 0, 6)]

    check_gradients(target, q, k, v, [buckets], score_mod=relative, dropout_p=0.2, seed=3)
