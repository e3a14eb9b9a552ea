"""Bounds the host memory that an engine's built primitives take, and divides it fairly among tokens.

The unit is the kernel launch, since a built primitive is mostly its list of launches. Primitives of up to
`SMALL_PRIMITIVE_LAUNCHES` are not counted here: `cache_capacity` and `max_primitives` bound their number.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..compiler.limits import option
from ..compiler.primitive import Primitive
from ..core.errors import Busy, OutOfMemory
from .cache import CacheEntry
from .pool import Budget

SMALL_PRIMITIVE_LAUNCHES = 64


@dataclass(eq=False)
class HostShare:
    """What one token holds in the host's memory, on one engine."""

    launches: int = 0
    """In the primitives that it built and that are cached, in use, or still being built."""
    evictable: weakref.WeakSet[CacheEntry] = field(default_factory=weakref.WeakSet)
    pinned_bytes: int = 0
    """In the compressed descriptors of its sessions' pins."""
    call_bytes: int = 0
    """In its sessions' bound calls."""


@dataclass(eq=False)
class Reservation:
    """The launches of one primitive, charged to the token that built it."""

    share: HostShare
    launches: int = 0


class LaunchBudget:
    """Enforces `max_built_launches` by eviction, which costs a later rebuild and never an error.

    Above the limit, the token with the most launches loses its least recently used primitive. A token that has no more
    than an equal share of the limit loses nothing. Primitives that are in use cannot be freed, so each token may have
    up to twice the limit in use: enough to build one primitive of any allowed size while another runs.
    """

    def __init__(self, limit: int, evict: Callable[[CacheEntry], None]) -> None:
        self._limit = limit
        self._evict = evict
        self._lock = threading.RLock()
        self._freed: deque[Reservation] = deque()
        """Finalizers append here, on any thread and at any moment, so they take no lock."""
        self._shares: weakref.WeakKeyDictionary[Budget, HostShare] = weakref.WeakKeyDictionary()
        self._reservations: weakref.WeakKeyDictionary[Primitive, Reservation] = weakref.WeakKeyDictionary()
        self._launches = 0

    def share_of(self, token: Budget) -> HostShare:
        """A token is known to the engine by its memory budget."""
        with self._lock:
            return self._shares.get(token) or self._shares.setdefault(token, HostShare())

    def launches_of(self, primitive: Primitive) -> int:
        """What it counts as: 0 for a small one."""
        return reservation.launches if (reservation := self._reservations.get(primitive)) else 0

    def check_fits(self, what: str, launches: int) -> None:
        if launches > self._limit:
            detail = f"{what} more than {self._limit:,} launches, which is all that the host keeps"
            raise OutOfMemory(f"{detail}; {option('max_built_launches')} raises that", limit=self._limit)

    def grow(self, reservation: Reservation, launches: int) -> None:
        """Called during a build, with its number of launches so far."""
        if launches <= SMALL_PRIMITIVE_LAUNCHES:
            return
        self.check_fits("this primitive has", launches)
        self._resize(reservation, launches)
        while victim := self._next_victim():
            self._evict(victim)
        with self._lock:
            if reservation.share.launches > 2 * self._limit:
                self.release(reservation)  # at once, so that the token's other builds can go on
                detail = "this token has too many large primitives in use or being built"
                raise Busy(f"{detail}; {option('max_built_launches')} allows more", limit=self._limit)

    def commit(self, reservation: Reservation, primitive: Primitive, entry: CacheEntry) -> None:
        """The reservation now lasts as long as the primitive does."""
        if reservation.launches:
            weakref.finalize(primitive, self._freed.append, reservation)
            with self._lock:
                self._reservations[primitive] = reservation
                reservation.share.evictable.add(entry)

    def release(self, reservation: Reservation) -> None:
        self._resize(reservation, 0)

    def _resize(self, reservation: Reservation, launches: int) -> None:
        with self._lock:
            change, reservation.launches = launches - reservation.launches, launches
            reservation.share.launches += change
            self._launches += change

    def _next_victim(self) -> CacheEntry | None:
        with self._lock:
            while self._freed:
                self.release(self._freed.popleft())
            if self._launches <= self._limit:
                return None
            holders = [share for share in self._shares.values() if share.launches]
            for share in sorted(holders, key=lambda share: -share.launches):
                is_above_its_share = share.launches * len(holders) > self._limit
                if is_above_its_share and (entry := min(share.evictable, key=lambda own: own.used_at, default=None)):
                    share.evictable.remove(entry)
                    return entry
            return None
