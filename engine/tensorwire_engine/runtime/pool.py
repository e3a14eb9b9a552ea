"""Device memory, pooled and counted.

The pool counts bytes itself because drivers allocate lazily, and would report exhaustion at some later launch.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from ..compiler.device import Device, Memory, Queue
from ..compiler.limits import option
from ..core.errors import OutOfMemory, TensorwireError

_SMALLEST_BLOCK = 512
_IDLE_ALLOWANCE = 256 * 2**20
_clock = itertools.count()


@dataclass(eq=False)
class Budget:
    """A bound on the memory of one session, or of several on one engine."""

    limit: int | None
    setting: str
    """Where an operator raises the limit."""
    used_bytes: int = 0

    def refusal(self, size: int) -> OutOfMemory:
        return OutOfMemory(
            f"{size:,} more bytes do not fit: {self.used_bytes:,} of {self.limit:,} are in use. Free tensors, "
            f"or raise {self.setting}",
            limit=self.limit,
        )


@dataclass(eq=False)
class Account:
    """The budgets that one session's blocks count against. A block that it frees is reused only by that session."""

    budgets: tuple[Budget, ...] = ()
    closed: bool = False


class Use:
    """The last request to use some cached blocks, which are not reclaimed until that request has ended."""

    __slots__ = ("_request", "order")

    def __init__(self) -> None:
        self.order = 0
        self._request: weakref.ref[object] | None = None

    def renew(self, request: object) -> Use:
        self.order, self._request = next(_clock), weakref.ref(request)
        return self

    @property
    def is_over(self) -> bool:
        return self._request is None or self._request() is None


class Block:
    """Goes back to its pool when the last tensor, request or download that holds it lets go."""

    __slots__ = ("__weakref__", "_account", "_pool", "is_fresh", "last_use", "memory", "size")

    last_use: Use
    """Set only on a block that may be reclaimed."""

    def __init__(self, pool: Pool, account: Account, memory: Memory, size: int, is_fresh: bool) -> None:
        self._pool = pool
        self._account = account
        self.memory = memory
        self.size = size
        self.is_fresh = is_fresh
        """Not yet cleared since the driver allocated it, so it may hold another session's bytes."""

    def cleared(self, queue: Queue) -> Memory:
        """Its memory, for a launch that writes it."""
        if self.is_fresh:
            queue.clear(self.memory, self.size)
            self.is_fresh = False
        return self.memory

    def __del__(self) -> None:
        self._pool._take_back(self, self._account)


@lru_cache(4096)
def block_size(size: int) -> int:
    """Rounds up by at most a sixteenth, so that similar shapes share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 5, 0))
    return max(-(-size // step), 1) * step


class Pool:
    def __init__(self, device: Device, limit: int, diagnose: Callable[[Exception], TensorwireError]) -> None:
        self._device = device
        self._diagnose = diagnose
        self._budget = Budget(limit, option("memory_limit"))
        self._lock = threading.RLock()  # the garbage collector may free a block on a thread that holds it
        self._idle: dict[tuple[Account, int], list[tuple[Memory, bool]]] = {}  # least recently used first
        self._reclaimable: weakref.WeakKeyDictionary[Block, Callable[[], None]] = weakref.WeakKeyDictionary()
        self._peak = 0
        self.limit = limit
        self.idle_bytes = 0
        self.allocations = 0

    @property
    def used_bytes(self) -> int:
        return self._budget.used_bytes

    def take(self, size: int, account: Account) -> Block:
        if size > (largest := self._device.largest_allocation):
            raise OutOfMemory(f"{size:,} bytes are needed, but the device allocates {largest:,} at once", limit=largest)
        size = min(block_size(size), largest)
        self.check_room(size, account)
        with self._lock:
            self._check_fits(size, account)
            if (used := self._budget.used_bytes + size) > self._peak:
                self._peak = used
            memory, is_fresh = self._pop((account, size)) or self._allocate(size)
            self._book(size, account)
            return Block(self, account, memory, size, is_fresh)

    @contextmanager
    def reserved(self, size: int, *budgets: Budget) -> Iterator[None]:
        """Counts bytes that are held elsewhere, and allocates nothing."""
        account = Account(budgets)
        self.check_room(size, account)
        with self._lock:
            self._check_fits(size, account)
            self._book(size, account)
        try:
            yield
        finally:
            with self._lock:
                self._book(-size, account)

    def check_room(self, size: int, account: Account) -> None:
        """Raises `OutOfMemory` unless `size` more bytes fit. Reclaims cached blocks if that makes them fit."""
        for budget in (*account.budgets, self._budget):
            if budget.limit is not None and (missing := budget.used_bytes + size - budget.limit) > 0:
                self._reclaim(missing, budget)
                if budget.used_bytes + size > budget.limit:
                    raise budget.refusal(size)

    def allow_reclaim(self, block: Block, drop: Callable[[], None]) -> None:
        """Marks a block as a cache: a prepared constant, or a scratchpad. `drop` makes its holder let go of it."""
        with self._lock:
            self._reclaimable[block] = drop

    def close(self, account: Account) -> None:
        with self._lock:
            account.closed = True
            for key in list(self._idle):
                while key[0] is account and self._pop(key):
                    pass

    def _check_fits(self, size: int, account: Account) -> None:
        for budget in (*account.budgets, self._budget):
            if budget.limit is not None and budget.used_bytes + size > budget.limit:
                raise budget.refusal(size)

    def _reclaim(self, missing: int, budget: Budget) -> None:
        """Drops the budget's idle cached blocks, least recently used first. Drops none if all would be too little."""
        with self._lock:
            idle = [
                (block.last_use.order, block.size, drop)
                for block, drop in self._reclaimable.items()
                if block.last_use.is_over and (budget is self._budget or budget in block._account.budgets)
            ]
        if sum(size for _, size, _ in idle) < missing:
            return
        goal = budget.used_bytes - missing
        for _, _, drop in sorted(idle, key=lambda entry: entry[0]):
            if budget.used_bytes <= goal:
                break
            drop()  # outside the lock: it takes its holder's lock, under which blocks are freed too

    def _book(self, size: int, account: Account) -> None:
        self._budget.used_bytes += size
        for budget in account.budgets:
            budget.used_bytes += size

    def _allocate(self, size: int) -> tuple[Memory, bool]:
        # Idle blocks of sizes that no longer occur would otherwise pile up to the limit.
        ceiling = min(self.limit, 2 * self._peak + _IDLE_ALLOWANCE)
        while self._idle and self.used_bytes + self.idle_bytes + size > ceiling:
            self._pop(next(iter(self._idle)))
        try:
            memory = self._device.allocate(size)
        except Exception as error:
            raise self._diagnose(error) from None
        self.allocations += 1
        return memory, not self._device.is_host

    def _pop(self, key: tuple[Account, int]) -> tuple[Memory, bool] | None:
        blocks = self._idle.pop(key, None)
        if not blocks:
            return None
        self.idle_bytes -= key[1]
        entry = blocks.pop()
        if blocks:
            self._idle[key] = blocks
        return entry

    def _take_back(self, block: Block, account: Account) -> None:
        with self._lock:
            self._book(-block.size, account)
            if not account.closed:
                self._idle.setdefault((account, block.size), []).append((block.memory, block.is_fresh))
                self.idle_bytes += block.size
