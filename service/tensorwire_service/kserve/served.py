"""One version of a model, as the routes and the ensembles use it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from typing import Any, ClassVar, Self

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.runtime.engine import Engine

from .inference import Inference
from .signature import Signature
from .statistics import Statistics

_MESSAGES_KEPT = 1024
LONGEST_CACHED_BYTES = 2048
"""Of a request, less its tensors."""


class Served(ABC):
    """As a context manager, keeps the model's weights loaded for a request, even if the model is replaced meanwhile.

    Created on any thread. After that, only the event loop uses it.
    """

    platform: ClassVar[str]

    def __init__(self, name: str, version: str, signature: Signature) -> None:
        self.name = name
        self.version = version
        self.signature = signature
        self.statistics = Statistics()
        self.parsed_requests: LRU[Hashable, Inference] = LRU(_MESSAGES_KEPT)
        """Recent requests, by their bytes less those of their tensors."""
        self.answer_texts: LRU[Hashable, bytes] = LRU(_MESSAGES_KEPT)
        """The JSON of recent binary answers, by the names and dims of their outputs."""
        self._holders = 0
        """The requests and the ensembles that need the model."""
        self._is_retired = False

    def __enter__(self) -> Self:
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if self._is_retired and not self._holders:
            self._close()

    def retire(self) -> None:
        """Frees the model's memory, once the requests in flight are answered."""
        with self:
            self._is_retired = True

    async def infer(self, arrays: Mapping[str, Array], wanted: Collection[str], deadline: float) -> dict[str, Array]:
        """Takes and gives tensors in the client's shapes. Fails unless it starts by `deadline` (`time.monotonic`)."""
        start, has_succeeded = time.perf_counter(), False
        self.statistics.pending += 1
        try:
            outputs = self.signature.from_model(await self._infer(self.signature.to_model(arrays), wanted, deadline))
            has_succeeded = True
            return outputs
        finally:
            self.statistics.pending -= 1
            self.statistics.count_request(time.perf_counter() - start, has_succeeded)

    @property
    @abstractmethod
    def engine(self) -> Engine:
        """The engine whose limits apply to the tensors of this model's requests."""

    @abstractmethod
    def scheduling(self) -> dict[str, Any]:
        """The fields of Triton's model configuration that say how requests are run."""

    @abstractmethod
    async def _infer(self, arrays: Mapping[str, Array], wanted: Collection[str], deadline: float) -> dict[str, Array]:
        """Takes and gives tensors in the model's own shapes."""

    @abstractmethod
    def _close(self) -> None: ...
