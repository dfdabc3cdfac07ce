"""`attn_implementation="rowmax"` for transformers. Importing this module registers it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rowmax.errors import ArgumentError
from rowmax.torch import calls, checks, library, model_masks
from rowmax.torch.calls import Band
from rowmax.torch.model_masks import ModelMask

# What some models pass to their attention function, and would be wrong to ignore.
_UNSUPPORTED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each token",
    "head_mask": "a mask of heads",
}
_USE_EAGER = 'load the model with attn_implementation="eager"'


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ModelMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [B, H, L, D] in, with the cache's own heads; [B, L, H, D] out."""
    checks.no_dropout(dropout, "the attention dropout", "call model.eval()")
    if output_attentions:
        raise ArgumentError(f"output_attentions is set, but rowmax never forms the weights; {_USE_EAGER}")
    for name in others:
        if name in _UNSUPPORTED and others[name] is not None:
            raise ArgumentError(
                f"{type(module).__name__} needs {_UNSUPPORTED[name]}, which rowmax lacks; {_USE_EAGER}"
            )
    q, k, v = checks.inputs(query, key, value)

    left = right = None
    offset: Any = 0
    if isinstance(attention_mask, ModelMask):
        mask = attention_mask.dense
        if mask is None:
            mask, left, right = attention_mask.keep, attention_mask.left, attention_mask.right
            offset = attention_mask.offset
            if attention_mask.shape[2] != q.shape[2] or attention_mask.shape[3] != k.shape[2]:
                mask, left, right, offset = attention_mask.tensor()[..., : k.shape[2]], None, None, 0
    elif attention_mask is not None:
        checks.tensor(attention_mask, "attention_mask")
        mask = attention_mask
    else:
        mask = None
        if q.shape[2] > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
            right = 0
    if position_bias is not None:
        checks.tensor(position_bias, "position_bias")
        mask = _with_bias(mask, position_bias)
    if s_aux is not None:
        checks.tensor(s_aux, "s_aux")
        s_aux = s_aux.detach().reshape(-1).float()

    if isinstance(offset, Tensor):
        return library.attention(q, k, v, mask, s_aux, left, right, 0, offset, scaling, softcap, True), None
    if checks.is_observed(q, k, v, mask):
        return library.attention(
            q, k, v, mask, s_aux, left, right, offset, None, scaling, softcap, True
        ), None
    return calls.attend(q, k, v, mask, s_aux, Band(left, right, offset), scaling, softcap, True), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


AttentionInterface.register("rowmax", attention)
AttentionMaskInterface.register("rowmax", model_masks.build)
