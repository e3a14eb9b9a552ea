"""What an engine has done so far, for metrics and for scheduling."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import ClassVar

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
    _last_stream: ClassVar[tuple[int, float]] = 0, 0.0
    """The stream of the last request on any engine, since they share one event loop; and since when it has had all."""

    def __init__(self) -> None:
        self.builds = Durations()
        self.waits = Durations()
        self.queued = 0
        """Requests that were accepted and have not ended."""
        self._lock = threading.Lock()
        self._device_seconds: dict[str, float] = defaultdict(float)

    def count_queued(self, change: int) -> None:
        with self._lock:
            self.queued += change

    def seconds_alone(self, stream: int) -> float | None:
        """Called for each accepted request. Says for how long only its stream has had requests, on any engine.

        None if another request is queued here, or if the one before it was another stream's.
        """
        (earlier, since), now = Activity._last_stream, time.monotonic()
        if earlier != stream:
            Activity._last_stream = stream, now
        return now - since if earlier == stream and self.queued == 1 else None

    def count_device_seconds(self, by_kind: Mapping[str, float]) -> None:
        with self._lock:
            for kind, seconds in by_kind.items():
                self._device_seconds[kind] += seconds

    def device_seconds(self) -> dict[str, float]:
        with self._lock:
            return dict(self._device_seconds)
