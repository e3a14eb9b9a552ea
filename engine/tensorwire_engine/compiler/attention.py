"""The job of a device that can keep attention's scores out of memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.layout import Dims
from .expression import Expr, Type
from .view import View

PRODUCT = Expr("hole", Type.REAL)
"""In the formula of a score: a query times a key."""


class FusedAttention(NamedTuple):
    """Its formulas run over the scores, `[N, H/G, G, L, S]`."""

    dims: Dims
    views: Mapping[str, View]
    """`[N, H/G, G, rows, columns]`, by argument. Backward takes `row_terms` for `dst` and `workspace`: four f32 for
    each query, which are the two of its workspace, the sum of dst · diff_dst, and a spare one."""
    scale: float
    causal: bool
    score: Expr | None
    """Where it is more than the scaled product. It leaves the causal mask out."""
    dropout: Mapping[str, Expr]
    """Empty, or its `seed`, `counter`, `threshold` and `gain`. A probability is kept, and multiplied by the gain, if
    `philox` of its row-major index exceeds the threshold."""

    @property
    def is_forward(self) -> bool:
        return "dst" in self.views

    @property
    def multiply_adds(self) -> int:
        width = self.views["key"].dims[-1] + self.views["value"].dims[-1]
        return math.prod(self.dims) * width * (1 if self.is_forward else 3)
