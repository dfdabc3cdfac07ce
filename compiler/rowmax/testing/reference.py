"""Attention in float64 NumPy, written to be plainly right. It shares no code with the compiler."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rowmax.errors import ArgumentError, ArgumentTypeError

__all__ = ["reference_attention"]

Array: TypeAlias = NDArray[Any]

_SCORES_AT_ONCE = 2**21


def reference_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    mask: Any = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    kv_lengths: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    layout: str = "bhsd",
    k_scale: Any = None,
    v_scale: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    target: Any = None,
) -> Any:
    """What `rowmax.attention` computes, as a new float64 array, or (out, lse) with `return_lse`.

    `out_dtype`, `out` and `target` are ignored, so that one set of options serves both functions.
    """
    q, k, v = _operands(q, k, v, layout)
    batch, heads, queries, head_dim = q.shape
    kv_heads, keys = k.shape[1:3]
    lengths = _lengths(kv_lengths, batch, keys)
    _check_causal(causal, queries, [keys] if kv_lengths is None else lengths)
    left, right = (None, None) if window is None else window
    scale = 1 / math.sqrt(head_dim) if scale is None else float(scale)
    k_scales = _broadcast("k_scale", 1.0 if k_scale is None else k_scale, (kv_heads,))
    v_scales = _broadcast("v_scale", 1.0 if v_scale is None else v_scale, (kv_heads,))
    sinks = _broadcast("sinks", -np.inf if sinks is None else sinks, (heads,))
    mask = _broadcast("mask", True if mask is None else mask, (batch, heads, queries, keys))

    def scores_of(b: int, h: int, rows: slice, key: Array) -> Array:
        """The final logits of some rows of one head, with -inf for the keys that are excluded."""
        i, j = np.arange(queries, dtype=np.int64)[rows, None], np.arange(len(key), dtype=np.int64)[None, :]
        scores: Array = q[b, h, rows].astype(np.float64) @ key.T * scale
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        if score_mod is not None and scores.size:
            modified = _call(score_mod, scores, [[b]], [[h]], i, j)
            scores = np.broadcast_to(modified, scores.shape).astype(np.float64)
        keep = mask[b, h, rows, : len(key)]
        if keep.dtype != bool:
            bias = keep.astype(np.float64)
            scores, keep = scores + bias, bias != -np.inf
        position = i + len(key) - queries if causal == "bottom_right" else i
        if causal:
            keep = keep & (j <= position)
        if left is not None:
            keep = keep & (position - j <= left)
        if right is not None:
            keep = keep & (j - position <= right)
        if mask_mod is not None and scores.size:
            kept = _call(mask_mod, [[b]], [[h]], i, j)
            if kept.dtype != bool:
                raise ArgumentTypeError(f"mask_mod returned {kept.dtype}; it must return booleans")
            keep = keep & kept
        return np.where(keep, scores, -np.inf)

    result = np.zeros((batch, heads, queries, v.shape[3]))
    lse = np.zeros((batch, heads, queries))
    step = max(1, _SCORES_AT_ONCE // max(keys, 1))
    with np.errstate(all="ignore"):
        for b, h in np.ndindex(batch, heads):
            shared = h // (heads // kv_heads)
            key = k[b, shared, : lengths[b]].astype(np.float64) * float(k_scales[shared])
            value = v[b, shared, : lengths[b]].astype(np.float64) * float(v_scales[shared])
            for start in range(0, queries, step):
                rows = slice(start, start + step)
                scores = scores_of(b, h, rows, key)
                result[b, h, rows], lse[b, h, rows] = _weighted_mean(scores, value, float(sinks[h]))
    if layout == "bshd":
        result = np.ascontiguousarray(result.swapaxes(1, 2))
    return (result, lse) if return_lse else result


def _weighted_mean(scores: Array, values: Array, sink: float) -> tuple[Array, Array]:
    """softmax(scores) @ values with `sink` as one more logit, and the log-sum-exp."""
    peak = np.maximum(scores.max(axis=1, keepdims=True, initial=-np.inf), sink)
    empty = peak == -np.inf
    peak = np.where(empty, 0.0, peak)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=1, keepdims=True) + np.exp(sink - peak)
    # A zero weight would not stop a NaN or an infinity in a product of matrices.
    finite = np.isfinite(values).all(axis=1)
    sums = weights[:, finite] @ values[finite]
    for j in np.flatnonzero(~finite):
        kept = scores[:, j] != -np.inf
        sums[kept] += weights[kept, j, None] * values[j]
    return sums / np.where(empty, 1.0, total), (peak + np.log(total))[:, 0]


def _operands(q: Any, k: Any, v: Any, layout: str) -> tuple[Array, Array, Array]:
    if layout not in ("bhsd", "bshd"):
        raise ArgumentError(f"layout is {layout!r}; it must be 'bhsd' or 'bshd'")
    q, k, v = map(_to_numpy, (q, k, v))
    shapes = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ArgumentError(f"{shapes}; each must have 4 axes")
    if layout == "bshd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    grouped = q.shape[1] % k.shape[1] == 0 if k.shape[1] else q.shape[1] == 0
    if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3] or not grouped:
        raise ArgumentError(
            f"{shapes}; in 'bhsd' order they must be [B, Hq, Lq, D], [B, Hkv, Lk, D] and [B, Hkv, Lk, Dv], "
            "with Hq a multiple of Hkv"
        )
    return q, k, v


def _lengths(kv_lengths: Any, batch: int, keys: int) -> list[int]:
    if kv_lengths is None:
        return [keys] * batch
    lengths = _to_numpy(kv_lengths)
    if lengths.shape != (batch,) or not all(isinstance(n, int) and 0 <= n <= keys for n in lengths.tolist()):
        raise ArgumentError(f"kv_lengths is {lengths}; it must hold {batch} integers from 0 to {keys}")
    return list(lengths.tolist())


def _check_causal(causal: bool | str, queries: int, lengths: list[int]) -> None:
    if causal not in (False, True, "top_left", "bottom_right"):
        raise ArgumentError(f"causal is {causal!r}; it must be a bool, 'top_left' or 'bottom_right'")
    if causal and not isinstance(causal, str) and any(length != queries for length in lengths):
        raise ArgumentError(
            f"causal=True is ambiguous with {queries} queries and {', '.join(map(str, lengths))} keys; "
            "use 'top_left' or 'bottom_right'"
        )


def _broadcast(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = _to_numpy(value)
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ArgumentError(f"{name} has shape {array.shape}; it must broadcast to {shape}") from None


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _to_numpy(value: Any) -> Array:
    if _is_tensor(value):
        # NumPy has no bf16 or f8 of its own, and float32 holds both exactly.
        small = value.is_floating_point() and value.element_size() < 4
        return np.asarray((value.float() if small else value).numpy(force=True))
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _call(mod: Callable[..., Any], *arguments: Any) -> Array:
    return _to_numpy(mod(*map(_Operand.of, arguments)))


class _Operand(np.ndarray[Any, Any]):
    """A NumPy array that torch's functions accept too, so that a mod may use either library, or both."""

    @staticmethod
    def of(value: Any) -> Any:
        array = _to_numpy(value)
        wide = {"b": np.bool_, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64)
        return array.astype(wide, copy=False).view(_Operand)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # `score += bias` rebinds the name, as it would for a number.
        kwargs.pop("out", None)
        operands = [_plain(x) for x in inputs]
        if ufunc is np.power and np.any(np.less(operands[1], 0)):
            ufunc = np.float_power  # As in Python, 2 ** -1 is 0.5.
        return _Operand.of(getattr(ufunc, method)(*operands, **kwargs))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _Operand.of(func(*map(_plain, args), **{name: _plain(x) for name, x in kwargs.items()}))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__getitem__":
            return _Lookup(_to_numpy(args[0]), ())[args[1]]
        return cls.of(func(*map(_torch, args), **{name: _torch(x) for name, x in (kwargs or {}).items()}))

    def __len__(self) -> int:
        # With a length, torch would take an index for a tuple of indices.
        raise TypeError("the arguments of a mod stand for single numbers, which have no length")

    def __getattr__(self, name: str) -> Any:
        """The methods of a tensor, such as `abs` and `to`."""
        if name.startswith("_") or "torch" not in sys.modules:
            raise AttributeError(name)
        method = getattr(sys.modules["torch"].Tensor, name)
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    @property
    def dtype(self) -> Any:
        """The type that a kernel computes this in, spelled for torch once that is imported."""
        name = np.asarray(self).dtype.name.replace("float64", "float32")
        return getattr(sys.modules["torch"], name) if "torch" in sys.modules else np.dtype(name)

    def astype(self, dtype: Any) -> Any:  # type: ignore[override]
        from_torch = type(dtype).__module__ == "torch"
        return self.to(dtype) if from_torch else _Operand.of(np.asarray(self).astype(dtype))


def _plain(value: Any) -> Any:
    return np.asarray(_Operand.of(value)) if isinstance(value, _Operand) or _is_tensor(value) else value


def _torch(value: Any) -> Any:
    return sys.modules["torch"].from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value


class _Lookup:
    """A captured tensor, indexed as in a kernel: from the end if negative, then clamped."""

    def __init__(self, array: Array, indices: tuple[Any, ...]) -> None:
        self.array, self.indices = array, indices

    def __getitem__(self, key: Any) -> Any:
        indices = self.indices + tuple(map(_to_numpy, key if isinstance(key, tuple) else (key,)))
        if len(indices) < self.array.ndim:
            return _Lookup(self.array, indices)
        pairs = zip(indices, self.array.shape, strict=True)
        return _Operand.of(self.array[tuple(np.clip(i, -size, size - 1) for i, size in pairs)])
