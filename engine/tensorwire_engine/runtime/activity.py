"""What an engine has done so far, for metrics and for scheduling."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 5, 10, 60, 300)
"""The upper bounds of a histogram's buckets."""


class Durations:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = [0] * (len(SECONDS) + 1)
        self._total = 0.0

    def add(self, seconds: float) -> None:
        with self._lock:
            self._counts[bisect_left(SECONDS, seconds)] += 1
            self._total += seconds

    def read(self) -> tuple[list[int], float]:
        """How many took at most each of `SECONDS`, and then how many there are; and their sum."""
        with self._lock:
            return list(accumulate(self._counts)), self._total


class Activity:
    def __init__(self) -> None:
        self.builds = Durations()
        self.waits = Durations()
        self.queued = 0
        """Requests that were accepted and have not ended."""
        self._last_stream = 0
        self._lock = threading.Lock()
        self._device_seconds: dict[str, float] = defaultdict(float)

    def count_queued(self, change: int) -> None:
        with self._lock:
            self.queued += change

    def is_alone(self, stream: int) -> bool:
        """Called for each accepted request. Says whether it is the only one, and follows one of the same stream."""
        earlier, self._last_stream = self._last_stream, stream
        return self.queued == 1 and earlier == stream

    def count_device_seconds(self, by_kind: Mapping[str, float]) -> None:
        with self._lock:
            for kind, seconds in by_kind.items():
                self._device_seconds[kind] += seconds

    def device_seconds(self) -> dict[str, float]:
        with self._lock:
            return dict(self._device_seconds)
