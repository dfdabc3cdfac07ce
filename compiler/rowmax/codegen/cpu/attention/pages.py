"""The addresses of paged keys, at one lookup for several keys of a page."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from rowmax.codegen.cpu.rows import ADDRESSES_AT_ONCE, Rows, locate
from rowmax.codegen.emitter import KernelEmitter
from rowmax.expr import nodes as ex
from rowmax.expr.nodes import Expr
from rowmax.expr.variables import KEY
from rowmax.ir.control import each, when
from rowmax.ir.value import Value, as_value, integers, minimum


def locate_keys(emit: KernelEmitter, first: Value, end: Value, count: int, lists: Sequence[Rows]) -> None:
    """List `count` keys from `first` on. Those from `end` on repeat the last one."""
    sizes = _page_sizes([rows.matrix.address for rows in lists])
    if not sizes:
        locate(emit, KEY, first, end - first, as_value(count), *lists)
        return
    for i in each(0, count, ADDRESSES_AT_ONCE):
        key, step = minimum(first + i, end - 1), ADDRESSES_AT_ONCE
        at_key, furthest = emit.child({KEY: key}), minimum(end - key, step) - 1
        places = {size: at_key(KEY % size) for size in sizes}
        fits = (place + furthest < at_key(size) for size, place in places.items())
        is_one_page = functools.reduce(operator.and_, fits)
        with when(is_one_page):
            steps = minimum(integers(range(step)), furthest.to("int32")).to("int64")
            known = {KEY % size: ex.var(place + steps) for size, place in places.items()}
            for rows in lists:
                (rows.addresses + i).store(at_key(ex.substitute(rows.matrix.address, known)).splat(step))
        with when(~is_one_page):
            rest = (Rows(rows.matrix, emit, rows.addresses + i, 0) for rows in lists)
            locate(emit, KEY, key, end - key, as_value(step), *rest)


def _page_sizes(addresses: Sequence[Expr]) -> list[Expr]:
    """Those that KEY is divided by, if the addresses depend on it only by the quotients and remainders."""
    cuts = [e for e in ex.walk(*addresses) if e.op in ("floordiv", "mod") and e.args[0] is KEY]
    sizes = list(dict.fromkeys(cut.args[1] for cut in cuts))
    uncut = (ex.substitute(address, dict.fromkeys(cuts, ex.var("cut"))) for address in addresses)
    return [] if any(ex.depends(expr, KEY) for expr in (*uncut, *sizes)) else sizes
