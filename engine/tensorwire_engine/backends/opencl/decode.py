"""Fits one query's attention over a paged cache to kernels/decode.cl."""

from __future__ import annotations

import numpy as np

from ...compiler.attention import DECODE_GROUP, PagedDecode
from ...compiler.device import Declined
from .binaries import kernel_file
from .rendering import stored_type
from .skeleton import WORDS, Offset, Recipe, define, power_of_two_above
from .tuning import Tuning

_VECTOR, _FEWEST_VECTORS, _HEADS = 8, 4, 4


def decode_recipe(job: PagedDecode, tuning: Tuning) -> Recipe:
    views = query, cache, page_table, positions, dst, _ = job[:6]
    (sequences, heads, sharing, chunks, width), (pages, _, _, page_size, _) = dst.dims, cache.dims
    if "tuned_decode" in tuning.refused or job.dims[-1] >= tuning.wide_from:
        raise Declined("the driver has refused its kernel, or 32 bits cannot count the keys")
    vectors, is_plain = max(power_of_two_above(width // _VECTOR), _FEWEST_VECTORS), tuning.plain_general_kernels
    macros = {
        "GROUP": DECODE_GROUP,
        "KEYS": job.chunk,
        "PLAIN": int(is_plain),
        "VECTORS": vectors,
        "IN_FLIGHT": min(vectors * job.chunk // DECODE_GROUP, 8),
        "DOT_STEPS": 2 * DECODE_GROUP // job.chunk,
        "UNROLLED_BY(count)": '_Pragma("unroll 1")' if is_plain else "PRAGMA(unroll count)",
        "PRAGMA(text)": "_Pragma(#text)",
        "word_t": WORDS[_VECTOR * cache.dtype.itemsize],
        "query_t": stored_type(query.dtype),
        "cache_t": stored_type(cache.dtype),
        "page_t": stored_type(page_table.dtype),
        "position_t": stored_type(positions.dtype),
        "dst_t": stored_type(dst.dtype),
        "WIDEN_QUERY": f"widen_{query.dtype}",
        "WIDEN_CACHE": f"widen_{cache.dtype}",
        "NARROW_DST": f"narrow_{dst.dtype}",
    }
    prelude = "\n".join([*(define(name, value) for name, value in macros.items()), kernel_file("numbers"), ""])
    words = [*(view.offset for view in views), *query.strides, *dst.strides, *page_table.strides, *positions.strides]
    words += [heads, sharing, chunks, width, pages, page_size, job.dims[-1], job.window]
    table = np.array([*words, np.float32(job.scale).view(np.uint32)], np.int64)
    offsets = [Offset(word, view.buffer, view.dtype.itemsize) for word, view in enumerate(views)]
    buffers, groups = [view.buffer for view in views], sequences * heads * chunks * -(-sharing // _HEADS)
    return Recipe("decode", "tuned", prelude, {}, table, buffers, groups, is_table_by_value=True, offsets=offsets)
