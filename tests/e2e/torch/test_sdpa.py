import functools
import subprocess
import sys

import pytest
import torch
from support import arrays
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from rowmax import RowmaxError
from rowmax.torch import checks
from rowmax.torch import scaled_dot_product_attention as ours

TOLERANCE = {getattr(torch, name): tolerance for name, tolerance in arrays.TOLERANCE.items()}


def qkv(queries=5, keys=7, dtype=torch.float32):
    return [torch.randn(2, 3, length, 8, dtype=dtype) for length in (queries, keys, keys)]


def check(q, k, v, attn_mask=None, **options):
    wide = attn_mask.double() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    expected = theirs(q.double(), k.double(), v.double(), wide, **options)
    actual = ours(q, k, v, attn_mask, **options)
    assert actual.dtype == q.dtype
    torch.testing.assert_close(actual.double(), expected, rtol=TOLERANCE[q.dtype], atol=TOLERANCE[q.dtype])


def test_rowmax_alone_does_not_import_torch():
    code = "import sys, rowmax; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.full
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(t, marks=pytest.mark.full) for t in (torch.float16, torch.bfloat16))],
)
def test_the_sample_inputs_that_torch_ships(dtype):
    from torch.testing._internal.common_methods_invocations import sample_inputs_scaled_dot_product_attention

    compared = 0
    for sample in sample_inputs_scaled_dot_product_attention(None, "cpu", dtype, False):
        arguments = (sample.input, *sample.args)
        if sample.kwargs["dropout_p"]:
            assert ours(*arguments, **sample.kwargs).shape == theirs(*arguments, **sample.kwargs).shape
        else:
            # Values reach 9 where the usual tolerances are for unit normals, so scores are scaled back.
            check(*(x / 4 for x in arguments), **sample.kwargs)
            torch.testing.assert_close(
                ours(*arguments, **sample.kwargs).double(),
                theirs(*(x.double() for x in arguments), **_widened(sample.kwargs)),
                rtol=TOLERANCE[dtype],
                atol=9 * TOLERANCE[dtype],
            )
            compared += 1
    assert compared >= 13


def _widened(options):
    return {name: x.double() if torch.is_tensor(x) else x for name, x in options.items()}


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (5, 5), (5, 300), (130, 7), (0, 4), (4, 0)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths_and_top_left_causality(queries, keys, is_causal):
    check(*qkv(queries, keys), is_causal=is_causal)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((), (2, 3), (2, 3), (2, 1)),
        ((2, 3), (1, 3), (3,), ()),
        ((2, 1), (1, 3), (2, 1), (1, 3)),
        ((2, 2), (2, 1), (2, 1), (2,)),
        ((4, 2, 3), (4, 2, 3), (4, 2, 3), (4, 1, 1)),
        ((4, 1, 2, 3), (2, 1, 3), (4, 2, 2, 3), (2, 3)),
        ((0, 3), (0, 3), (0, 3), ()),
        ((2, 0), (2, 0), (2, 0), ()),
    ],
)
def test_leading_axes_broadcast(q, k, v, mask):
    check(torch.randn(*q, 5, 8), torch.randn(*k, 7, 8), torch.randn(*v, 7, 8), torch.randn(*mask, 5, 7))


@pytest.mark.parametrize(("k_heads", "v_heads"), [(6, 6), (6, 1), (2, 3), (3, 6)])
def test_grouped_heads(k_heads, v_heads):
    q, k, v = torch.randn(2, 12, 5, 8), torch.randn(2, k_heads, 7, 8), torch.randn(2, v_heads, 7, 8)
    check(q, k, v, torch.randn(12, 5, 7), enable_gqa=True)
    with pytest.raises(RowmaxError, match="enable_gqa=True"):
        ours(q, k, v)


def test_boolean_masks():
    keep = torch.rand(2, 1, 5, 7) > 0.4
    keep[0, 0, 2] = False
    for mask in (keep, keep[0, 0], keep[:, :, :1], keep[..., :1], keep.expand(2, 3, 5, 7)):
        check(*qkv(), mask)
    q, k, v = qkv()
    torch.testing.assert_close(ours(q, k, v, keep, is_causal=True), theirs(q, k, v, keep.tril()))


def test_causal_bias_objects():
    q, k, v = qkv()
    for bias in (causal_lower_right(5, 7), causal_upper_left(5, 7)):
        torch.testing.assert_close(ours(q, k, v, bias), theirs(q, k, v, bias))


def test_repeated_calls_read_each_calls_own_tensors():
    views = [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand_as(x), torch._neg_view]
    for view in views * 2:
        check(*map(view, qkv()))
        check(*qkv(), view(torch.randn(5, 7)))


def test_the_result_is_laid_out_like_the_query():
    q, k, v = qkv()
    assert ours(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert ours(q, k, v).transpose(1, 2).is_contiguous()
    check(q, k, v)


def test_autocast():
    q, k, v = qkv()
    mask = torch.randn(5, 7)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = ours(q, k.bfloat16(), v, mask, scale=0.2), theirs(q, k, v, mask, scale=0.2)
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiles_as_one_graph(backend, dynamic):
    def layer(attend, q, k, v, mask):
        return attend(q * 2, k, v, is_causal=True) + attend(q[0], k, v, mask).sin()

    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=dynamic)
    for queries, keys in ((5, 7), (6, 9), (11, 4)):
        arguments = (*qkv(queries, keys), torch.randn(queries, keys))
        torch.testing.assert_close(compiled(ours, *arguments), layer(theirs, *arguments))


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_the_operator():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return ours(q, k, v)

    traced = torch.jit.trace(Layer(), qkv()), torch.export.export(Layer(), tuple(qkv())).module()
    for function in (*traced, torch.vmap(ours)):
        arguments = qkv()
        torch.testing.assert_close(function(*arguments), theirs(*arguments))
    assert ours(*(x.to("meta") for x in qkv())).shape == (2, 3, 5, 8)


@pytest.mark.parametrize(
    "options",
    [{}, {"mask": torch.ones(5, 7)}, {"right": 0, "more_offset": torch.tensor(1), "heads_last": True}],
)
def test_opcheck(options):
    torch.library.opcheck(torch.ops.rowmax.attention, qkv(), options)


def test_the_bare_operator_has_no_backward():
    q, k, v = qkv()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.ops.rowmax.attention(q.requires_grad_(), k, v).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v: ours(q.double(), k.double(), v.double()), "torch.float64.*must be all float32"),
        (lambda q, k, v: ours(q, k.half(), v), "torch.float16"),
        (lambda q, k, v: ours(q.numpy(), k, v), "query is a ndarray"),
        (lambda q, k, v: ours(q, k.to_sparse(), v), "key is a nested or sparse"),
        (lambda q, k, v: ours(q, k, v[:, :, :6], is_causal=True), r"\(2, 3, 6, 8\)"),
        (lambda q, k, v: ours(q[0, 0, 0], k, v), r"\[..., L, E\]"),
        (lambda q, k, v: ours(q, k[:, :2], v[:, :2], enable_gqa=True), "must divide"),
        (lambda q, k, v: ours(q, k, v, torch.ones(5, 7, dtype=torch.int64)), "attn_mask is torch.int64"),
        (lambda q, k, v: ours(q, k, v, torch.ones(5, 6)), "must broadcast to"),
        (lambda q, k, v: ours(q, k, v, causal_lower_right(5, 6)), "causal bias of 5 by 6"),
        (lambda q, k, v: ours(q, k, v, dropout_p=-0.1), "dropout_p is -0.1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RowmaxError, match=message):
        call(*qkv())


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.parametrize("heads_last", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_repeat_skips_the_checks_unless_something_watches(monkeypatch, heads_last, is_causal):
    def inputs():
        q, k, v = (
            torch.randn(2, 3, length, 8) for length in (5 + heads_last, 11 + is_causal, 11 + is_causal)
        )
        return q.transpose(1, 2).contiguous().transpose(1, 2) if heads_last else q, k, v

    first = ours(*inputs(), is_causal=is_causal)
    ours(*inputs(), is_causal=is_causal)
    monkeypatch.delattr(checks, "inputs")
    for _ in range(4):
        given = inputs()
        result = ours(*given, is_causal=is_causal)
        torch.testing.assert_close(result, theirs(*given, is_causal=is_causal))
        assert result.stride() == first.stride()
    for watch in (make_fx, lambda function: functools.partial(torch.jit.trace, function, ())):
        with pytest.raises(AttributeError, match="inputs"):
            watch(lambda: ours(*given, is_causal=is_causal))()
