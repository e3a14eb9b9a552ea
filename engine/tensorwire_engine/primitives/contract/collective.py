"""What the kinds that exchange tensors among the sessions of a group have in common."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from ...core.dtypes import ALL_DTYPES, DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc, NotBoolean, like
from .signature import Signature
from .tensor_lists import Memories, OverTensorLists

MAX_MEMBERS = 64


class Collective(OverTensorLists):
    members: Annotated[int, Field(ge=1, le=MAX_MEMBERS), NotBoolean]
    """The size of the session's [group](../distributed.md#groups). With 1, the op needs no group."""
    src: Memories = None
    """One tensor, or a list of up to 1,024 of one dtype, which travel as one message: the arguments `src`, `src_1`...
    """
    dst: Memories = None
    """The arguments `dst`, `dst_1`... Each has the dtype of its source."""

    _lists = ("src", "dst")

    @property
    def _dtypes(self) -> Collection[DType]:
        return ALL_DTYPES

    def _result_for(self, src: MemoryDesc) -> MemoryDesc:
        return like(src)

    def _declare_tensor(self, signature: Signature, suffix: str) -> None:
        src = signature.source(f"src{suffix}", self._dtypes)
        if src.dtype != (dtype := signature.tensors["src"].dtype):
            raise invalid(f"src{suffix}", f"{self.kind} needs the dtype of src, {dtype}; got {src.dtype}")
        signature.result(f"dst{suffix}", self._result_for(src), [dtype])
        signature.reads(f"src{suffix}")
        signature.writes(f"dst{suffix}")

    def _declare(self, signature: Signature) -> None:
        self._declare_lists(signature)
