"""A decoder's keys or values, which stay padded on the server for as long as only the model reads them."""

from __future__ import annotations

from typing import Any

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.onnx import Padded
from tensorwire_engine.primitives import Slice
from tensorwire_engine.programs.binding import resolve_json

from .._core.modes import Mode
from .._core.tensor import Tensor
from .._tracing.eager import Eager


class PaddedTensor(Tensor[Mode]):
    """Any other use needs its `_slot`. The first such use cuts the padding off, and leaves an ordinary tensor."""

    __slots__ = ("_padded",)

    def __init__(self, padded: Padded) -> None:
        self._session, self._queue = padded.whole._session, padded.whole._queue
        self._padded: Padded | None = padded

    @property
    def desc(self) -> MemoryDesc:
        return self._padded.desc if self._padded else self._slot.desc

    def __getattr__(self, name: str) -> Any:
        if name != "_slot" or not (padded := self._padded):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        starts = [0] * (len(padded.desc.dims) + padded.axis) + [padded.count]
        operation = resolve_json(Slice(starts=starts).to_json(), {"src": padded.whole.desc})
        slot = self._queue.slot(padded.desc)
        Eager(self._session).execute(operation, {"src": padded.whole._slot, "dst": slot})
        self._slot, self._padded = slot, None
        return slot

    def __del__(self) -> None:
        if not self._padded:
            super().__del__()
