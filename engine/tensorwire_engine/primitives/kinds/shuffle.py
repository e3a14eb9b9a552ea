"""The contract of `shuffle`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES
from ...core.errors import invalid
from ...core.memory import like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Positive, Whole
from ..contract.signature import Signature


class Shuffle(Descriptor):
    """Reads an axis of size C as a `[C / G, G]` matrix, and transposes it. G is `group_size`, and divides C.

        dst[j · (C / G) + i] = src[i · G + j]        for i < C / G and j < G

    `dst` is like `src`. The forward props take any dtype. Backward is the inverse shuffle, whose group size is C / G.
    """

    kind: Literal["shuffle"] = "shuffle"
    group_size: Positive
    """The size of a group, not their number: PyTorch's `channel_shuffle(groups)` is `C / groups`."""
    axis: Whole = 1
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"group_size": 2},
        "inputs": {"src": {"data": [[0, 1, 2, 3, 4, 5]]}},
        "outputs": {"dst": [[0, 2, 4, 1, 3, 5]]},
    }

    def _declare(self, signature: Signature) -> None:
        dtypes = ALL_DTYPES if signature.forward else signature.dtypes()
        src = signature.source("src", dtypes)
        axis = signature.axis(self.axis, src)
        if src.dims[axis] % self.group_size:
            rule = f"shuffle needs a group_size that divides axis {axis} of {list(src.dims)}, got {self.group_size}"
            raise invalid("src", rule)
        signature.result("dst", like(src), dtypes)
        signature.reads("src" if signature.forward else "diff_dst")
        signature.writes("dst" if signature.forward else "diff_src")
