"""The contract of `clip_by_global_norm`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.memory import like
from ..contract.fields import PowerOrInfinity
from ..contract.signature import Signature
from ..contract.tensor_lists import Memories, OverTensorLists


class ClipByGlobalNorm(OverTensorLists):
    """Scales many tensors by one factor, to a joint norm of at most `max_norm`, as PyTorch's `clip_grad_norm_` does.

        norm = (Σ |x|^p)^(1/p)        over every element of every source
        dst = src · min(max_norm / (norm + 1e-6), 1)

    `max_norm` is an argument, f32 `[1]`. The output `norm`, f32 of rank 0, is the norm before clipping. It is correct
    whenever it fits in f32, even if the powers overflow or underflow. One NaN makes every output NaN. To clip in place,
    give each `dst` the name of its `src`. One kernel launch handles many tensors.
    """

    kind: Literal["clip_by_global_norm"] = "clip_by_global_norm"
    p: PowerOrInfinity = 2.0
    """PyTorch's `norm_type`. Infinity gives the largest magnitude."""
    src: Memories = None
    """One tensor, or a list of up to 1,024: the arguments `src`, `src_1`, `src_2`..."""
    dst: Memories = None
    """The arguments `dst`, `dst_1`, `dst_2`... Each defaults to being like its source. Give a list as long as `src`, or
    one entry for all.
    """

    _lists = ("src", "dst")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [200, -400]}, "src_1": {"data": [[400]]}, "max_norm": {"data": [150]}},
        "outputs": {"dst": [50, -100], "dst_1": [[100]], "norm": 600},
    }

    def _declare_tensor(self, signature: Signature, suffix: str) -> None:
        signature.result(f"dst{suffix}", like(signature.source(f"src{suffix}")))
        signature.reads(f"src{suffix}")
        signature.writes(f"dst{suffix}")

    def _declare(self, signature: Signature) -> None:
        self._declare_lists(signature)
        signature.fixed("max_norm", [1])
        signature.fixed("norm", [])
        signature.reads("max_norm")
        signature.writes("norm")
