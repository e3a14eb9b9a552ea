"""The least-recently-used cache that the engine, the service and the SDK share."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class LRU(Generic[Key, Value]):
    """Holds at most `capacity` entries, and evicts the one that was used longest ago. Thread-safe.

    Only `get`, `get_or_make` and assignment count as uses. A value cannot be None, which stands for a miss.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._entries: OrderedDict[Key, Value] = OrderedDict()
        self._lock = threading.RLock()  # the garbage collector may run a finalizer on the thread that holds it

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Key) -> bool:
        with self._lock:
            return key in self._entries

    def __setitem__(self, key: Key, value: Value) -> None:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            self.shrink_to(self.capacity)

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return value

    def get_or_make(self, key: Key, make: Callable[[], Value]) -> Value:
        """`make` runs outside the lock, so two threads that miss together may both call it."""
        if (value := self.get(key)) is None:
            value = self[key] = make()
        return value

    def pop(self, key: Key) -> Value | None:
        with self._lock:
            return self._entries.pop(key, None)

    def shrink_to(self, count: int) -> None:
        """Evicts all but the `count` most recently used."""
        with self._lock:
            while len(self._entries) > count:
                self._entries.popitem(last=False)
                self.evictions += 1

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def items(self) -> list[tuple[Key, Value]]:
        """A copy of the entries, least recently used first."""
        with self._lock:
            return list(self._entries.items())
