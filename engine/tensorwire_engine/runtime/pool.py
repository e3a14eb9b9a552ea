"""Device memory, pooled and counted.

The count is our own because drivers allocate lazily, and would report exhaustion at some later launch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from ..compiler.device import Device, Memory
from ..compiler.limits import option
from ..core.errors import OutOfMemory, TensorwireError

_SMALLEST_BLOCK = 512
_IDLE_ALLOWANCE = 256 * 2**20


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
    """One session's share. A block that it frees is reused for it alone."""

    budgets: tuple[Budget, ...] = ()
    closed: bool = False


class Block:
    """Goes back to its pool when the last tensor, request or download that holds it lets go."""

    __slots__ = ("_account", "_pool", "is_fresh", "memory", "size")

    def __init__(self, pool: Pool, account: Account, memory: Memory, size: int, is_fresh: bool) -> None:
        self._pool = pool
        self._account = account
        self.memory = memory
        self.size = size
        self.is_fresh = is_fresh
        """Still as the driver handed it over, perhaps with another session's bytes."""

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
        with self._lock:
            self.check_room(size, account)
            if (used := self._budget.used_bytes + size) > self._peak:
                self._peak = used
            memory, is_fresh = self._pop((account, size)) or self._allocate(size)
            self._book(size, account)
            return Block(self, account, memory, size, is_fresh)

    @contextmanager
    def reserved(self, size: int, budget: Budget) -> Iterator[None]:
        """Counts bytes that are held elsewhere, and allocates nothing."""
        account = Account((budget,))
        with self._lock:
            self.check_room(size, account)
            self._book(size, account)
        try:
            yield
        finally:
            with self._lock:
                self._book(-size, account)

    def check_room(self, size: int, account: Account) -> None:
        for budget in (*account.budgets, self._budget):
            if budget.limit is not None and budget.used_bytes + size > budget.limit:
                raise budget.refusal(size)

    def close(self, account: Account) -> None:
        with self._lock:
            account.closed = True
            for key in list(self._idle):
                while key[0] is account and self._pop(key):
                    pass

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
