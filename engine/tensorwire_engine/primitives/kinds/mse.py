"""The contract of `mse`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.memory import MemoryDesc, like
from ..contract.common_fields import Prop
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class MSE(Descriptor):
    """The squared error between `src` and `target`, as PyTorch's `mse_loss` computes it.

        dst = Σ (src − target)² / M
        diff_src = 2 · (src − target) · diff_dst / M        diff_target = −diff_src

    M is the number of elements under `mean`, and otherwise 1; the mean of an empty tensor is NaN. `dst` defaults to
    f32. It has rank 0, or with the reduction `none` is laid out like `src`. `backward_data` leaves out `diff_target`.
    """

    kind: Literal["mse"] = "mse"
    reduction: Literal["mean", "sum", "none"] = "mean"
    """`none` keeps a loss for each element."""
    src: Memory = None
    target: Memory = None
    """Has the dims of `src`, and by default also its dtype and layout."""
    dst: Memory = None
    diff_src: Memory = None
    diff_target: Memory = None
    diff_dst: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward", "backward_data": "backward_data"}
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[1, 2], [3, 4]]}, "target": {"data": [[1, 0], [4, 7]]}},
        "outputs": {"dst": 3.5},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src")
        signature.companion("target", src)
        real = signature.real
        signature.result("dst", like(src, dtype=real) if self.reduction == "none" else MemoryDesc((), real))
        signature.reads("src", "target")
        if signature.forward:
            signature.writes("dst")
        else:
            signature.reads("diff_dst")
            signature.writes("diff_src", *["diff_target"] * (self.prop == "backward"))
