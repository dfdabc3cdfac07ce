"""Running kernels on torch's tensors, with torch's thread count."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowmax.api.tensors import operators
from rowmax.torch import checks
from rowmax_runtime import arrays

_attention = operators.on_torch_threads("attention")
_weights = operators.on_torch_threads("attention_weights")


class Band(NamedTuple):
    """The keys that a query sees: from `left` before its position to `right` after. None is open."""

    left: int | None = None
    right: int | None = None
    offset: int = 0
    """The position of the first query among the keys."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    band: Band,
    scale: float | None,
    softcap: float | None,
    heads_last: bool,
) -> Tensor:
    """A new contiguous [B, H, Lq, Dv], or [B, Lq, H, Dv] if `heads_last`."""
    options: dict[str, Any] = {"scale": scale}
    if mask is not None or sinks is not None or softcap is not None:
        options.update(mask=mask, sinks=sinks, softcap=softcap)
    if not (q.numel() and v.shape[3]) and not (out := new_output(q, v, heads_last)).numel():
        return out
    return _run(q, k, v, band, heads_last, options)  # type: ignore[no-any-return]


def repeated(q: Tensor, v: Tensor, band: Band, scale: float | None, heads_last: bool) -> Callable[..., Any]:
    """`attend` for CPU tensors like these, and any mask. It gives [B, H, Lq, Dv] in either layout."""
    (batch, heads, queries, _), width = q.shape, v.shape[3]
    strides = (queries * heads * width, width, heads * width, 1)
    new_out = arrays.strided_maker((batch, heads, queries, width), strides, q.dtype) if heads_last else None

    def again(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Any:
        options: dict[str, Any] = {"scale": scale}
        if mask is not None:
            options["mask"] = mask
        k, v = _place(q, k, v, band, options)
        if new_out is not None:
            options["out"] = new_out()
        return _attention(q, k, v, **options)

    return again


def attend_with(
    q: Tensor, k: Tensor, v: Tensor, band: Band, heads_last: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """`attend` with any options of `rowmax.attention`. The log-sum-exp is empty unless asked for."""
    results = _run(q, k, v, band, heads_last, options)
    return results if options.get("return_lse") else (results, q.new_empty(0, dtype=torch.float32))


def train(q: Tensor, k: Tensor, v: Tensor, band: Band, heads_last: bool, **options: Any) -> Any:
    """`attend` with derivatives and dropout, and any options of `rowmax.attention`."""
    k, v = _place(q, k, v, band, options)
    if heads_last:  # The gradients are then laid out as the projections were.
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        options["layout"] = "bshd"
    if checks.needs_operator(q, k, v):
        return operators.compiled("attention", (q, k, v), options)
    return _attention(q, k, v, **options)


def weights(q: Tensor, k: Tensor, band: Band, **options: Any) -> Any:
    """The weights of `train`, which may stop at the last key that a query sees."""
    k, _ = _place(q, k, k, band, options)
    if checks.needs_operator(q, k):
        return operators.compiled("attention_weights", (q, k), options)
    return _weights(q, k, **options)


def new_output(q: Tensor, v: Tensor, heads_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    batch, heads, queries, _ = q.shape
    middle = (queries, heads) if heads_last else (heads, queries)
    return q.new_empty((batch, *middle, v.shape[3]), dtype=dtype)


def _run(q: Tensor, k: Tensor, v: Tensor, band: Band, heads_last: bool, options: dict[str, Any]) -> Any:
    k, v = _place(q, k, v, band, options)
    if not heads_last:
        return _attention(q, k, v, **options)
    # With one query, the two layouts are the same bytes.
    if q.shape[2] == 1 and not options.get("return_lse"):
        return _attention(q, k, v, **options).view(q.shape[0], 1, q.shape[1], v.shape[3])
    out = new_output(q, v, True, options.get("out_dtype"))
    results = _attention(q, k, v, **options, out=out.transpose(1, 2))
    return (out, results[1]) if options.get("return_lse") else out


def _place(q: Tensor, k: Tensor, v: Tensor, band: Band, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Add a band to `options`, so that no offset is compiled in. K and V may lose their unseen ends."""
    left, right, offset = band
    if left is None and right is None:
        return k, v
    keys, end, mask = k.shape[2], offset + q.shape[2], options.get("mask")
    is_known = not isinstance(offset, Tensor)
    if is_known and right == 0 and end <= keys:
        # Causal prefill, decoding and a half-filled static cache all become this one kernel.
        options.update(causal="bottom_right", window=(left, None))
        if end == keys or v.shape[2] != keys:  # The kernel reports lengths that differ.
            return k, v
        end = max(end, 0)
        if mask is not None and mask.ndim and mask.shape[-1] == keys:
            options["mask"] = mask[..., :end]
        return k[:, :, :end], v[:, :, :end]
    if is_known and offset == 0:
        options.update(window=(left, right))
        return k, v
    given = options.get("mask_mod")

    def within(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        ahead = kv_idx - (q_idx + offset)
        keep = (left is None or ahead >= -left) & (right is None or ahead <= right)
        return keep if given is None else keep & given(b, h, q_idx, kv_idx)

    options["mask_mod"] = within
    return k, v
