"""Runs an encoder one batch at a time. The texts that arrive meanwhile share the next batch."""

from __future__ import annotations

import asyncio
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorwire_engine.core.dtypes import Array

from ..threads import offload
from .encoder import LoadedEncoder


class _Group(NamedTuple):
    """Texts of one request, the longest first."""

    texts: list[list[int]]
    vectors: asyncio.Future[Array]


class EmbeddingQueue:
    """Only the event loop uses it."""

    def __init__(self, encoder: LoadedEncoder) -> None:
        self._encoder = encoder
        self._groups: deque[_Group] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def embed(self, texts: list[list[int]]) -> Array:
        """A request queues one batch of similar lengths at a time, so a large request takes turns with small ones."""
        vectors = np.empty((len(texts), self._encoder.size), np.float32)
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        while order:
            count = self._encoder.batch_size(len(texts[order[0]]))
            indices, order = order[:count], order[count:]
            self._groups.append(group := _Group([texts[index] for index in indices], asyncio.Future()))
            if not self._worker or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            vectors[indices] = await group.vectors
        return vectors

    async def _work(self) -> None:
        while groups := self._take():
            try:
                vectors = await offload(partial(self._encoder.embed, [text for own in groups for text in own.texts]))
            except Exception as error:
                for group in filter(_is_wanted, groups):
                    group.vectors.set_exception(self._encoder.runner.engine.explain(error))
                continue
            for group in groups:
                own, vectors = np.split(vectors, [len(group.texts)])
                if _is_wanted(group):
                    group.vectors.set_result(own)

    def _take(self) -> list[_Group]:
        groups, count, length = list[_Group](), 0, 0
        while self._groups:
            if _is_wanted(group := self._groups[0]):
                count, length = count + len(group.texts), max(length, len(group.texts[0]))
                if count > self._encoder.batch_size(length):
                    break
                groups.append(group)
            self._groups.popleft()
        return groups


def _is_wanted(group: _Group) -> bool:
    return not group.vectors.cancelled()
