"""The primitive cache."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial

from ..compiler.builder import Primitive
from ..core.errors import TensorwireError
from ..core.workers import FairWorkers

Build = Future[Primitive | TensorwireError]
"""A failure is the future's result, not its exception: many callers share it, and none should own its traceback."""


class PrimitiveCache:
    """A bounded LRU by id. Simultaneous misses share one build, and a failed build is forgotten."""

    def __init__(self, capacity: int, builders: FairWorkers) -> None:
        self._capacity = capacity
        self._builders = builders
        self._lock = threading.Lock()
        self._built: OrderedDict[str, Build] = OrderedDict()
        self._building: dict[str, Build] = {}
        self._hits = self._misses = self._evictions = 0

    def find(self, id: str) -> Build | None:
        """Only a finished build, so that its caller never waits."""
        with self._lock:
            return self._find(id) if id in self._built else None

    def __contains__(self, id: str) -> bool:
        return id in self._built or id in self._building

    def find_or_build(
        self, id: str, build: Callable[[], Primitive | TensorwireError], owner: Hashable
    ) -> tuple[Build, bool]:
        """Never blocks. Also says whether it was a hit."""
        with self._lock:
            if found := self._find(id):
                self._hits += 1
                return found, True
            self._misses += 1
            self._building[id] = self._builders.submit(owner, partial(self._build, id, build))
            return self._building[id], False

    def evict_oldest(self, among: Callable[[Primitive], bool]) -> bool:
        """Says whether there was one."""
        with self._lock:
            for id, build in self._built.items():
                if build.done() and isinstance(primitive := build.result(), Primitive) and among(primitive):
                    del self._built[id]
                    self._evictions += 1
                    return True
            return False

    def statistics(self) -> dict[str, int]:
        return {
            "size": len(self._built),
            "capacity": self._capacity,
            "hits": self._hits,
            "misses": self._misses,
            "evictions": self._evictions,
        }

    def _find(self, id: str) -> Build | None:
        if id in self._built:
            self._built.move_to_end(id)
        return self._built.get(id) or self._building.get(id)

    def _build(self, id: str, build: Callable[[], Primitive | TensorwireError]) -> Primitive | TensorwireError:
        outcome = build()
        with self._lock:
            future = self._building.pop(id)
            if isinstance(outcome, Primitive):
                self._built[id] = future
            while len(self._built) > self._capacity:
                self._built.popitem(last=False)
                self._evictions += 1
        return outcome
