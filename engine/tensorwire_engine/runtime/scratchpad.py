"""A stream's temporary memory: one block for each segment that its primitives have needed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

from .pool import Block, Pool
from .work import Work


class Scratchpad:
    """A segment grows to the largest size needed so far. The pool may reclaim it while it is idle."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._blocks: dict[str, Block] = {}
        self._needed: dict[str, int] = {}
        self.allocations = 0

    @property
    def size(self) -> int:
        """The bytes that it takes from the pool."""
        return sum(block.size for block in self._blocks.copy().values())

    @property
    def needed_bytes(self) -> int:
        return sum(self._needed.copy().values())

    def blocks_for(self, work: Work, take: Callable[[int], Block]) -> dict[str, Block]:
        sizes: dict[str, int] = {}
        for step in work.steps:
            for segment, size in step.primitive.segments.items():
                sizes[segment] = max(size, sizes.get(segment, 0))
        # Those that are large enough are marked as in use first. The others may be reclaimed to make room.
        blocks = {name: own for name, size in sizes.items() if (own := self._fitting(name, size))}
        for block in blocks.values():
            block.last_use = work.use
        for segment, size in sizes.items():
            if segment not in blocks:
                block = blocks[segment] = self._blocks[segment] = take(size)
                block.last_use = work.use
                self.allocations += 1
                self._pool.allow_reclaim(block, partial(Scratchpad._drop, weakref.ref(self), segment))
            self._needed[segment] = max(size, self._needed.get(segment, 0))
        return blocks

    def _fitting(self, segment: str, size: int) -> Block | None:
        block = self._blocks.get(segment)
        return block if block and block.size >= size else None

    @staticmethod
    def _drop(reference: weakref.ref[Scratchpad], segment: str) -> None:
        if scratchpad := reference():
            scratchpad._blocks.pop(segment, None)
            scratchpad._needed.pop(segment, None)
