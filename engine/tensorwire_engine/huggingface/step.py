"""One step of a decoder: the inputs that describe its tokens, and attention over the key-value cache."""

from __future__ import annotations

from typing import NamedTuple

from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import CacheAppend, PagedAttention
from ..programs import functions as F
from ..programs.builder import Builder, Symbol

CACHE_PREFIX = "cache."
"""With a layer's number, the name of the input that holds its keys and values."""


class StepShape(NamedTuple):
    sequences: int
    tokens: int
    """For each sequence."""
    pages: int
    """The width of the page table. 0 means that every sequence starts in this step, so no key comes from the cache."""


class Step:
    """Its inputs are s32: `tokens`, `[sequences, tokens]`; and `places`, which is three tensors in one upload.

    Those are the tokens' positions, their slots in the cache, and each sequence's pages. Padding is −1.
    """

    def __init__(self, builder: Builder, shape: StepShape, cache: MemoryDesc) -> None:
        self._builder, self._shape, self._cache = builder, shape, cache
        sequences, tokens, pages = shape
        self.tokens = builder.input("tokens", MemoryDesc([sequences, tokens], DType.S32))
        places = builder.input("places", MemoryDesc([sequences * (2 * tokens + pages)], DType.S32))
        positions, self._slots, table = F.split(places, [sequences * own for own in (tokens, tokens, pages)])
        self.positions, self._page_table = (
            F.reshape(positions, [sequences, tokens]),
            F.reshape(table, [sequences, pages]),
        )

    def attend(
        self, layer: int, query: Symbol, key: Symbol, value: Symbol, scale: float | None, window: int | None = None
    ) -> Symbol:
        """Appends to the layer's cache, and attends. Takes `[tokens, heads, width]`; gives `[tokens, features]`."""
        query, key, value = (F.convert(own, self._cache.dtype) for own in (query, key, value))
        cache = self._builder.input(f"{CACHE_PREFIX}{layer}", self._cache)
        F.run(CacheAppend(), cache=cache, key=key, value=value, slots=self._slots)
        sequences, tokens, pages = self._shape

        def by_sequence(x: Symbol) -> Symbol:
            return F.reshape(x, [sequences, tokens, *x.desc.dims[1:]])

        if pages:
            result = F.apply(
                PagedAttention(scale=scale, window=window),
                query=by_sequence(query),
                cache=cache,
                page_table=self._page_table,
                positions=self.positions,
            )
        else:
            query, key, value = (F.swapaxes(by_sequence(own), 1, 2) for own in (query, key, value))
            is_near = None
            if window and window < tokens:
                is_near = F.triu(F.full_like(query, True, [tokens, tokens], DType.BOOL), 1 - window)
            result = F.swapaxes(F.attention(query, key, value, is_near, causal=True, scale=scale), 1, 2)
        return F.reshape(result, [sequences * tokens, -1])
