"""The contract of `reorder`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc
from ..contract.attribute_rules import allow_masks, require_whole_to_wrap
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class Reorder(Descriptor):
    """Copies a tensor of rank 0 to 12 into another layout or dtype. `dst` is row-major, with the dtype of `src`.

        dst = (scales_src · (src − zero_points_src) + scale · (old − zero_point)) / scales_dst + zero_points_dst

    The formula shows every attribute: `scales` and `zero_points` with any mask, and one `sum` post-op. Without
    attributes, a copy within one dtype is exact, and so is any integer that fits in `dst`. Every dtype converts to
    every other:

    | Stored as | Rounding | Too large | NaN |
    |---|---|---|---|
    | `f16`, `bf16`, `f8_e5m2` | to nearest, ties to even | ±infinity | NaN |
    | `f8_e4m3` (largest 448) | the same | NaN, above 464 | NaN |
    | integers | the same | saturates | 0 |
    | `bool` | 1 for any nonzero value | 1 | 1 |
    """

    kind: Literal["reorder"] = "reorder"
    wrap: bool = False
    """An integer that overflows `dst` keeps its low bits, as in PyTorch, instead of saturating."""
    src: Memory = None
    dst: Memory = None

    _attributes = ("post_ops", "scales", "zero_points")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"dst": {"dtype": "s8", "format": "ba"}},
        "inputs": {"src": {"data": [[127.5, -129], [2.5, 3.5]]}},
        "outputs": {"dst": [[127, -128], [2, 4]]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ALL_DTYPES)
        signature.result("dst", MemoryDesc(src.dims, src.dtype), ALL_DTYPES)
        if any(post_op.kind != "sum" for post_op in self.post_ops):
            raise InvalidArguments("post_ops: reorder takes one sum, and no other")
        for attribute in ("scales", "zero_points"):
            allow_masks(self, attribute, {"src": None, "dst": None})
        if self.wrap:
            require_whole_to_wrap(self, signature)
        signature.reads("src")
        signature.writes("dst")
