"""A session's position in its sequence of random draws."""

from __future__ import annotations

import operator
import secrets
import threading
from collections.abc import Callable

from tensorwire_engine.core.errors import InvalidArguments, brief

_FIRST_OFFSET = 1  # under offset 0, four neighbours would share one draw


class Randomness:
    """A seed, and the next offset that no draw has used. Safe for any number of threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.seed = secrets.randbits(63)
        self.offset = _FIRST_OFFSET
        self.is_seeded = False
        """Whether the user has chosen the seed, by `session.seed` or by loading a checkpoint."""

    def take(self, count: int = 1) -> int:
        """Reserves `count` offsets in a row, and returns the first."""
        with self._lock:
            self.offset += count
            return self.offset - count

    def reset(self, seed: int, offset: int = _FIRST_OFFSET) -> None:
        if not hasattr(seed, "__index__") or not 0 <= operator.index(seed) < 2**64:
            raise InvalidArguments(f"a seed is a whole number from 0 to 2**64 - 1, got {brief(seed)}")
        with self._lock:
            self.seed, self.offset, self.is_seeded = operator.index(seed), offset, True

    def follow(self, draw_seed: Callable[[], int]) -> None:
        """Starts a new sequence from another generator's draw, unless the user has chosen the seed."""
        with self._lock:
            if not self.is_seeded:
                self.seed, self.offset = draw_seed(), _FIRST_OFFSET
