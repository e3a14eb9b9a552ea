"""The contracts of cache_append and paged_attention, which share the layout of a paged key-value cache."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Positive, Real, is_default
from ..contract.signature import Signature
from .attention import default_scale

_INDICES = (DType.S32, DType.S64)
_MOST_SLOTS = 2**31 - 1
_MOST_SCORES = 2**39


def _cache(signature: Signature) -> MemoryDesc:
    cache = signature.source("cache", ranks=range(5, 6))
    pages, pair, _, page_size, _ = cache.dims
    if pair != 2 or pages * page_size > _MOST_SLOTS:
        rule = f"{signature.kind} needs [pages, 2, heads, page size, E], with at most {_MOST_SLOTS:,} slots"
        raise invalid("cache", f"{rule}; got {list(cache.dims)}")
    return cache


class CacheAppend(Descriptor):
    """Writes the keys and values of T tokens into a paged key-value cache, which `paged_attention` reads.

        cache[slots[t] / B, 0, h, slots[t] % B, e] = key[t, h, e]
        cache[slots[t] / B, 1, h, slots[t] % B, e] = value[t, h, e]

    A page holds B tokens. A slot outside the cache, such as −1, marks a token that is padding: it is skipped. If a slot
    is named twice, the later token wins.

    If `cache` is row-major and is an argument of [a bound call](../http-api.md#bound-calls), only those slots are
    written, so the time does not depend on the size of the cache. That holds in a program too, if the program appends
    to that cache once, and no op that checks indices comes later. Otherwise the op first copies the whole cache.
    """

    kind: Literal["cache_append"] = "cache_append"
    cache: Memory = None
    """`[pages, 2, H, B, E]`: for each page, the keys and then the values."""
    key: Memory = None
    """`[T, H, E]`."""
    value: Memory = None
    """`[T, H, E]`."""
    slots: Memory = None
    """`[T]`: page · B + the place within the page."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {
            "cache": {"data": [[[[[0], [0], [0]]], [[[0], [0], [0]]]]]},
            "key": {"data": [[[1]], [[2]], [[3]]]},
            "value": {"data": [[[10]], [[20]], [[30]]]},
            "slots": {"data": [2, -1, 0], "dtype": "s32"},
        },
        "outputs": {"cache": [[[[[3], [0], [1]]], [[[30], [0], [10]]]]]},
    }

    def _declare(self, signature: Signature) -> None:
        _, _, heads, _, width = _cache(signature).dims
        (tokens,) = signature.source("slots", _INDICES, ranks=range(1, 2)).dims
        for name in ("key", "value"):
            if (dims := signature.source(name).dims) != (tokens, heads, width):
                raise invalid(name, f"cache_append needs dims {[tokens, heads, width]}, got {list(dims)}")
        signature.reads("key", "value", "slots")
        signature.updates("cache")


class PagedAttention(Descriptor):
    """Causal attention over a paged key-value cache, for N sequences whose lengths are known only at run time.

        key[n, s, h], value[n, s, h] = cache[page_table[n, s / B], :, h, s % B]
        p[n, l, h, s] = softmax over s ≤ positions[n, l] of (scale · Σ query[n, l, h, e] · key[n, s, h / G, e])
        dst[n, l, h, e] = Σ p[n, l, h, s] · value[n, s, h / G, e]

    Each group of G consecutive heads of `query` shares one head of the cache. `cache_append` writes the cache, and must
    come first if a query is to see its own key. Sequences may share pages.

    An entry of `page_table` outside the cache, such as −1, stands for no page: its keys are hidden. A query that sees
    no key gives zeros, so a negative position marks padding. What the cache holds beyond a sequence's last position
    never affects the result, even if it is NaN.

    With L = 1, as in decoding, the `decode` implementation reads the cache where it lies, once for each group of heads.
    Otherwise `prefill` gathers each sequence's pages into the scratchpad, and runs `attention` on them.
    """

    kind: Literal["paged_attention"] = "paged_attention"
    scale: Real | None = None
    """The factor on the scores. Defaults to 1 / √E."""
    window: Positive | None = None
    """A sliding window: a query sees only this many keys, counting back from its own position."""
    query: Memory = None
    """`[N, L, H, E]`."""
    cache: Memory = None
    """`[pages, 2, H / G, B, E]`: for each page, the keys and then the values of B tokens."""
    page_table: Memory = None
    """`[N, P]`: each sequence's pages, in order."""
    positions: Memory = None
    """`[N, L]`: each query's position in its sequence."""
    dst: Memory = None
    """`[N, L, H, E]`, row-major by default."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {
            "query": {"data": [[[[1]]]]},
            "cache": {"data": [[[[[0], [1], [9]]], [[[0], [10], [9]]]]]},
            "page_table": {"data": [[0]], "dtype": "s32"},
            "positions": {"data": [[1]], "dtype": "s32"},
        },
        "outputs": {"dst": [[[[7.3105858]]]]},
    }

    def _declare(self, signature: Signature) -> None:
        query = signature.source("query", ranks=range(4, 5))
        sequences, queries, heads, width = query.dims
        cache = _cache(signature)
        _, _, cache_heads, page_size, cache_width = cache.dims
        if cache_width != width or (heads % cache_heads if cache_heads else heads):
            rule = f"paged_attention needs [pages, 2, a divisor of {heads}, page size, {width}] for this query"
            raise invalid("cache", f"{rule}; got {list(cache.dims)}")
        table = signature.source("page_table", _INDICES, ranks=range(2, 3)).dims
        if table[0] != sequences:
            raise invalid(
                "page_table", f"paged_attention needs a row for each of {sequences} sequences, got {table[0]}"
            )
        if (dims := signature.source("positions", _INDICES).dims) != (sequences, queries):
            raise invalid("positions", f"paged_attention needs dims {[sequences, queries]}, got {list(dims)}")
        if sequences * queries * heads * table[1] * page_size > _MOST_SCORES:
            raise invalid("query", f"paged_attention needs N · L · H · P · B of at most {_MOST_SCORES:,}")
        signature.fields["scale"] = None if is_default(self.scale, default_scale(width)) else self.scale
        signature.result("dst", MemoryDesc(query.dims, query.dtype))
        signature.reads("query", "cache", "page_table", "positions")
        signature.writes("dst")
