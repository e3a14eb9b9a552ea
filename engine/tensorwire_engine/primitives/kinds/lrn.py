"""The contract of `lrn`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...core.errors import InvalidArguments
from ...core.memory import NotBoolean, like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Real
from ..contract.signature import Signature


class LRN(Descriptor):
    """Local response normalization of `src`, `[N, C, ...]`.

        dst = x · (k + alpha · Σx² / W)^−beta

    Σ runs over a window of `local_size` that is centred on the element and clipped at the edges. The window lies along
    the channels, or with `within_channel` along every spatial axis. W is the size of the unclipped window. Backward
    needs no workspace.
    """

    kind: Literal["lrn"] = "lrn"
    algorithm: Literal["across_channels", "within_channel"] = "across_channels"
    local_size: Annotated[int, Field(ge=1, lt=2**31), NotBoolean]
    """The window's size along each of its axes, which must be odd."""
    alpha: Real = 1e-4
    beta: Real = 0.75
    k: Real = 1.0
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"local_size": 3, "alpha": 3, "beta": 0.5, "k": 0},
        "inputs": {"src": {"data": [[3, 4, 0]]}},
        "outputs": {"dst": [[0.6, 0.8, 0]]},
    }

    def _declare(self, signature: Signature) -> None:
        if not self.local_size % 2:
            raise InvalidArguments(f"lrn needs an odd local_size, got {self.local_size}")
        src = signature.source("src", ranks=range(3 if self.algorithm == "within_channel" else 2, 6))
        signature.result("dst", like(src))
        if signature.forward:
            signature.reads("src")
            signature.writes("dst")
        else:
            signature.reads("src", "diff_dst")
            signature.writes("diff_src")
