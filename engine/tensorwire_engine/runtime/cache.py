"""An engine's built primitives, by id."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from ..compiler.primitive import Primitive
from ..core.errors import TensorwireError
from ..core.lru import LRU
from ..core.workers import FairWorkers

Build = Future[Primitive | TensorwireError]
"""A failure is the future's result, not its exception: many callers share it, and none should own its traceback."""

_clock = itertools.count()


@dataclass(eq=False)
class CacheEntry:
    """The cache finds a primitive for as long as anything holds its entry: the cache's own LRU, or a pin."""

    id: str
    build: Build | None = None
    """None after the build has failed, or after `PrimitiveCache.evict`."""
    used_at: int = field(default_factory=_clock.__next__)

    def use(self) -> Build | None:
        self.used_at = next(_clock)
        return self.build


class PrimitiveCache:
    """Keeps the most recently used primitives. Simultaneous misses share one build, and failures are not kept."""

    def __init__(self, capacity: int, builders: FairWorkers) -> None:
        self._builders = builders
        self._lock = threading.Lock()
        self._entries: WeakValueDictionary[str, CacheEntry] = WeakValueDictionary()
        self._recent: LRU[str, CacheEntry] = LRU(capacity)
        self._building: set[str] = set()
        self._hits = self._misses = self._evictions = 0

    def __contains__(self, id: str) -> bool:
        return id in self._entries

    def find(self, id: str) -> Build | None:
        """Returns only a finished build, so that the caller never waits, and none that only a pin holds."""
        with self._lock:
            return entry.use() if (entry := self._recent.get(id)) else None

    def find_or_build(
        self, id: str, build: Callable[[CacheEntry], Primitive | TensorwireError], owner: Hashable
    ) -> tuple[CacheEntry, Build, bool]:
        """Never blocks. The last result says whether it was a hit."""
        with self._lock:
            if (entry := self._entries.get(id)) and (found := self._use(entry)):
                self._hits += 1
                return entry, found, True
            self._misses += 1
            self._building.add(id)
            new = self._entries[id] = CacheEntry(id)
            started = new.build = self._builders.submit(owner, lambda: self._finish(new, build(new)))
            return new, started, False

    def evict(self, entry: CacheEntry) -> None:
        """Drops a primitive even if it is pinned. Requests that already hold it still run."""
        with self._lock:
            self._evictions += 1
            self._forget(entry)

    def statistics(self) -> dict[str, int]:
        return {
            "size": len(self._recent),
            "capacity": self._recent.capacity,
            "hits": self._hits,
            "misses": self._misses,
            "evictions": self._evictions + self._recent.evictions,
        }

    def _use(self, entry: CacheEntry) -> Build | None:
        if entry.id not in self._building:
            self._recent[entry.id] = entry
        return entry.use()

    def _finish(self, entry: CacheEntry, outcome: Primitive | TensorwireError) -> Primitive | TensorwireError:
        with self._lock:
            if isinstance(outcome, TensorwireError):
                self._forget(entry)
            elif entry.build:  # it may have been evicted already
                self._building.remove(entry.id)
                self._use(entry)
        return outcome

    def _forget(self, entry: CacheEntry) -> None:
        if entry.build:
            entry.build = None
            del self._entries[entry.id]
            self._building.discard(entry.id)
            self._recent.pop(entry.id)
