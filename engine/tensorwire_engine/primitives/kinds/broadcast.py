"""The contract of `broadcast`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class Broadcast(Descriptor):
    """Repeats `src` along its axes of size 1, as PyTorch's `expand` does.

    `dst.dims` is required, and has the rank of `src`. `dst` is row-major, with the dtype of `src`. Both may have any
    dtype, and elements are converted as in `reorder`.
    """

    kind: Literal["broadcast"] = "broadcast"
    src: Memory = None
    dst: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"dst": {"dims": [2, 3]}},
        "inputs": {"src": {"data": [[1], [2]]}},
        "outputs": {"dst": [[1, 1, 1], [2, 2, 2]]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ALL_DTYPES)
        dst = signature.result("dst", MemoryDesc(signature.requested_dims("dst"), src.dtype), ALL_DTYPES)
        signature.require_broadcast("src", dst.dims)
        signature.reads("src")
        signature.writes("dst")
