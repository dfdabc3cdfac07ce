"""torch's `scaled_dot_product_attention`."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from rowmax.api.tensors.operators import autocast
from rowmax.errors import ArgumentError, ArgumentTypeError
from rowmax.spec import finite
from rowmax.torch import calls, checks, library
from rowmax.torch.calls import Band
from rowmax_runtime.repeats.shortcuts import SCALARS, Recent
from rowmax_runtime.repeats.writing import MISS

_recent = Recent()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if not checks.is_observed():
        for shortcut in _recent.shortcuts:
            if (result := shortcut(given, {})) is not MISS:
                return result  # type: ignore[no-any-return]
    q, k, v = checks.inputs(query, key, value)
    scale = finite(scale, "scale") if isinstance(scale, Tensor) else scale
    rank = max(q.ndim, k.ndim, v.ndim)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ArgumentError(f"{_shapes(q, k, v)}; they must be [..., L, E], [..., S, E] and [..., S, Ev]")
    queries, keys = q.shape[-2], k.shape[-2]
    offset = 0
    if isinstance(attn_mask, CausalBias):  # A tensor in name only.
        if is_causal or (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (queries, keys):
            raise ArgumentError(
                f"attn_mask is a causal bias of {attn_mask.seq_len_q} by {attn_mask.seq_len_kv}; it must be "
                f"{queries} by {keys}, and is_causal must be False"
            )
        offset = keys - queries if attn_mask.variant == CausalVariant.LOWER_RIGHT else 0
        attn_mask, is_causal = None, True

    if q.ndim == k.ndim == v.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]:
        leading = tuple(q.shape[:2])
    else:
        q, k, v = broadcast(q, k, v, enable_gqa)
        leading = tuple(q.shape[:-2])
    mask = None if attn_mask is None else _mask(attn_mask, q, (*leading, queries, keys)[-rank:])
    if len(leading) > 2:
        mask = None if mask is None else _fold_mask(mask, leading)
        q, k, v = q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4)

    # As in torch, the result is laid out like the query, so the caller's `view` of it works.
    heads_last = bool(0 < q.stride(1) < q.stride(2))
    right = 0 if is_causal else None
    out: Tensor
    if checks.is_training(dropout_p, q, k, v, mask):
        out = calls.train(
            q, k, v, Band(None, right, offset), heads_last, mask=mask, scale=scale, dropout_p=dropout_p
        )
    elif checks.is_observed(q, k, v, mask):
        out = library.attention(q, k, v, mask, None, None, right, offset, None, scale, None, heads_last)
    else:
        scale, band = scale if scale is None else float(scale), Band(None, right, offset)
        out = calls.attend(q, k, v, mask, None, band, scale, None, heads_last)
        if all(map(operator.is_, given, (q, k, v, mask))) and SCALARS.issuperset(map(type, given[4:])):
            _remember(given, band, scale, heads_last)
    out = out.transpose(1, 2) if heads_last else out
    return out if rank == 4 else out.view((*leading, queries, v.shape[-1])[-rank:])


def _remember(given: tuple[Any, ...], band: Band, scale: float | None, heads_last: bool) -> None:
    """Let calls like this one, whose tensors the kernel takes as they are, skip all that led here."""
    q, k, v = given[:3]
    if _recent.is_due((q.shape, k.shape)) and q.numel() and v.shape[3]:
        _recent.add(given, {}, calls.repeated(q, v, band, scale, heads_last))


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"


def broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views of rank 4 or more with the same batch axes, in which K and V have as few heads as they can."""
    given, rank = (q, k, v), max(q.ndim, k.ndim, v.ndim, 4)
    q, k, v = (x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in given)
    heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if enable_gqa and heads:
        if not k_heads or not v_heads or heads % k_heads or heads % v_heads:
            raise ArgumentError(f"{_shapes(*given)}; the heads of key and value must divide those of query")
        if k_heads != v_heads and min(k_heads, v_heads) > 1:
            common = math.lcm(k_heads, v_heads)
            k, v = k.repeat_interleave(common // k_heads, -3), v.repeat_interleave(common // v_heads, -3)
    kv_heads = _common(k.shape[-3], v.shape[-3])
    if not enable_gqa:
        heads = _common(heads, k_heads, v_heads)
    batch = [_common(q.shape[axis], k.shape[axis], v.shape[axis]) for axis in range(rank - 3)]
    if min(heads, kv_heads, *batch) < 0:
        raise ArgumentError(
            f"{_shapes(*given)}; all but their last two axes must broadcast"
            + ("" if enable_gqa else " (for fewer key heads, pass enable_gqa=True)")
        )
    if q.shape[:-3] == k.shape[:-3] == v.shape[:-3] and heads == q.shape[-3] and k_heads == v_heads:
        return q, k, v
    return q.expand(*batch, heads, -1, -1), *(x.expand(*batch, kv_heads, -1, -1) for x in (k, v))  # type: ignore[return-value]


def _common(*sizes: int) -> int:
    """What some sizes broadcast to, or -1."""
    common = 1
    for size in sizes:
        if size != 1:
            common = size if common == 1 or common == size else -1
    return common


def _mask(mask: Tensor, q: Tensor, scores: tuple[int, ...]) -> Tensor:
    checks.tensor(mask, "attn_mask")
    mask = autocast(mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise ArgumentTypeError(f"attn_mask is {mask.dtype}; it must be bool, float32 or the type of query")
    fits = mask.ndim <= len(scores)
    for axis in range(1, min(mask.ndim, len(scores)) + 1):
        fits = fits and (mask.shape[-axis] == 1 or mask.shape[-axis] == scores[-axis])
    if not fits:
        raise ArgumentError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {scores}")
    return mask


def _fold_mask(mask: Tensor, leading: tuple[int, ...]) -> Tensor:
    """A mask for inputs whose batch axes are made one."""
    if mask.ndim <= 3:
        return mask
    return mask.expand(*leading[:-1], -1, -1, -1).flatten(0, -4)
