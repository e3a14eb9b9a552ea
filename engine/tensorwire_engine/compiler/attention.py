"""The fused attention jobs, for devices that can keep the scores out of memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.dtypes import DType
from ..core.layout import Dims
from .expression import Expr, Type
from .view import View

PRODUCT = Expr("hole", Type.REAL)
"""The placeholder for query · key in the formula of a score."""
DECODE_GROUP = 256


class FusedAttention(NamedTuple):
    """One fused attention, forward or backward. Its formulas are indexed like the scores, `[N, H/G, G, L, S]`."""

    dims: Dims
    views: Mapping[str, View]
    """Each argument as `[N, H/G, G, rows, columns]`. Backward replaces `dst` and `workspace` by `row_terms`, which has
    four f32 per query: the workspace's two, the sum of dst · diff_dst, and one unused.
    """
    scale: float
    causal: bool
    score: Expr | None
    """The formula of a score, or None if it is just the scaled product. It excludes the causal mask."""
    dropout: Mapping[str, Expr]
    """Empty, or dropout's `seed`, `counter`, `threshold` and `gain`. A probability is kept, and multiplied by the gain,
    if `philox` of its row-major index exceeds the threshold.
    """

    @property
    def is_forward(self) -> bool:
        return "dst" in self.views

    @property
    def multiply_adds(self) -> int:
        width = self.views["key"].dims[-1] + self.views["value"].dims[-1]
        return math.prod(self.dims) * width * (1 if self.is_forward else 3)


class PagedDecode(NamedTuple):
    """`paged_attention` with one query for each sequence, over each of C chunks of keys by itself."""

    query: View
    """`[N, H/G, G, E]`."""
    cache: View
    page_table: View
    positions: View
    """`[N]`."""
    dst: View
    """`[N, H/G, G, C, E]`."""
    statistics: View
    """Row-major f32 `[N, H/G, G, C, 2]`: a chunk's top score, and its sum of exp(score − top)."""
    scale: float
    window: int
    """0 for none."""
    chunk: int
    """In keys: `DECODE_GROUP`, or a quarter of that."""

    @staticmethod
    def takes(query: View, cache: View, dst: View) -> bool:
        """The cache must be row-major, and each of its rows at most 32 aligned vectors of 8 elements."""
        width, dtypes = cache.dims[-1], {query.dtype, cache.dtype, dst.dtype}
        is_in_vectors = cache == cache.reshaped(cache.dims) and math.gcd(cache.offset, width) % 8 == 0
        return is_in_vectors and width <= DECODE_GROUP and dtypes <= {DType.F32, DType.BF16, DType.F16}

    @property
    def dims(self) -> Dims:
        """Of the scores."""
        return *self.query.dims[:3], self.page_table.dims[1] * self.cache.dims[3]

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.dims) * 2 * self.query.dims[-1]


AttentionJob = FusedAttention | PagedDecode
