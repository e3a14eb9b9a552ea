"""The contract of `prelu`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import INTEGERS
from ...core.memory import like
from ..contract.common_fields import Prop
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class PReLU(Descriptor):
    """A ReLU whose slope below zero is learned. `weights` (w) broadcasts to `src` (x) along any set of axes.

        dst = x > 0 ? x : w · x
        diff_src = x > 0 ? diff_dst : w · diff_dst
        diff_weights = Σ (x > 0 ? 0 : x · diff_dst)

    Σ runs over the broadcast axes, in f32. The rank is 1 to 5, and `dst` is like `src`. The forward props also take
    `s8`, `u8` and `s32`.
    """

    kind: Literal["prelu"] = "prelu"
    src: Memory = None
    weights: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_weights: Memory = None
    diff_dst: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward"}
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[-1, -2], [3, -4]]}, "weights": {"data": [[0.5, 0.25]]}},
        "outputs": {"dst": [[-0.5, -0.5], [3, -1]]},
    }

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(INTEGERS)
        src = signature.source("src", dtypes, ranks=range(1, 6))
        signature.source("weights", dtypes)
        signature.require_broadcast("weights", src.dims)
        signature.result("dst", like(src), dtypes)
        signature.reads("src", "weights")
        if signature.forward:
            signature.writes("dst")
        else:
            signature.reads("diff_dst")
            signature.writes("diff_src", "diff_weights")
