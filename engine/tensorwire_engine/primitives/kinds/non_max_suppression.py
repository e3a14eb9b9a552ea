"""The contract of `non_max_suppression`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc, Size
from ..contract.descriptor import Descriptor
from ..contract.fields import Bound, Memory, Real
from ..contract.signature import Signature


class NonMaxSuppression(Descriptor):
    """Picks the best-scoring boxes that do not overlap much, for each image and class.

    `src` is `[images, classes, N]` and holds the scores. `boxes` is `[images, N, 4]`: each box's two lower coordinates,
    then its two upper ones. The boxes are visited from the highest score down, and equal scores in the order of their
    indices. A box is kept unless its intersection over union with one that was kept exceeds `iou_threshold`. A box
    without area overlaps nothing.

    `dst` is row-major s64 `[images, classes, min(max_kept, N)]`. A row holds the indices of the kept boxes in the order
    of their visits, and then −1.
    """

    kind: Literal["non_max_suppression"] = "non_max_suppression"
    iou_threshold: Real = 0.5
    """From 0 to 1."""
    score_threshold: Bound | None = None
    """If given, only boxes with a higher score are visited."""
    max_kept: Size | None = None
    """For each image and class. By default there is no limit."""
    src: Memory = None
    boxes: Memory = None
    dst: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"iou_threshold": 0.5},
        "inputs": {
            "src": {"data": [[[0.5, 0.75, 0.25]]]},
            "boxes": {"data": [[[0, 0, 4, 4], [0, 1, 4, 4], [3, 3, 6, 6]]]},
        },
        "outputs": {"dst": [[[1, 2, -1]]]},
    }

    def _declare(self, signature: Signature) -> None:
        images, classes, count = signature.source("src", ranks=range(3, 4)).dims
        if (dims := signature.source("boxes").dims) != (images, count, 4):
            raise invalid("boxes", f"non_max_suppression needs dims {[images, count, 4]}, got {list(dims)}")
        if not 0 <= self.iou_threshold <= 1:
            raise invalid("iou_threshold", f"needs a number from 0 to 1, got {self.iou_threshold}")
        kept = count if self.max_kept is None else min(self.max_kept, count)
        signature.result("dst", MemoryDesc([images, classes, kept], DType.S64), (DType.S64,))
        signature.reads("src", "boxes")
        signature.writes("dst")
