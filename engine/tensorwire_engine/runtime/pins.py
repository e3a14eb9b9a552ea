"""Pins: the primitive ids that stay valid in a session, whatever the cache evicts."""

from __future__ import annotations

import json
import threading
import zlib
from typing import Any

from ..compiler.limits import option
from ..core.errors import LimitExceeded, PrimitiveNotFound, brief
from ..core.lru import LRU
from .cache import Build, CacheEntry
from .host_memory import HostShare

MAX_PINNED_BYTES = 256 * 2**20
"""Of compressed descriptors, for each token on each engine."""

_REMEDY = "Unpin some with DELETE /v1/sessions/{s}/primitives/{id}, or build with Tensorwire-Evict: true"
_lock = threading.Lock()  # one for all tables, since a token's sessions share its count of bytes


class Pin:
    """Keeps a primitive built while the host has room, and keeps its descriptor, to rebuild it after an eviction."""

    __slots__ = ("_compressed", "entry", "id")

    def __init__(self, id: str, descriptor: object) -> None:
        """`descriptor` is JSON: its values, or the bytes of its text."""
        text = descriptor if isinstance(descriptor, bytes) else json.dumps(descriptor, separators=(",", ":")).encode()
        self.id = id
        self.entry: CacheEntry | None = None
        self._compressed = zlib.compress(text, level=1)

    @property
    def size_bytes(self) -> int:
        return len(self._compressed)

    def build(self) -> Build | None:
        """None if the primitive was evicted, or was never built."""
        return self.entry.use() if self.entry else None

    def descriptor(self) -> Any:
        return json.loads(zlib.decompress(self._compressed))


class PinTable:
    """One session's pins. Thread-safe."""

    def __init__(self, capacity: int, share: HostShare) -> None:
        self._capacity = capacity
        self._share = share
        self._pins: LRU[str, Pin] = LRU(2**63)  # only for the order: `add` decides what goes

    def get(self, id: str) -> Pin | None:
        return self._pins.get(id)

    def all(self) -> dict[str, Pin]:
        return dict(self._pins.items())

    def add(self, pin: Pin, *, evict: bool) -> None:
        """If there is no room, `evict` unpins the least recently used. Without it, the new pin is refused."""
        with _lock:
            if self._pins.get(pin.id):
                return
            while refusal := self._refusal(pin):
                if not (evict and len(self._pins)):
                    raise refusal
                self._remove(self._pins.items()[0][0])
            self._insert(pin)

    def restore(self, pin: Pin) -> None:
        """Adds a saved session's pin whatever the limits, which must not keep that session from coming back."""
        with _lock:
            self._insert(pin)

    def remove(self, id: str) -> None:
        with _lock:
            if not self._remove(id):
                raise PrimitiveNotFound(f"this session has not pinned the primitive {brief(id)}")

    def clear(self) -> None:
        with _lock:
            for id, _ in self._pins.items():
                self._remove(id)

    def _refusal(self, pin: Pin) -> LimitExceeded | None:
        if len(self._pins) >= self._capacity:
            detail = f"the session has pinned {len(self._pins):,} primitives, and the limit is {self._capacity:,}"
            return LimitExceeded(f"{detail}. {_REMEDY}; {option('max_primitives')} raises it", limit=self._capacity)
        if self._share.pinned_bytes + pin.size_bytes > MAX_PINNED_BYTES:
            detail = f"the descriptors that this token's sessions pin may take {MAX_PINNED_BYTES:,} bytes, compressed"
            return LimitExceeded(f"{detail}. {_REMEDY}, or close sessions", limit=MAX_PINNED_BYTES)
        return None

    def _insert(self, pin: Pin) -> None:
        self._pins[pin.id] = pin
        self._share.pinned_bytes += pin.size_bytes

    def _remove(self, id: str) -> bool:
        if pin := self._pins.pop(id):
            self._share.pinned_bytes -= pin.size_bytes
        return pin is not None
