"""The fused attention job, for devices that can keep the scores out of memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.layout import Dims
from .expression import Expr, Type
from .view import View

PRODUCT = Expr("hole", Type.REAL)
"""The placeholder for query · key in the formula of a score."""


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
