"""A mod's dot product of rows, which a CPU takes as a matrix product, against torch in float64."""

import pytest
import torch
from support.arrays import normal
from support.executors import ARM, SCHEDULES, executor, full
from support.forms import offsets
from support.training import assert_gradient

import rowmax
from rowmax.codegen.cpu.attention.schedule import pointwise_tiling
from rowmax.codegen.cpu.backend import CpuBackend


def tensors(*shapes, dtype=torch.float32):
    return [torch.tensor(normal(x, seed=n), dtype=dtype).requires_grad_() for n, x in enumerate(shapes)]


def operands(queries, keys, depth=16):
    return tensors((2, 4, queries, depth), (2, 2, keys, depth), (2, 2, keys, depth))


def dense(q, k, v, score_of, keep):
    """`score_of` changes all the scores at once."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return score_of(q @ k.mT / q.shape[3] ** 0.5).masked_fill(~keep, -torch.inf).softmax(-1) @ v


def check(out, leaves, reference, dtype="float32"):
    """`reference` takes the leaves in float64."""
    wide = [x.detach().nan_to_num().double().requires_grad_() for x in leaves]
    wanted, grad = reference(*wide), torch.tensor(normal(out.shape, seed=9))
    assert_gradient(out.detach().numpy(), wanted.detach().numpy(), dtype)
    wanted.backward(grad.double())
    out.backward(grad)
    for ours, theirs in zip(leaves, wide, strict=True):
        if ours.requires_grad:
            assert_gradient(ours.grad.double().numpy(), theirs.grad.numpy(), dtype)


def band(queries, keys, left=10**6):
    distance = torch.arange(queries)[:, None] + (keys - queries) - torch.arange(keys)
    return (distance >= 0) & (distance <= left)


def check_rotary_part(queries, keys, frozen=(), dtype=torch.float32, length=19, depth=16):
    """The keys' rows are shared by all heads, and those outside the window hold NaN."""
    q, k, v = operands(queries, keys, depth)
    q_rope, k_rope = tensors((2, 4, queries, length + 2), (2, keys, length + 5), dtype=dtype)
    k_rope.detach()[:, : max(keys - queries - 150, 0)] = torch.nan
    leaves = {"q": q, "k": k, "v": v, "q_rope": q_rope, "k_rope": k_rope}
    for name in frozen:
        leaves[name].requires_grad_(False)

    def mod(s, b, h, i, j):
        return s + 3 * torch.tanh(q_rope[b, h, i, 2:] @ k_rope[b, j, 1:-4] / length) + k_rope[b, j, 1]

    def reference(q, k, v, q_rope, k_rope):
        bias = 3 * torch.tanh(q_rope[..., 2:] @ k_rope[:, None, :, 1:-4].mT / length)
        return dense(q, k, v, lambda s: s + bias + k_rope[:, None, None, :, 1], band(queries, keys, 150))

    out = rowmax.attention(q, k, v, score_mod=mod, causal="bottom_right", window=(150, 0))
    check(out, list(leaves.values()), reference, str(dtype).removeprefix("torch."))


def test_prefill_and_decode_with_gradients():
    for queries, keys in ((1, 301), (3, 7), (77, 77), (213, 419)):
        check_rotary_part(queries, keys)


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"frozen": ["q_rope"]},
        {"frozen": ["k_rope"]},
        {"frozen": ["k"]},
        {"frozen": ["k", "v", "q_rope", "k_rope"]},
        {"dtype": torch.bfloat16, "length": 8},
        {"dtype": torch.float16, "length": 64},
        {"length": 500, "depth": 576},
    ],
    ids=str,
)
def test_other_leaves_types_and_lengths(options):
    for queries, keys in ((1, 180), (70, 240)):
        check_rotary_part(queries, keys, **options)


@pytest.mark.full
@pytest.mark.parametrize("lanes", [4, 16])
def test_gradients_with_the_tiles_of_other_cpus(lanes, monkeypatch, tmp_path):
    monkeypatch.setattr(CpuBackend, "tiling", lambda self, inputs: pointwise_tiling(inputs, lanes, 32))
    monkeypatch.setenv("ROWMAX_CACHE_DIR", str(tmp_path))
    check_rotary_part(131, 333, length=20 + lanes)


@pytest.mark.parametrize("name", full(*SCHEDULES, ARM[0], "cuda:sm_80"))
def test_other_targets_and_forms(name):
    on, (by_query, by_key) = executor(name), (rowmax.table(normal(x) / 4) for x in ((4, 90, 21), (200, 21)))
    options = {"score_mod": lambda s, b, h, i, j: s + by_query[h, i] @ by_key[j], "causal": "bottom_right"}
    for queries in (1, 90):
        q, k, v = (x.detach().numpy().astype(on.dtype) for x in operands(queries, 200))
        on.check(q, k, v, **options)
        on.check_paged(q, k, v, 16, [200, 133], **options)


@pytest.mark.full
def test_one_table_on_both_sides_with_rows_that_repeat():
    (q, k, v), (embedding,), kinds = operands(60, 60), tensors((7, 12)), torch.arange(60) ** 2 % 7
    out = rowmax.attention(
        q, k, v, score_mod=lambda s, b, h, i, j: s + embedding[kinds[i]] @ embedding[kinds[j]] / 4
    )

    def reference(q, k, v, embedding):
        return dense(q, k, v, lambda s: s + embedding[kinds] @ embedding[kinds].T / 4, torch.tensor(True))

    check(out, [q, k, v, embedding], reference)


@pytest.mark.full
def test_a_row_that_is_not_selected_has_no_say():
    (q, k, v), (by_query, by_key) = operands(40, 50), tensors((40, 16), (50, 16))
    by_key.detach()[30:] = torch.nan
    out = rowmax.attention(
        q, k, v, score_mod=lambda s, b, h, i, j: s + torch.where(j < 30, by_query[i] @ by_key[j] / 4, 0)
    )

    def reference(q, k, v, by_query, by_key):
        bias = torch.where(torch.arange(50) < 30, by_query @ by_key.T / 4, 0)
        return dense(q, k, v, lambda s: s + bias, torch.tensor(True))

    check(out, [q, k, v, by_query, by_key], reference)


@pytest.mark.full
@pytest.mark.parametrize("queries", [1, 45])
def test_derivatives_find_the_scores_of_the_softmax_even_when_they_are_huge(queries):
    """One unit in the last place would turn a weight of 1 into 0."""
    (q, k, v), (by_query, by_key) = operands(queries, 90), tensors((queries, 24), (90, 24))
    options = {"score_mod": lambda s, b, h, i, j: by_query[i] @ by_key[j] * 2.0**40}
    chosen = torch.nn.functional.one_hot((by_query @ by_key.T).argmax(1), 90).float()
    assert torch.equal(rowmax.attention_weights(q, k, **options), chosen.expand(2, 4, -1, -1))
    rowmax.attention(q, k, v, **options).sum().backward()
    assert torch.equal(v.grad, 2 * chosen.sum(0)[:, None].expand_as(v))


@pytest.mark.full
def test_selected_keys():
    (q, k, v), (by_query, by_key) = operands(48, 96), tensors((4, 48, 16), (96, 16))
    blocks = torch.tensor([[5, 0], [2, -1], [3, 4]])
    keep = (blocks[:, :, None] == torch.arange(96) // 16).any(1).repeat_interleave(16, 0)
    options = {"key_blocks": blocks[None, None], "block_size": (16, 16)}
    out = rowmax.attention(
        q, k, v, score_mod=lambda s, b, h, i, j: s + by_query[h, i] @ by_key[j] / 4, **options
    )

    def reference(q, k, v, by_query, by_key):
        return dense(q, k, v, lambda s: s + by_query @ by_key.T / 4, keep)

    check(out, [q, k, v, by_query, by_key], reference)


@pytest.mark.full
def test_packed_sequences():
    lengths = [70, 0, 33]
    leaves = q, k, v, by_query, by_key = tensors(*[(103, 2, 16)] * 3, (3, 70, 16), (70, 16))

    def mod(s, b, h, i, j):
        return s + by_query[b, i] @ by_key[j] / 4

    def reference(q, k, v, by_query, by_key):
        parts = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), by_query, strict=True)
        outs = [
            dense(*part, lambda s, x=x, n=n: s + x[:n] @ by_key[:n].T / 4, band(n, n))
            for (*part, x), n in zip(parts, lengths, strict=True)
        ]
        return torch.cat(outs, 2)[0].transpose(0, 1)

    cuts = offsets(lengths)
    check(rowmax.varlen_attention(q, k, v, cuts, cuts, score_mod=mod, causal=True), leaves, reference)


@pytest.mark.full
def test_forward_mode():
    primals = tuple(x.detach() for x in (*operands(50, 70), *tensors((50, 16), (70, 16))))

    def ours(q, k, v, by_query, by_key):
        return rowmax.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + by_query[i] @ by_key[j] / 4)

    def reference(q, k, v, by_query, by_key):
        return dense(q, k, v, lambda s: s + by_query @ by_key.T / 4, torch.tensor(True))

    tangents, wide = tuple(x.flip(-1) for x in primals), tuple(x.double() for x in primals)
    wanted = torch.func.jvp(reference, wide, tuple(x.double() for x in tangents))[1]
    assert_gradient(torch.func.jvp(ours, primals, tangents)[1].numpy(), wanted.numpy(), "float32")
