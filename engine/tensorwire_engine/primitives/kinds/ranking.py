"""The contracts of argmax and top_k: the kinds that output indices."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import WHOLE_NUMBERS, DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc, Size
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Whole
from ..contract.signature import IndexRule, Signature
from .gather import movable_to


def _index_dtypes(size: int) -> tuple[DType, ...]:
    """The dtypes that can hold every index of an axis of this size."""
    return (DType.S64, DType.S32) if size <= 2**31 else (DType.S64,)


class Argmax(Descriptor):
    """The index of the largest element along an axis, or of the smallest.

        dst[a, b] = the first n at which src[a, n, b] is largest

    A NaN counts as both the largest and the smallest, as in PyTorch. Integers compare exactly. The axis may not be
    empty. `dst` is row-major s64, and may be s32.
    """

    kind: Literal["argmax"] = "argmax"
    axis: Whole = -1
    largest: bool = True
    """False makes it `argmin`."""
    keep_axis: bool = False
    """Whether `dst` keeps the axis, with size 1, like `keepdim`."""
    src: Memory = None
    dst: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[1, 7, 7], [4, 2, 3]]}},
        "outputs": {"dst": [1, 0]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", signature.dtypes(WHOLE_NUMBERS), ranks=range(1, 13))
        axis = signature.axis(self.axis, src)
        if not src.dims[axis]:
            raise invalid("src", f"argmax needs at least one element on axis {axis}, got {list(src.dims)}")
        dims = src.dims[:axis] + (1,) * self.keep_axis + src.dims[axis + 1 :]
        signature.result("dst", MemoryDesc(dims, DType.S64), _index_dtypes(src.dims[axis]))
        signature.reads("src")
        signature.writes("dst")


class TopK(Descriptor):
    """The `k` largest elements along an axis, largest first, and their indices. It can also take the smallest.

        dst[a, r, b] = src[a, indices[a, r, b], b]

    Of equal elements the one with the lower index comes first, and −0 equals 0. NaN is larger than any number. Integers
    compare exactly. With `k` as large as the axis, this is a stable sort.

    `dst` and `indices` are row-major, with `k` in the place of the axis. `dst` has the dtype of `src`; f32, bf16 and
    f16 may convert to each other. `backward` reads `indices`, and scatters `diff_dst` to those positions.
    """

    kind: Literal["top_k"] = "top_k"
    k: Size
    """At most the size of the axis."""
    axis: Whole = -1
    largest: bool = True
    """False takes the `k` smallest, smallest first."""
    src: Memory = None
    dst: Memory = None
    indices: Memory = None
    """s64 unless given as s32."""
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"k": 3},
        "inputs": {"src": {"data": [3, 9, 1, 5, 9]}},
        "outputs": {"dst": [9, 9, 5], "indices": [1, 4, 3]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", signature.dtypes(WHOLE_NUMBERS), ranks=range(1, 13))
        axis = signature.axis(self.axis, src)
        size, dims = src.dims[axis], (*src.dims[:axis], self.k, *src.dims[axis + 1 :])
        if self.k > size:
            raise invalid("src", f"top_k needs at least k = {self.k} elements on axis {axis}, got {list(src.dims)}")
        signature.result("dst", MemoryDesc(dims, src.dtype), movable_to(src))
        signature.result("indices", MemoryDesc(dims, DType.S64), _index_dtypes(size))
        if signature.forward:
            signature.reads("src")
            signature.writes("dst", "indices")
        else:
            signature.index_rule = IndexRule("indices", f"top_k needs indices from 0 to {size - 1}")
            signature.reads("indices", "diff_dst")
            signature.writes("diff_src")
