"""Attention as graphs spell it: operands of [B, H, S, D] or [B, S, H·D], and any expression as the score."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from rowmax.builders import variant
from rowmax.builders.grouped import K1, K2, B, G, Grouped, H, M, N
from rowmax.builders.pointwise import threads_of
from rowmax.builders.variant import Array
from rowmax.ir import tensors
from rowmax.ir.attention import LOWEST
from rowmax.ir.control import each, loop
from rowmax.ir.emit import Emitter
from rowmax.ir.launch import Buffer, launch, thread
from rowmax.ir.memory import Pointer
from rowmax.ir.reshape import reshape
from rowmax.ir.value import Integer, Value, as_value, elementwise, maximum, select
from rowmax.target import Target
from rowmax.trace.expr import Expr
from rowmax.trace.variables import SCORE


@dataclass(frozen=True)
class Heads:
    """Expressions are of SCORE and the indices in `variant`, and read tables as `table(position, dtype)`."""

    scale: float
    score: Expr
    q_heads: int | None
    kv_heads: int | None
    """Needed only for operands of rank 3."""
    sink: Expr | None = None


def table(position: int, dtype: str) -> Array:
    return Array(str(position), dtype)


def sources(tables: Sequence[Value]) -> dict[Hashable, Value]:
    return {table(position, value.dtype): value for position, value in enumerate(tables)}


def attend(target: Target, q: Value, k: Value, v: Value, *tables: Value, heads: Heads) -> list[Value]:
    """The output, in the layout of q. Every operand is read where it lies."""
    kv_heads, group = _grouping(q, k, heads)
    is_flat = len(q.type.shape) == 3
    q_loops = (B, M, H, G) if is_flat else (B, H, G, M)
    q = tensors.split_axis(_split(q, heads.q_heads or 1) if is_flat else q, 1 + is_flat, [kv_heads, group])
    keys, values = (
        (_split(x, heads.kv_heads or 1), (B, K2, H, last))
        if len(x.type.shape) == 3
        else (x, (B, H, K2, last))
        for x, last in ((k, K1), (v, N))
    )
    grouped = Grouped(q_loops, group, sources(tables))
    out = grouped.attend(q, keys, values, heads.scale, heads.score, q.dtype)
    if heads.sink is not None:
        (out,) = grouped.finish(out, variant.finished(heads.sink)[:1])
    out = tensors.join_axes(out, 1 + is_flat, 2)
    if not is_flat:
        return [out]
    width = tensors.product([kv_heads, group, tensors.size(values[0], 3)])
    return [reshape(out, [*tensors.sizes(q)[:2], width])]


def scores(target: Target, q: Value, k: Value, *tables: Value, heads: Heads, softmax: bool) -> list[Value]:
    """Every score, or with `softmax` every weight, as [B, Hq, Lq, Lk]."""
    kv_heads, group = _grouping(q, k, heads)
    q_heads, per_key = (as_value(n).to("int64") for n in (tensors.product([kv_heads, group]), group))
    batch, queries, keys = tensors.size(q, 0), *(tensors.size(x, len(x.type.shape) - 2) for x in (q, k))
    depth = (q.type.shape[-1] or 0) // (heads.q_heads or 1 if len(q.type.shape) == 3 else 1)
    lanes = next(n for n in (8, 4, 2, 1) if depth % n == 0)
    out = tensors.empty(q.dtype, [batch, tensors.product([kv_heads, group]), queries, keys])
    rows, columns = (as_value(n).to("int64") for n in (queries, keys))
    threads = threads_of(target)
    with launch("scores", as_value(batch).to("int64") * q_heads, [out], threads=threads) as kernel:
        b, h = kernel.workgroup // q_heads, kernel.workgroup % q_heads
        q_at, k_at, result = map(Buffer.of, (q, k, kernel.outputs[0]))
        for i in each(thread(), rows, threads):
            query = q_at.at(b, i, h * depth) if len(q.type.shape) == 3 else q_at.at(b, h, i)

            def score(j: Value, i: Value = i, query: Pointer = query) -> Value:
                key = (
                    k_at.at(b, j, h // per_key * depth)
                    if len(k.type.shape) == 3
                    else k_at.at(b, h // per_key, j)
                )

                def add(d: Value, sums: list[Value]) -> list[Value]:
                    return [sums[0] + (query + d).load(lanes) * (key + d).load(lanes)]

                (parts,) = loop(0, depth, lanes, [as_value(0.0).splat(lanes)], add)
                product = sum((parts[n] for n in range(1, lanes)), parts[0]) * heads.scale
                place = {variant.BATCH: b, variant.HEAD: h, variant.QUERY: i, variant.KEY: j}
                return Emitter({SCORE: product, **place}, sources(tables))(heads.score)

            def fold(j: Value, state: list[Value], score: Callable[[Value], Value] = score) -> list[Value]:
                value = score(j)
                peak = maximum(value, state[0])
                return [peak, state[1] * _exp(state[0] - peak) + _exp(value - peak)]

            if softmax:
                peak, total = loop(0, columns, 1, [as_value(LOWEST), as_value(0.0)], fold)
                total = select(total.eq(0.0), 1.0, total)
            for j in each(0, columns):
                result.at(b, h, i, j).store(_exp(score(j) - peak) / total if softmax else score(j))
    return kernel.results


def _exp(x: Value) -> Value:
    return select(x < -87.0, 0.0, elementwise("math.exp", x))  # The approximation never reaches 0.


def _grouping(q: Value, k: Value, heads: Heads) -> tuple[Integer, Integer]:
    """The number of key heads, and of query heads for each."""
    q_heads, kv_heads = heads.q_heads or tensors.size(q, 1), heads.kv_heads or tensors.size(k, 1)
    if isinstance(q_heads, int) and isinstance(kv_heads, int):
        return kv_heads, q_heads // kv_heads
    return kv_heads, tensors.index(q_heads) // maximum(tensors.index(kv_heads), 1)


def _split(x: Value, heads: int) -> Value:
    return reshape(x, [*tensors.sizes(x)[:2], heads, tensors.size(x, 2) // heads])
