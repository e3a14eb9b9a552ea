"""The contract of `cumsum`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import FLOATS, INTEGERS, WHOLE_NUMBERS, DType
from ...core.memory import like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Whole
from ..contract.signature import Signature


class Cumsum(Descriptor):
    """Running sums along an axis.

        dst[a, n, b] = Σ src[a, m, b] over m ≤ n

    Floats are summed in f32 or better, with an error that grows no faster than the logarithm of the length, and each
    sum is rounded once. For floats, `dst` is like `src`.

    Integers and `bool` are summed exactly, in s64. Their `dst` defaults to s64, as in PyTorch. It may also be a float,
    or a narrower integer, which saturates.
    """

    kind: Literal["cumsum"] = "cumsum"
    axis: Whole = -1
    reverse: bool = False
    """Sums from the end: over m ≥ n."""
    exclusive: bool = False
    """Leaves out m = n, so that the first sum is 0."""
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}},
        "outputs": {"dst": [[1, 3, 6], [4, 9, 15]]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", signature.dtypes(WHOLE_NUMBERS), ranks=range(1, 13))
        signature.axis(self.axis, src)
        if src.dtype.is_floating:
            signature.result("dst", like(src))
        else:
            signature.result("dst", like(src, dtype=DType.S64), (*FLOATS, *INTEGERS, DType.S64))
        if signature.forward:
            signature.reads("src")
            signature.writes("dst")
        else:
            signature.reads("diff_dst")
            signature.writes("diff_src")
