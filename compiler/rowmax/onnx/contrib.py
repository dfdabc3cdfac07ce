"""onnxruntime's com.microsoft operators, restated with the standard Attention and its relatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from rowmax.errors import LoweringError
from rowmax.onnx import sizes
from rowmax.onnx.editor import Editor
from rowmax.onnx.loader import MICROSOFT, describe
from rowmax.onnx.rules.matching import SWAP_HEADS, is_used, operand, optional

Outputs = Sequence[ir.Value | None]

_INT64 = int(ir.DataType.INT64)


class GroupQuery(NamedTuple):
    """Q, K and V are [B, S, H·D]. `total` is [1]. Each row's number of keys and first new key are [B, 1]."""

    q: ir.Value
    k: ir.Value
    v: ir.Value
    past_k: ir.Value | None
    past_v: ir.Value | None
    bias: ir.Value | None
    sinks: ir.Value | None
    heads: int
    kv_heads: int
    scale: float | None
    total: ir.Value
    lengths: ir.Value
    start: ir.Value


def standardize(ed: Editor, node: ir.Node) -> bool:
    """Rewrite one com.microsoft node. Raises LoweringError for what has no standard equivalent."""
    if node.domain != MICROSOFT or node.op_type not in _OPERATORS:
        return False
    outputs = _OPERATORS[node.op_type](ed, node)
    for index, old in enumerate(node.outputs):
        if is_used(old):
            if index >= len(outputs) or (new := outputs[index]) is None:
                raise LoweringError(f"{describe(node)}: output {index} ({old.name!r}) is not supported")
            ed.replace(old, new)
    return True


def known_inputs(node: ir.Node, count: int, *attributes: str, **inert: object) -> list[ir.Value | None]:
    """The first `count` inputs. Refuses later ones, unlisted attributes, and `inert` ones at other values."""
    for index, value in enumerate(node.inputs[count:], count):
        if value is not None:
            raise LoweringError(f"{describe(node)}: input {index} ({value.name!r}) is not supported")
    for name, attribute in node.attributes.items():
        if name not in attributes and (name not in inert or attribute.value != inert[name]):
            raise LoweringError(
                f"{describe(node)}: the attribute {name}={attribute.value!r} is not supported"
            )
    return [optional(node, index) for index in range(count)]


def _needed(node: ir.Node, value: ir.Value | None, name: str) -> ir.Value:
    if value is None:
        raise LoweringError(f"{describe(node)} lacks its input {name}")
    return value


def _heads(node: ir.Node, name: str) -> int:
    if (count := node.attributes.get_int(name, 0)) <= 0:
        raise LoweringError(f"{describe(node)}: {name} is {count}; it must be positive")
    return count


def _rank(ed: Editor, node: ir.Node, value: ir.Value, *allowed: int) -> int:
    shape = ed.facts.shape(value)
    if shape is None or len(shape) not in allowed:
        got = "an unknown rank" if shape is None else f"shape {sizes.show(shape)}"
        raise LoweringError(f"{describe(node)}: {value.name!r} has {got}; its rank must be one of {allowed}")
    return len(shape)


def _range(ed: Editor, length: ir.Value) -> ir.Value:
    return ed.op("Range", 0, ed.op("Squeeze", length), 1)


def _by_head(ed: Editor, x: ir.Value, heads: int) -> ir.Value:
    head_dim = ed.op("Div", ed.size(x, 2), [heads])
    return ed.op("Transpose", ed.op("Reshape", x, ed.concat([0, 0, heads], head_dim)), perm=SWAP_HEADS)


def _merged(ed: Editor, x: ir.Value) -> ir.Value:
    """[B, S, H, D] as [B, S, H·D]."""
    return ed.op("Reshape", x, ed.concat([0, 0], ed.op("Mul", ed.size(x, 2), ed.size(x, 3))))


def _biased(ed: Editor, parts: list[ir.Value], bias: ir.Value | None) -> list[ir.Value]:
    """Each of Q, K and V plus its stretch of one long bias."""
    if bias is None:
        return parts
    results, start = [], ed.constant([0])
    for part in parts:
        stop = ed.op("Add", start, ed.size(part, -1))
        results.append(ed.op("Add", part, ed.op("Slice", bias, start, stop)))
        start = stop
    return results


def _additive(ed: Editor, keep: ir.Value, bias: ir.Value | None) -> ir.Value:
    return keep if bias is None else ed.op("Where", keep, bias, ed.constant(float("-inf"), bias.dtype))


def _scale(node: ir.Node) -> float | None:
    """onnxruntime takes a scale of 0 for the default."""
    if (scale := node.attributes.get_float("scale", 0.0)) < 0:
        raise LoweringError(
            f"{describe(node)}: the attribute scale={scale} is not supported; it must be positive"
        )
    return scale or None


def _multi_head(ed: Editor, node: ir.Node) -> Outputs:
    query, key, value, bias, padding, mask, past_k, past_v = known_inputs(
        node, 8, "num_heads", "scale", "unidirectional", "mask_filter_value"
    )
    query, heads = _needed(node, query, "query"), _heads(node, "num_heads")
    if _rank(ed, node, query, 3, 5) == 5:
        parts = _biased(ed, [_merged(ed, ed.op("Gather", query, n, axis=3)) for n in range(3)], bias)
    elif (rank := _rank(ed, node, key := _needed(node, key, "key"), 3, 4, 5)) == 5:
        parts = _biased(ed, [query, *(_merged(ed, ed.op("Gather", key, n, axis=3)) for n in range(2))], bias)
    elif rank == 4:  # The keys and values of a cache, which hold their bias already.
        cached = (ed.op("Transpose", x, perm=SWAP_HEADS) for x in (key, _needed(node, value, "value")))
        parts = [*_biased(ed, [query], bias), *(_merged(ed, x) for x in cached)]
    else:
        parts = _biased(ed, [query, key, _needed(node, value, "value")], bias)
    q, k, v = parts
    start = ed.constant([0]) if past_k is None else ed.size(past_k, 2)
    keys = ed.op("Add", start, ed.size(k, 1))
    if padding is not None:
        padding = ed.op("Cast", padding, to=_INT64)
        if (rank := _rank(ed, node, padding, 1, 2, 3)) == 1:
            lengths = ed.op("Unsqueeze", ed.op("Slice", padding, [0], ed.size(q, 0)), [1])
            keep = ed.op("Less", _range(ed, keys), lengths)
        else:
            keep = ed.op("Greater", padding, 0)
        fill = ed.constant(node.attributes.get_float("mask_filter_value", -10000.0), q.dtype)
        penalty = ed.op(
            "Where", ed.op("Unsqueeze", keep, [1] if rank == 3 else [1, 2]), ed.constant(0, q.dtype), fill
        )
        mask = penalty if mask is None else ed.op("Add", mask, penalty)
    causal = node.attributes.get_int("unidirectional", 0)
    if causal and ed.shape(q, "the query")[1] != ed.shape(k, "the key")[1]:
        # onnxruntime hides no key from the last query, even when there are more keys than queries.
        row = ed.op("Unsqueeze", _range(ed, ed.size(q, 1)), [1])
        reach = ed.op(
            "Where", ed.op("Equal", ed.op("Add", row, 1), ed.size(q, 1)), keys, ed.op("Add", row, start)
        )
        mask, causal = _additive(ed, ed.op("LessOrEqual", _range(ed, keys), reach), mask), 0
    attributes = {
        "q_num_heads": heads,
        "kv_num_heads": heads,
        "scale": _scale(node),
        "is_causal": causal or None,
    }
    if past_k is not None:
        return ed.node(
            "Attention", [q, k, v, mask, past_k, _needed(node, past_v, "past_value")], attributes, outputs=3
        ).outputs
    return [
        ed.node("Attention", [q, k, v, mask], attributes).outputs[0],
        *(_by_head(ed, x, heads) for x in (k, v)),
    ]


def read_group_query(ed: Editor, node: ir.Node) -> GroupQuery:
    """The operands of a GroupQueryAttention node, unpacked and rotated."""
    q, k, v, past_k, past_v, last, total, cos, sin, positions, bias, sinks = known_inputs(
        node,
        12,
        *("num_heads", "kv_num_heads", "scale", "softcap", "causal", "local_window_size", "smooth_softmax"),
        *("do_rotary", "rotary_interleaved", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
        qk_output=0,
        sliding_window_cache=0,
        kv_cache_bit_width=0,
        k_quant_type="NONE",
        v_quant_type="NONE",
    )
    q, heads, kv_heads = _needed(node, q, "query"), _heads(node, "num_heads"), _heads(node, "kv_num_heads")
    _rank(ed, node, q, 3)
    if k is None:
        head_dim = ed.op("Div", ed.size(q, 2), [heads + 2 * kv_heads])
        q, k, v = ed.node(
            "Split", [q, ed.op("Mul", head_dim, [heads, kv_heads, kv_heads])], {"axis": 2}, outputs=3
        ).outputs
    v, queries = _needed(node, v, "value"), ed.size(q, 1)
    total = ed.op("Reshape", ed.op("Cast", _needed(node, total, "total_sequence_length"), to=_INT64), [1])
    lengths = ed.op(
        "Add", ed.op("Reshape", ed.op("Cast", _needed(node, last, "seqlens_k"), to=_INT64), [-1, 1]), 1
    )
    # A first prompt is padded on the right. After it, the new tokens are each row's last.
    first = ed.op("Equal", queries, total)
    start = ed.op("Where", first, 0, ed.op("Sub", lengths, queries))
    own = ed.op("Add", start, _range(ed, queries))
    if node.attributes.get_int("do_rotary", 0):
        ids = own
        if positions is not None:
            ids = ed.op(
                "Where",
                first,
                ed.op("Add", ed.op("Gather", ed.op("Reshape", positions, [-1]), [0]), own),
                positions,
            )
        caches = [_needed(node, cos, "cos_cache"), _needed(node, sin, "sin_cache"), ids]
        options = {
            "interleaved": node.attributes.get_int("rotary_interleaved", 0),
            "rotary_embedding_dim": _rotated_width(ed, node, caches[0]),
        }
        q, k = (
            ed.node("RotaryEmbedding", [x, *caches], options | {"num_heads": count}).outputs[0]
            for x, count in ((q, heads), (k, kv_heads))
        )
    if sinks is None and node.attributes.get_int("smooth_softmax", 0) == 1:
        sinks = ed.constant([0] * heads, q.dtype)
    return GroupQuery(
        q, k, v, past_k, past_v, bias, sinks, heads, kv_heads, _scale(node), total, lengths, start
    )


def _group_query(ed: Editor, node: ir.Node) -> Outputs:
    q, k, v, past_k, past_v, bias, sinks, heads, kv_heads, scale, total, lengths, start = read_group_query(
        ed, node
    )
    queries = ed.size(q, 1)
    own = ed.op("Add", start, _range(ed, queries))
    capacity = total if past_k is None else ed.op("Max", total, ed.size(past_k, 2))
    present = [
        _append(ed, past, _by_head(ed, x, kv_heads), start, capacity)
        for past, x in ((past_k, k), (past_v, v))
    ]

    key, query = _range(ed, total), ed.op("Unsqueeze", own, [1, 3])
    keep = ed.op("Less", key, ed.op("Unsqueeze", lengths, [1, 3]))
    if node.attributes.get_int("causal", 1):
        keep = ed.op("And", keep, ed.op("LessOrEqual", key, query))
    if (window := node.attributes.get_int("local_window_size", -1)) >= 0:
        # This window counts the query's own key, which the standard's does not.
        keep = ed.op("And", keep, ed.op("Greater", key, ed.op("Sub", query, window)))
    k, v = (ed.op("Slice", x, [0], total, [2]) for x in present)
    if sinks is not None:
        # A sink is one more key whose score is its bias, and whose value is zero.
        zero, rows = ed.constant(0, q.dtype), ed.concat(ed.size(q, 0), [heads], queries, [1])
        logit = ed.op("Reshape", sinks, [-1, 1, 1])
        mask = ed.concat(
            *(ed.op("Expand", x, rows) for x in (_additive(ed, keep, bias or zero), logit)), axis=3
        )
        k, v = (ed.op("Pad", x, [0, 1], None, [2]) for x in (k, v))
    else:
        mask = _additive(ed, keep, bias)
    attributes = {"scale": scale, "softcap": node.attributes.get_float("softcap", 0.0) or None}
    y = ed.node("Attention", [_by_head(ed, q, heads), k, v, mask], attributes).outputs[0]
    return [_merged(ed, ed.op("Transpose", y, perm=SWAP_HEADS)), *present]


def _append(
    ed: Editor, past: ir.Value | None, new: ir.Value, start: ir.Value, capacity: ir.Value
) -> ir.Value:
    """A cache of `capacity` rows: the past up to start[b], then the new rows, then zeros."""
    zero = ed.constant(0, new.dtype)
    if past is None:
        kept = ed.op("Expand", zero, ed.concat(ed.size(new, 0), ed.size(new, 1), capacity, ed.size(new, 3)))
    else:
        grown = ed.op("Pad", past, ed.concat([0], ed.op("Sub", capacity, ed.size(past, 2))), None, [2])
        kept = ed.op(
            "Where", ed.op("Unsqueeze", ed.op("Less", _range(ed, capacity), start), [1, 3]), grown, zero
        )
    rows = ed.op("Unsqueeze", ed.op("Add", start, _range(ed, ed.size(new, 2))), [1, 3])
    return ed.op("ScatterElements", kept, ed.op("Expand", rows, ed.op("Shape", new)), new, axis=2)


def _packed_multi_head(ed: Editor, node: ir.Node) -> Outputs:
    query, key, value, bias, offsets, cumulative, mask = known_inputs(
        node, 7, "num_heads", "scale", "mask_filter_value"
    )
    query, heads = _needed(node, query, "query"), _heads(node, "num_heads")
    offsets = _needed(node, offsets, "token_offset")
    if _rank(ed, node, query, 2, 4) == 4:
        parts = [ed.op("Flatten", ed.op("Gather", query, n, axis=2)) for n in range(3)]
    else:
        parts = [query, _needed(node, key, "key"), _needed(node, value, "value")]
    bounds = ed.op(
        "Unsqueeze", ed.op("Cast", _needed(node, cumulative, "cumulative_sequence_length"), to=_INT64), [1]
    )
    token = ed.op("Add", ed.op("Slice", bounds, [0], [-1]), _range(ed, ed.size(offsets, 1)))
    real = ed.op("Less", token, ed.op("Slice", bounds, [1], ed.size(bounds, 0)))
    # Padding reads a row of zeros, so that a NaN in one sequence cannot reach another.
    tokens = ed.size(query, 0)
    rows = ed.op("Where", real, token, tokens)
    padded = [ed.op("Gather", ed.op("Pad", x, [0, 1], None, [0]), rows) for x in _biased(ed, parts, bias)]
    attributes = {"q_num_heads": heads, "kv_num_heads": heads, "scale": _scale(node)}
    y = ed.node("Attention", [*padded, _additive(ed, ed.op("Unsqueeze", real, [1, 2]), mask)], attributes)
    places = ed.op("Slice", ed.op("Reshape", offsets, [-1]), [0], tokens)
    return [ed.op("Gather", ed.op("Flatten", y.outputs[0], axis=2), places)]


def _rotated_width(ed: Editor, node: ir.Node, cache: ir.Value) -> int:
    shape = ed.facts.shape(cache)
    if shape is None or len(shape) != 2 or not isinstance(shape[1], int):
        raise LoweringError(
            f"{describe(node)}: {cache.name!r} must be a matrix with a static number of columns"
        )
    return 2 * shape[1]


def _rotary(ed: Editor, node: ir.Node) -> Outputs:
    given = known_inputs(
        node, 4, "interleaved", "num_heads", "rotary_embedding_dim", scale=1.0, is_packed_batching=0
    )
    x, positions, cos, sin = map(
        _needed, [node] * 4, given, ("input", "position_ids", "cos_cache", "sin_cache")
    )
    rank, width = _rank(ed, node, x, 3, 4), _rotated_width(ed, node, cos)
    if (dim := node.attributes.get_int("rotary_embedding_dim", 0)) not in (0, width):
        raise LoweringError(f"{describe(node)}: rotary_embedding_dim is {dim}, but cos_cache is for {width}")
    if _rank(ed, node, positions, 0, 1, 2) < 2:  # the position of the first token
        positions = ed.op("Add", positions, _range(ed, ed.size(x, -2)))
        positions = ed.op("Expand", positions, ed.concat(ed.size(x, 0), [1]))
    attributes = {
        "interleaved": node.attributes.get_int("interleaved", 0),
        "rotary_embedding_dim": dim or None,
    }
    heads = node.attributes.get_int("num_heads", 0)
    if rank == 4 or (heads and dim):
        attributes["num_heads"] = heads if rank == 3 else None
        return ed.node("RotaryEmbedding", [x, cos, sin, positions], attributes).outputs
    if isinstance(hidden := ed.shape(x, "the input")[2], int):
        attributes["num_heads"] = hidden // width
        return ed.node("RotaryEmbedding", [x, cos, sin, positions], attributes).outputs
    split = ed.op("Transpose", ed.op("Reshape", x, [0, 0, -1, width]), perm=SWAP_HEADS)
    rotated = ed.node("RotaryEmbedding", [split, cos, sin, positions], attributes).outputs[0]
    return [_merged(ed, ed.op("Transpose", rotated, perm=SWAP_HEADS))]


def _skip_norm(ed: Editor, node: ir.Node) -> Outputs:
    centred = node.op_type == "SkipLayerNormalization"
    _, skip, gamma, *beta, bias = known_inputs(node, 5 if centred else 4, "epsilon")
    total = ed.op("Add", operand(node, 0), _needed(node, skip, "skip"))
    total = total if bias is None else ed.op("Add", total, bias)
    attributes = {"axis": -1, "epsilon": node.attributes.get_float("epsilon", 1e-12)}
    inputs = [total, _needed(node, gamma, "gamma"), *beta]
    if not centred:
        return [ed.node("RMSNormalization", inputs, attributes).outputs[0], None, None, total]
    statistics = any(map(is_used, node.outputs[1:3]))
    outputs = ed.node("LayerNormalization", inputs, attributes, outputs=3 if statistics else 1).outputs
    return [*outputs, total] if statistics else [outputs[0], None, None, total]


_OPERATORS: dict[str, Callable[[Editor, ir.Node], Outputs]] = {
    "GroupQueryAttention": _group_query,
    "MultiHeadAttention": _multi_head,
    "PackedMultiHeadAttention": _packed_multi_head,
    "RotaryEmbedding": _rotary,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
