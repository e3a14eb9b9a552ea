"""The contracts of `all_reduce`, `all_gather` and `group_broadcast`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ...core.dtypes import FLOATS, DType
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc, NotBoolean
from ..contract.collective import Collective
from ..contract.signature import Signature


class AllReduce(Collective):
    """Gives every member of a group the sum of all the members' sources.

        dst = Σ src        over the members

    The order of the additions depends only on the dims and the number of members. So every member gets the same bits,
    and so does every run. The sources are floating, `s32` or `s64`.
    """

    kind: Literal["all_reduce"] = "all_reduce"
    wire_dtype: Literal["bf16", "f16", "f32"] | None = None
    """The dtype in which floating sources travel and are added, if not their own. Each addition rounds to it."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"members": 1},
        "inputs": {"src": {"data": [1, 2]}, "src_1": {"data": [[3]]}},
        "outputs": {"dst": [1, 2], "dst_1": [[3]]},
    }

    @property
    def _dtypes(self) -> Collection[DType]:
        return FLOATS if self.wire_dtype else (*FLOATS, DType.S32, DType.S64)


class AllGather(Collective):
    """Gives every member of a group all the members' sources, stacked in the order of their ranks.

        dst[rank] = src        of the member with that rank

    `dst` is row-major, and has the dims `[members, *src.dims]`.
    """

    kind: Literal["all_gather"] = "all_gather"

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"members": 1},
        "inputs": {"src": {"data": [1, 2]}},
        "outputs": {"dst": [[1, 2]]},
    }

    def _result_for(self, src: MemoryDesc) -> MemoryDesc:
        return MemoryDesc([self.members, *src.dims], src.dtype)


class GroupBroadcast(Collective):
    """Gives every member of a group the sources of one member.

        dst = src        of the member whose rank is `root`

    The other members' sources give only their dims and dtype.
    """

    kind: Literal["group_broadcast"] = "group_broadcast"
    root: Annotated[int, Field(ge=0), NotBoolean] = 0
    """The rank of the member that sends."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"members": 1},
        "inputs": {"src": {"data": [1, 2]}},
        "outputs": {"dst": [1, 2]},
    }

    def _declare(self, signature: Signature) -> None:
        if self.root >= self.members:
            raise InvalidArguments(f"root needs a rank below members, {self.members}; got {self.root}")
        super()._declare(signature)
