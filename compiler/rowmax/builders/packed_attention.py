"""Attention within each of several sequences that are packed as [tokens, hidden]."""

from __future__ import annotations

from rowmax.builders.attention import attend
from rowmax.builders.signature import Dim, Operand, entry
from rowmax.builders.variant import Mods
from rowmax.ir import tensors
from rowmax.ir.structured import static_size
from rowmax.ir.value import Value
from rowmax.spec import AttentionSpec
from rowmax.target import Target


def build(
    target: Target, dtype: str, hidden: int, value_hidden: int, num_heads: int, scale: float | None
) -> None:
    widths = {"q": hidden, "k": hidden, "v": value_hidden}
    arguments = [Operand(name, dtype, ["tokens", width]) for name, width in widths.items()]
    arguments.append(Operand("cu_seqlens", "int32", [Dim("batch", plus=1)]))
    with entry(
        arguments,
        [Operand("out", dtype, ["tokens", value_hidden])],
        checks=[{"kind": "offsets", "of": "cu_seqlens", "total": "tokens"}],
        work=["tokens", "tokens", hidden + value_hidden],
    ) as call:
        call.results += [attend_packed(*call.arguments.values(), num_heads=num_heads, scale=scale)]


def attend_packed(
    q: Value, k: Value, v: Value, cu_seqlens: Value, *, num_heads: int, scale: float | None
) -> Value:
    """The kernel of varlen attention, on views that split the hidden axis into heads."""
    q, k, v = (tensors.split_axis(x, 1, [num_heads, static_size(x, 1) // num_heads]) for x in (q, k, v))
    spec = AttentionSpec(
        static_size(q, 2), q.dtype, q_heads=num_heads, value_dim=static_size(v, 2), form="varlen", scale=scale
    )
    arguments = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    return tensors.join_axes(attend(spec, Mods(), arguments)[0], 1, 2)
