"""Gradients and dropout through autograd, torch.func and torch.compile, against plain torch in float64."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rowmax
import rowmax.torch
from rowmax import RowmaxError
from rowmax.api.mods import trace_mods
from rowmax.testing import reference_attention

CAUSAL = {"causal": "bottom_right"}


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def qkv(queries=37, keys=50):
    return leaves((2, 4, queries, 16), (2, 2, keys, 16), (2, 2, keys, 16))


def plain(q, k, v, bias=0.0, sinks=None, scale=0.25, modify=lambda scores: scores):
    """Causal attention and its log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = modify(q.double() @ k.mT * scale) + bias
    scores = scores.masked_fill(
        ~torch.ones(scores.shape[-2:], dtype=bool).tril(k.shape[2] - q.shape[2]), -math.inf
    )
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks[:, None].double())
    return ((scores - lse[..., None]).exp() @ v).float(), lse.float()


def assert_same_gradients(ours, theirs, inputs, tolerance=5e-5):
    ours, theirs = (x if isinstance(x, tuple) else (x,) for x in (ours, theirs))
    weights = [torch.randn_like(x) for x in ours]
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    found, expected = (torch.autograd.grad(results, inputs, weights) for results in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_gradients_reach_the_mask_the_sinks_and_the_tensors_of_a_mod():
    q, k, v = qkv()
    mask, sinks, bias, gain = leaves((37, 50), (4,), (4, 87), ())
    i, j = torch.arange(37)[:, None], torch.arange(50)

    def ours():
        def score_mod(score, b, h, i, j):
            return score * gain.exp() + bias[h, j - i + 36] + score.detach()

        return rowmax.attention(
            q, k, v, mask=mask, sinks=sinks, score_mod=score_mod, return_lse=True, **CAUSAL
        )

    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        expected = plain(
            q, k, v, mask + bias[:, j - i + 36], sinks, modify=lambda x: x * gain.exp() + x.detach()
        )
        assert_same_gradients(function(), expected, [q, k, v, mask, sinks, bias, gain], 2e-4)


def test_turning_gradients_off_in_a_mod_detaches():
    def inside(score, *_):
        with torch.no_grad():
            return score * 2

    assert trace_mods(inside, None).mods == trace_mods(lambda score, *_: (score * 2).detach(), None).mods


@pytest.mark.full
def test_only_what_requires_a_gradient_gets_one():
    q, k, v = qkv()
    k = k.detach()
    assert_same_gradients(rowmax.attention(q, k, v, **CAUSAL), plain(q, k, v)[0], [q, v])
    rowmax.attention(q, k, v, **CAUSAL).sum().backward()  # An expanded gradient.
    torch.testing.assert_close(v.grad, torch.autograd.grad(plain(q, k, v)[0].sum(), v)[0])


@pytest.mark.full
def test_a_packed_batch():
    q, k, v = leaves((30, 4, 16), (30, 2, 16), (30, 2, 16))
    offsets = [0, 11, 11, 30]

    def ours():
        return rowmax.varlen_attention(q, k, v, offsets, offsets, **CAUSAL)

    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        parts = [plain(*(x[None, a:b].transpose(1, 2) for x in (q, k, v)))[0] for a, b in ((0, 11), (11, 30))]
        assert_same_gradients(function(), torch.cat(parts, 2)[0].transpose(0, 1), [q, k, v])


def test_arrays_that_change_before_the_backward_pass():
    (q, k, v), lengths = qkv(), np.array([50, 41])
    expected = torch.autograd.grad(rowmax.attention(q, k, v, kv_lengths=lengths, **CAUSAL).sum(), k)
    out = rowmax.attention(q, k, v, kv_lengths=lengths, **CAUSAL)
    lengths[:] = 38
    torch.testing.assert_close(torch.autograd.grad(out.sum(), k, retain_graph=True), expected, atol=0, rtol=0)
    with torch.no_grad():
        v += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_the_transforms_of_torch_func():
    q, k, v = (x.detach() for x in qkv())
    many = torch.randn(3, *q.shape)

    def transformed(attend):
        def loss(q, v):
            return attend(q, k, v).square().sum()

        per_sample = torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, None))(many, v)
        tangent = torch.func.jvp(attend, (q, k, v), (many[0], v, k))
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(attend(q, k, forward_ad.make_dual(v, k))).tangent
        return per_sample, tangent, dual, torch.func.vmap(attend, (0, None, None))(many[:0], k, v).shape

    ours = transformed(lambda *x: rowmax.attention(*x, **CAUSAL))
    torch.testing.assert_close(ours, transformed(lambda *x: plain(*x)[0]), atol=1e-4, rtol=1e-4)


def test_what_has_no_derivative_is_refused():
    q, k, v = qkv()
    (first,) = torch.autograd.grad(rowmax.attention(q, k, v, **CAUSAL).square().sum(), q, create_graph=True)
    with pytest.raises(RowmaxError, match="no second derivative"):
        first.sum().backward()
    with pytest.raises(RowmaxError, match="no second derivative"):
        torch.func.hessian(lambda x: rowmax.attention(q.detach() * x, k, v, **CAUSAL).sum())(torch.ones(()))
    learned = torch.ones((), requires_grad=True)
    for call, message in (
        (lambda: rowmax.attention(q, k, v, out=torch.empty(q.shape)), "out was given"),
        (lambda: rowmax.attention(q, k, v, v_scale=leaves(2)[0]), "v_scale requires grad"),
        (lambda: rowmax.paged_attention(q, k, v, [[0], [1]], [5, 5]), "pages"),
        (
            lambda: rowmax.append_kv(k.detach(), v.detach(), k[:, :, :1], v[:, :, :1], [0, 0]),
            "k requires grad",
        ),
        (lambda: rowmax.attention(q, k, v, scale=learned), "scale is a tensor that needs a derivative"),
        (lambda: rowmax.attention(q, k, v, softcap=learned), "softcap is a tensor that needs"),
        (lambda: rowmax.torch.scaled_dot_product_attention(q, q, q, scale=learned), "scale is a tensor"),
        (lambda: rowmax.torch.flex_attention(q, q, q, scale=learned), "scale is a tensor"),
        (
            lambda: torch.func.jvp(lambda x: rowmax.attention(q, k, v, scale=x), *[(torch.ones(()),)] * 2),
            "scale is a tensor that needs",
        ),
        (lambda: rowmax.attention(q, k, v, dropout_p=1.5), "from 0 to 1"),
        (lambda: rowmax.attention(q, k, v, dropout_p=0.5, seed=0.5), "seed is 0.5"),
    ):
        with pytest.raises(RowmaxError, match=message):
            call()


def test_dropout_follows_torchs_generator():
    q, k, v = qkv()

    def attend(q):
        return rowmax.attention(q, k, v, dropout_p=0.3, **CAUSAL)

    def step(function, seed):
        torch.manual_seed(seed)
        out = function(q)
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v))

    first = step(attend, 1)
    for same in (
        attend,
        lambda q: checkpoint(attend, q, use_reentrant=False),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(step(same, 1), first, atol=0, rtol=0)
    assert not torch.equal(step(attend, 2)[0], first[0])
    with torch.no_grad():
        assert len({attend(q).sum().item() for _ in range(4)}) == 4
        seeded = rowmax.attention(q, k, v, dropout_p=0.3, seed=2**64 - 5, **CAUSAL)
        expected = reference_attention(q, k, v, dropout_p=0.3, seed=-5, **CAUSAL)
    np.testing.assert_allclose(seeded, expected, atol=2e-5)


def test_autocast():
    q, k, v = qkv()
    with torch.autocast("cpu"):
        out = rowmax.attention(q, k, v.bfloat16(), **CAUSAL)
    assert out.dtype == torch.bfloat16
    assert_same_gradients(out.float(), plain(q, k, v)[0], [q, k, v], 6e-2)


@pytest.mark.quick("False")
@pytest.mark.parametrize("compiled", [False, True])
def test_the_drop_ins(compiled):
    projected, (mask, slopes) = leaves((2, 37, 4, 16), (2, 37, 2, 16), (2, 37, 2, 16)), leaves((37, 37), (4,))
    distance = torch.arange(37) - torch.arange(37)[:, None]

    def ours(*projected):
        q, k, v = (x.transpose(1, 2) for x in projected)
        return (
            rowmax.torch.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
            rowmax.torch.flex_attention(
                q.detach(),
                k.detach(),
                v.detach(),
                lambda s, b, h, i, j: s + slopes[h] * (j - i) / 9,
                enable_gqa=True,
            ),
        )

    q, k, v = (x.transpose(1, 2) for x in projected)
    expected = (
        functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        functional.scaled_dot_product_attention(
            q.detach(), k.detach(), v.detach(), slopes[:, None, None] * distance / 9, enable_gqa=True
        ),
    )
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_same_gradients(function(*projected), expected, [*projected, mask, slopes], 2e-4)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_sigmoid_attention_trains_and_its_largest_score_is_a_constant(compiled):
    def ours(q, k, v):
        return rowmax.attention(
            q, k, v, score_mod=lambda score, *_: score.sigmoid(), normalize=False, return_max=True, **CAUSAL
        )

    q, k, v = qkv()
    weights = (q @ k.repeat_interleave(2, 1).mT / 4).sigmoid().tril(13)
    out, largest = (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours)(q, k, v)
    assert not largest.requires_grad
    torch.testing.assert_close(largest, weights.amax(-1))
    assert_same_gradients(out, weights @ v.repeat_interleave(2, 1), [q, k, v])


@pytest.mark.full
@pytest.mark.parametrize("compiled", [False, True])
def test_the_weights_are_differentiable(compiled):
    def ours(q, k):
        return rowmax.attention_weights(q.transpose(1, 2), k.transpose(1, 2), layout="bshd", **CAUSAL)

    q, k, _ = qkv()
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_same_gradients(function(q, k), plain(q, k, torch.eye(50).expand(2, 2, 50, 50))[0], [q, k])


@pytest.mark.full
@pytest.mark.parametrize("compiled", [False, True])
def test_the_top_keys_train(compiled):
    def ours(q, k, v, ranks):
        return rowmax.attention(q, k, v, key_blocks=ranks.topk(9).indices, block_size=1, **CAUSAL)

    (q, k, v), ranks = qkv(), torch.randn(2, 1, 37, 50)
    ranks[..., 0] = 9  # So that every row keeps a key.
    bias = torch.full_like(ranks, -math.inf).scatter(-1, ranks.topk(9).indices, 0)
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert_same_gradients(function(q, k, v, ranks), plain(q, k, v, bias)[0], [q, k, v])
