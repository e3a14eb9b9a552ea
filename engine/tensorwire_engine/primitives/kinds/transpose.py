"""The contract of `transpose`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from ...core.dtypes import ALL_DTYPES
from ...core.errors import invalid
from ...core.layout import MAX_RANK
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Whole
from ..contract.signature import Signature


class Transpose(Descriptor):
    """Permutes the axes: axis i of `dst` is axis `permutation[i]` of `src`, as in PyTorch's `permute`.

    `dst` is row-major unless given. Both tensors have the same dtype, which may be any. The copy is exact.
    """

    kind: Literal["transpose"] = "transpose"
    permutation: Annotated[Sequence[Whole], Field(max_length=MAX_RANK), AfterValidator(tuple)]
    """Lists each axis once. A negative axis counts from the end."""
    src: Memory = None
    dst: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"permutation": [1, 0]},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}},
        "outputs": {"dst": [[1, 4], [2, 5], [3, 6]]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ALL_DTYPES)
        rank = len(src.dims)
        axes = tuple(axis + rank if axis < 0 else axis for axis in self.permutation)
        if sorted(axes) != list(range(rank)):
            raise invalid("src", f"transpose needs a permutation of its {rank} axes, got {list(self.permutation)}")
        signature.fields["permutation"] = axes
        signature.result("dst", MemoryDesc([src.dims[axis] for axis in axes], src.dtype), [src.dtype])
        signature.reads("src")
        signature.writes("dst")
