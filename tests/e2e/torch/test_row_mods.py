"""Mods that compute with rows, in kernels, against torch's own attention and autograd."""

import numpy as np
import pytest
import torch
from support.executors import EMULATED, executor, full
from support.row_mods import HEADS, IN_NUMPY, IN_TORCH, OTHER, PARAMETERS, TILES, learned
from support.training import Training, assert_gradient

import rowmax
import rowmax.torch
from rowmax.api.mods import trace_mods
from rowmax.errors import ArgumentError

Q, K, V, GRAD = (learned(1, HEADS, length, 16) for length in (37, 70, 70, 37))


def together(*names):
    def mod(score, *indices):
        for name in names:
            score = IN_TORCH[name](score, *indices).sum()
        return torch.asinh(score)  # The gradient of what is added to all scores would be only rounding.

    return mod


BIASES = together("dot", "embedding", "fire")
"""Their gradients go to rows by query and by key, to a row for each pair, and to a layer."""


def listed(b, h, i, j):
    return (TILES[h, i // 8] == (j // 8).unsqueeze(-1)).any(dim=-1)


def everywhere(mod, *scores):
    """The mod's value for each score, by torch."""
    indices = [x.flatten() for x in torch.meshgrid(*map(torch.arange, (1, HEADS, 37, 70)), indexing="ij")]
    return torch.vmap(mod)(*(x.flatten() for x in scores), *indices).view(1, HEADS, 37, 70)


def expected(mod, q=Q, k=K, v=V):
    scores = everywhere(mod, q @ k.mT / 4).masked_fill(~everywhere(listed), -torch.inf)
    out = scores.softmax(-1) @ v
    return out.detach(), torch.autograd.grad(out, [q, k, v, *PARAMETERS], GRAD, materialize_grads=True)


def check(mod, out):
    wanted, gradients = expected(mod)
    torch.testing.assert_close(out, wanted, rtol=1e-4, atol=1e-4)
    found = torch.autograd.grad(out, [Q, K, V, *PARAMETERS], GRAD, materialize_grads=True)
    for actual, gradient in zip(found, gradients, strict=True):
        assert_gradient(actual.numpy(), gradient.numpy(), "float32")


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return rowmax.torch.flex_attention(q, k, v, BIASES, mask_mod=listed)


@pytest.mark.full
@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_gradients_reach_tables_and_layers(how, tmp_path):
    if how == "exported":
        torch.export.save(torch.export.export(Layer(), (Q, K, V)), tmp_path / "layer.pt2")
        layer = torch.export.load(tmp_path / "layer.pt2").module()
        torch.testing.assert_close(layer(Q, K, V), expected(BIASES)[0], rtol=1e-4, atol=1e-4)
        return
    layer = torch.compile(Layer(), fullgraph=True, backend="aot_eager") if how == "compiled" else Layer()
    check(BIASES, layer(Q, K, V))


@pytest.mark.full
@pytest.mark.parametrize("names", [("norms", "searches", "slices"), ("deep", "matrices", "rows as indices")])
def test_more_kinds(names):
    check(together(*names), rowmax.attention(Q, K, V, score_mod=together(*names), mask_mod=listed))


@pytest.mark.parametrize("target", full(*EMULATED, "cuda:sm_90"))
def test_gradients_on_a_gpu(target):
    halves = [x.detach().half() for x in (Q, K, V)]
    wanted, gradients = expected(BIASES, *(x.float().requires_grad_() for x in halves))
    tables = trace_mods(BIASES, listed).tables
    with torch.no_grad():
        training = Training(target, "dense", *halves, score_mod=BIASES, mask_mod=listed)
        training.arguments = {name: np.asarray(x) for name, x in training.arguments.items()}
    assert_gradient(training.forward()["out"], wanted.numpy(), "float16")
    found = training.backward(GRAD.detach().half().numpy())
    read = dict(zip(tables, tables.originals, strict=True)) | {"q": Q, "k": K, "v": V}
    for tensor, gradient in zip([Q, K, V, *PARAMETERS], gradients, strict=True):
        parts = [found[name] for name, source in read.items() if source is tensor]
        assert_gradient(sum(parts, np.zeros(tensor.shape)), gradient.numpy(), "float16")


@pytest.mark.parametrize("name", full("cpu", "cuda:sm_80"))
def test_numpy_mods_in_prefill_and_decode(name):
    def mod(*arguments):
        return sum(IN_NUMPY[each](*arguments) for each in ("distance", "products", "tiles", "searches")) / 8

    on = executor(name)
    q, k, v = (x.detach().numpy().astype(on.dtype) for x in (Q, K, V))
    for queries in (37, 1):
        on.check(q[:, :, :queries], k, v, score_mod=mod)


@pytest.mark.full
def test_a_compiled_kernel_refuses_rows_of_another_length():
    rows = OTHER.detach().numpy()
    spec = rowmax.AttentionSpec(
        head_dim=16, score_mod=lambda s, b, h, i, j: s * rowmax.table(rows)[h, j].sum()
    )
    kernel, operands = rowmax.compile(spec), [x.detach().numpy() for x in (Q, K, V)]
    with pytest.raises(ArgumentError, match="table0"):
        kernel(*operands, table0=np.tile(rows, 2))


@pytest.mark.parametrize("name", full("cpu", "cuda:sm_80"))
def test_special_functions_in_a_kernel(name):
    """With one key, the log-sum-exp is the score. Each head has a function."""
    functions = [torch.atan, torch.asin, torch.asinh, torch.atanh, torch.erfc, torch.erfinv, torch.lgamma]
    functions += [torch.digamma, torch.i0, torch.sinc, torch.special.log_ndtr, lambda x: x % 0.1]
    points = torch.tensor([-40, -7.5, -0.99, -0.3, -1e-4, 1e-20, 0.5, 0.999, 1.01, 2.5, 11, 60])

    def mod(s, b, h, i, j):
        return torch.stack([function(points[i]) for function in functions]).nan_to_num(7, 8, 9)[h]

    on = executor(name)
    q, k = (np.zeros((1, len(functions), length, 16), on.dtype) for length in (len(points), 1))
    wanted = torch.stack([function(points.double()) for function in functions]).nan_to_num(7, 8, 9)
    wanted[-1] = points % 0.1
    np.testing.assert_allclose(
        on.attention(q, k, k, score_mod=mod, return_lse=True)[1][0], wanted, 2e-5, 1e-6
    )
