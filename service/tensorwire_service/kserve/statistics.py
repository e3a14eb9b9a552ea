"""What one version of a model has done, for Triton's statistics extension and for Prometheus."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorwire_engine.runtime.activity import Durations


class Phases(NamedTuple):
    """The seconds that a batch took to be joined, to run, and to be split. The names are Triton's."""

    compute_input: float
    compute_infer: float
    compute_output: float


@dataclass
class _Total:
    count: int = 0
    seconds: float = 0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += count * seconds

    def to_json(self) -> dict[str, int]:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


def _by_phase() -> dict[str, _Total]:
    return {phase: _Total() for phase in Phases._fields}


class Statistics:
    """Not thread-safe: only the event loop uses it."""

    def __init__(self) -> None:
        self.inferences = self.executions = 0
        """Rows, and batches."""
        self.pending = 0
        """Requests that are queued or running."""
        self.successes, self.failures, self.waits = Durations(), Durations(), Durations()
        self._last_request = 0.0
        self._of_requests = _by_phase()
        self._of_batches: dict[int, dict[str, _Total]] = defaultdict(_by_phase)

    def count_request(self, seconds: float, has_succeeded: bool) -> None:
        (self.successes if has_succeeded else self.failures).add(seconds)
        self._last_request = time.time()

    def count_batch(self, rows: int, waits: list[float], phases: Phases) -> None:
        """Takes the seconds that each of the batch's requests spent in the queue."""
        self.inferences += rows
        self.executions += 1
        for seconds in waits:
            self.waits.add(seconds)
        for phase, seconds in zip(Phases._fields, phases, strict=True):
            self._of_requests[phase].add(seconds, len(waits))
            self._of_batches[rows][phase].add(seconds)

    def to_json(self) -> dict[str, Any]:
        def total(durations: Durations) -> _Total:
            counts, seconds = durations.read()
            return _Total(counts[-1], seconds)

        def listed(totals: dict[str, _Total]) -> dict[str, Any]:
            return {name: own.to_json() for name, own in totals.items()}

        requests = {"success": total(self.successes), "fail": total(self.failures), "queue": total(self.waits)}
        return {
            "last_inference": round(self._last_request * 1e3),
            "inference_count": self.inferences,
            "execution_count": self.executions,
            "inference_stats": listed(requests | self._of_requests | {"cache_hit": _Total(), "cache_miss": _Total()}),
            "batch_stats": [{"batch_size": rows} | listed(own) for rows, own in sorted(self._of_batches.items())],
        }
