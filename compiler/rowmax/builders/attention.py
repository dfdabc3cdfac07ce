"""Attention in all its forms, as one `iree_linalg_ext.attention` op on views of the arguments."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from rowmax.builders import variant
from rowmax.builders.attention_signature import describe, table_name
from rowmax.builders.grouped import K1, K2, B, G, Grouped, H, M, N
from rowmax.builders.signature import entry
from rowmax.builders.variant import Array, Mods
from rowmax.ir import attention as linalg_ext
from rowmax.ir import tensors
from rowmax.ir.value import Integer, Value, maximum, minimum
from rowmax.spec import AttentionSpec


def build(spec: AttentionSpec, mods: Mods, attributes: Mapping[str, object] | None = None) -> None:
    """Add the function `main` to the module that is being built."""
    arguments, results, checks, work = describe(spec, mods)
    with entry(arguments, results, checks=checks, work=work) as call:
        call.results += attend(spec, mods, call.arguments, attributes)


def attend(
    spec: AttentionSpec,
    mods: Mods,
    arguments: Mapping[str, Value],
    attributes: Mapping[str, object] | None = None,
) -> list[Value]:
    """The output, and the log-sum-exp if the spec asks for it. Arguments go by their names in `describe`."""
    sources: dict[Hashable, Value] = {Array(name, v.dtype): v for name, v in arguments.items()}
    sources.update({slot: arguments[table_name(slot)] for slot in mods.tables})
    q, k, v = _views(spec, arguments)
    heads_first = spec.layout == "bhsd" and spec.form != "varlen"
    q_axis, kv_axis = (1 if heads_first else 2), (1 if heads_first or spec.form == "paged" else 2)
    q_loops = (B, H, G, M) if heads_first else (B, M, H, G)
    kv_loops = (B, H, K2) if kv_axis == 1 else (B, K2, H)

    # From the arguments, since the host's checks outlive the views. Packed tokens have no batch axis.
    q_heads, kv_heads = (
        tensors.size(arguments[name], axis - (spec.form == "varlen"))
        for name, axis in (("q", q_axis), ("k", kv_axis))
    )
    group = spec.group or _group(q_heads, kv_heads)
    q = tensors.split_axis(q, q_axis, [kv_heads, group])
    grouped, score = Grouped(q_loops, group, sources), variant.score(spec, mods)
    keys, values = (k, (*kv_loops, K1)), (v, (*kv_loops, N))
    results = [grouped.attend(q, keys, values, spec.scale or 0.0, score, str(spec.out_dtype), attributes)]
    if spec.return_lse or spec.sinks or spec.v_scale:
        lse_loops = (H, G, B, M) if spec.form == "varlen" else (B, H, G, M)
        results = grouped.finish(results[0], variant.results(spec)[: 1 + spec.return_lse], lse_loops)
    if spec.form == "varlen":
        joined = [tensors.join_axes(r, axis, 2) for r, axis in zip(results, (2, 0), strict=False)]
        return [linalg_ext.packed(r, arguments["cu_seqlens_q"], axis) for axis, r in enumerate(joined)]
    return [tensors.join_axes(r, axis, 2) for r, axis in zip(results, (q_axis, 1), strict=False)]


def _views(spec: AttentionSpec, arguments: Mapping[str, Value]) -> list[Value]:
    """Q, K and V with a batch axis and a length axis."""
    q, k, v = (arguments[name] for name in "qkv")
    if spec.form == "varlen":
        offsets = [arguments[f"cu_seqlens_{side}"] for side in "qkk"]
        sequences = tensors.size(offsets[0], 0) - 1
        return [linalg_ext.ragged(x, cu, sequences) for x, cu in zip((q, k, v), offsets, strict=True)]
    if spec.form == "paged":
        table = arguments["page_table"]
        pages, heads, page_size, _ = tensors.sizes(k)
        keys = tensors.index(tensors.size(table, 1)) * page_size * minimum(tensors.index(pages), 1)
        shapes = ([tensors.size(q, 0), heads, keys, tensors.size(x, 3)] for x in (k, v))
        return [q, *(linalg_ext.paged(x, table, shape) for x, shape in zip((k, v), shapes, strict=True))]
    return [q, k, v]


def _group(q_heads: Integer, kv_heads: Integer) -> Value:
    q_heads, kv_heads = tensors.index(q_heads), tensors.index(kv_heads)
    group = q_heads // maximum(kv_heads, 1)
    tensors.require((group * kv_heads).eq(q_heads), "the heads of q must be a multiple of the heads of k")
    return group
