"""Appending to a paged key-value cache, and attention over it."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..compiler.attention import DECODE_GROUP, PagedDecode
from ..compiler.builder import Plan
from ..compiler.device import Declined
from ..compiler.expression import (
    Expr,
    Type,
    constant,
    coordinate,
    dot,
    exp,
    gather,
    largest,
    load,
    maximum,
    parameter,
    select,
    total,
)
from ..compiler.sort_scan import Append
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import Attention, CacheAppend, PagedAttention
from ..primitives.kinds.attention import default_scale
from .plain_views import plain_views
from .windows import whole

_MOST_SHARED_HEADS = 8  # each takes a work-item's registers for one more sum
_FEW_KEYS = 2**13  # over all sequences and heads; up to this, short chunks keep more compute units busy
_SEQUENCE, _HEAD, _GROUP, _PAGE, _SLOT, _ELEMENT = range(6)
"""The axes of the sweeps over the cache. `_HEAD` counts the cache's heads, and `_GROUP` the query's heads in each."""


def cache_append(op: CacheAppend, plan: Plan) -> None:
    cache, before, after = plan.desc("cache"), plan.view_before("cache"), plan.view("cache")
    if not plan.view("key").elements or not after.elements:
        plan.sweep([Store(after, load(before, Type.BITS))])
        return
    key, value = (_rows(plan, plan.view(name), cache.dtype) for name in ("key", "value"))
    slots = plan.view("slots")
    if slots != slots.reshaped(slots.dims) or slots.dtype is not DType.S32:
        slots = _copy(plan, slots, DType.S32, Type.WHOLE)
    if after == after.reshaped(after.dims):
        plan.run(Append(key, value, slots, before, after))
    else:
        dense = _copy(plan, before, cache.dtype, Type.BITS)
        plan.run(Append(key, value, slots, dense, dense))
        plan.sweep([Store(after, load(dense, Type.BITS))])


def _rows(plan: Plan, view: View, dtype: DType) -> View:
    """`[T, H, E]` in this dtype, with each token's elements together."""
    if view.dtype is dtype and not view.is_blocked and view.axes[1:] == view.reshaped(view.dims).axes[1:]:
        return view
    return _copy(plan, view, dtype, Type.REAL)


def _copy(plan: Plan, view: View, dtype: DType, type: Type) -> View:
    copy = plan.scratch(MemoryDesc(view.dims, dtype))
    plan.sweep([Store(copy, load(view, type))])
    return copy


class _Pages:
    """Formulas over the keys of each sequence."""

    def __init__(self, op: PagedAttention, views: dict[str, View]) -> None:
        self._op, self._cache = op, views["cache"]
        pages, _, self.heads, self.size, self.width = self._cache.dims
        self.sequences, self.count = views["page_table"].dims
        self.position = coordinate({_PAGE: (self.count, self.size), _SLOT: (self.size, 1)})
        self._page = load(views["page_table"].placed([_SEQUENCE, _PAGE]), Type.WHOLE)
        self._exists = (self._page >= 0) & (self._page < whole(pages))

    def is_seen_from(self, position: Expr) -> Expr:
        is_seen = self._exists & (self.position <= position)
        return is_seen & (position - self.position < whole(self._op.window)) if self._op.window else is_seen

    def read(self, part: int, is_wanted: Expr) -> Expr:
        """The keys (part 0) or the values. Those that are not wanted are 0, and cost no memory traffic."""
        rows = self._cache.at(1, part).placed([0, None, 1, 2, 3])
        return gather(rows, [select(is_wanted, self._page, -1), _HEAD, _SLOT, _ELEMENT])


def _decode_in_chunks(op: PagedAttention, plan: Plan, views: dict[str, View]) -> None:
    """One kernel attends to each chunk of the keys, and a sweep weighs the chunks' results if there are several."""
    cache, table = views["cache"], views["page_table"]
    _, _, heads, page_size, width = cache.dims
    group, keys = views["query"].dims[2] // heads, table.dims[1] * page_size
    chunk = DECODE_GROUP if table.dims[0] * heads * keys > _FEW_KEYS else DECODE_GROUP // 4
    chunks = -(-keys // chunk)
    query, dst = (views[name].split(2, heads, group).placed([0, None, 1, 2, 3]) for name in ("query", "dst"))
    dims, dst = [*query.dims[:3], chunks], dst.expanded(3)
    results = plan.scratch(MemoryDesc([*dims, width])) if chunks > 1 else dst
    statistics = plan.scratch(MemoryDesc([*dims, 2]))
    scale, positions = default_scale(width) if op.scale is None else op.scale, views["positions"].placed([0, None])
    plan.attend(PagedDecode(query, cache, table, positions, results, statistics, scale, op.window or 0, chunk))
    if chunks > 1:
        score, count = (load(statistics.at(4, part)) for part in range(2))
        top = largest(score)
        weight = count * exp(score - select(top.equals(-math.inf), 0, top))
        plan.sweep([Store(dst, total(weight * load(results)) / maximum(total(weight), 1))], over=[3])


def decode(op: PagedAttention, plan: Plan) -> None:
    """One kernel on a GPU where it can be. Otherwise three sweeps: the scores, the softmax and the weighted sum.

    The heads that share a key are separate sums of one sweep, so that one load of the cache serves them all.
    """
    if plan.desc("query").dims[1] != 1:
        raise Declined("it takes one query for each sequence")
    if _is_empty(plan):
        return
    with plain_views(plan, ["query", "cache", "page_table", "positions"], ["dst"]) as views:
        if not plan.is_on_host and PagedDecode.takes(views["query"], views["cache"], views["dst"]):
            _decode_in_chunks(op, plan, views)
            return
        pages = _Pages(op, views)
        group = views["query"].dims[2] // pages.heads

        def sweep_heads(target: View, source: View, formula: Callable[[Expr], Expr], over: list[int]) -> None:
            for first in range(0, group, _MOST_SHARED_HEADS):
                heads = range(first, min(first + _MOST_SHARED_HEADS, group))
                plan.sweep(
                    (Store(target.at(_GROUP, own), formula(load(source.at(_GROUP, own)))) for own in heads), over
                )

        query, dst = (
            views[name].split(2, pages.heads, group).placed([_SEQUENCE, None, _HEAD, _GROUP, _ELEMENT])
            for name in ("query", "dst")
        )
        dims = [pages.sequences, pages.heads, group, pages.count, pages.size]
        scores = plan.scratch(MemoryDesc(dims, plan.real))
        is_seen = pages.is_seen_from(load(views["positions"], Type.WHOLE))
        scale = parameter(default_scale(pages.width) if op.scale is None else op.scale)

        key = pages.read(0, is_seen)
        sweep_heads(scores, query, lambda own: select(is_seen, dot(scale * own, key), -math.inf), [_ELEMENT])

        score = load(scores)
        top = largest(score)
        weight = exp(score - select(top.equals(-math.inf), 0, top))
        # The top score adds 1 to the sum, so the maximum changes only a row that sees no key.
        share, value = 1 / maximum(total(weight), 1), pages.read(1, is_seen)
        weights = plan.scratch(MemoryDesc(dims, plan.real))
        plan.sweep([Store(weights, weight * share)], over=[_PAGE, _SLOT])
        sweep_heads(dst, weights, lambda own: total(own * value), [_PAGE, _SLOT])


def prefill(op: PagedAttention, plan: Plan) -> None:
    """Many queries read each key, which repays gathering the keys into the plain rows that products need."""
    if _is_empty(plan):
        return
    with plain_views(plan, ["query", "cache", "page_table", "positions"], ["dst"]) as views:
        pages, positions = _Pages(op, views), views["positions"]
        sequences, queries = positions.dims
        last = plan.scratch(MemoryDesc([sequences], DType.S64))
        plan.sweep([Store(last, largest(load(positions, Type.WHOLE)))], over=[1])

        rows = MemoryDesc([sequences, pages.heads, pages.count * pages.size, pages.width], views["cache"].dtype)
        key, value = plan.scratch(rows), plan.scratch(rows)
        is_written = pages.position <= load(last, Type.WHOLE)
        plan.sweep(
            Store(view.expanded(_GROUP).split(_PAGE, pages.count, pages.size), pages.read(part, is_written))
            for part, view in enumerate((key, value))
        )

        masks = MemoryDesc([sequences, 1, queries, rows.dims[2]], DType.BOOL)
        mask, is_seen = plan.scratch(masks), pages.is_seen_from(load(positions.expanded(1), Type.WHOLE))
        plan.sweep([Store(mask.split(_PAGE, pages.count, pages.size), is_seen)])

        query, dst = (_heads_first(views[name]) for name in ("query", "dst"))
        attention = Attention(scale=op.scale, query=query, key=rows, value=rows, mask=masks, dst=dst)
        plan.nest(attention, query=views["query"], key=key, value=value, mask=mask, dst=views["dst"])


def _heads_first(view: View) -> MemoryDesc:
    view = view.permuted([0, 2, 1, 3])
    return MemoryDesc(view.dims, view.dtype, strides=[max(stride, 1) for stride in view.strides])


def _is_empty(plan: Plan) -> bool:
    """Whether there is no query or no key. If so, `dst` has been written."""
    if all(plan.view(name).elements for name in ("query", "cache", "page_table")):
        return False
    plan.sweep([plan.store("dst", constant(0))])
    return True
