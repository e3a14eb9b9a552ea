"""An in-order queue of requests, with its scratchpad and its sequence numbers."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

from ..compiler.limits import option
from ..core.errors import AlreadyExecuted, Busy, Cancelled, OutOfOrder, TensorwireError
from .engine import Engine
from .job import Answer, Job
from .scratchpad import Scratchpad

DEFAULT_STREAM = "default"
MAX_HELD_ANSWERS = 16
_BACKLOG_SHARE = 8
_BRIEF_SECONDS, _BRIEF_SECONDS_ALONE = 0.005, 0.025
"""The longest job that a caller runs itself; and the longest if no other client has been seen for `_ALONE_SECONDS`."""
_ALONE_SECONDS = 1


class StreamState(NamedTuple):
    """What must be saved of an idle stream."""

    sequence: int | None = None
    held: Mapping[int, Future[Answer]] = MappingProxyType({})
    """The answers that a retry may still ask for, by sequence number."""
    unreported: TensorwireError | None = None
    is_accepted: bool = True
    """Whether `sequence` went to an accepted request, and not to a cancellation or to the report of a failure."""


def answered(answer: Answer) -> Future[Answer]:
    future: Future[Answer] = Future()
    future.set_result(answer)
    return future


def cancelled() -> Cancelled:
    return Cancelled("the request was cancelled before it started")


class Stream:
    def __init__(self, engine: Engine, state: StreamState | None = None) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
        self._queued_bytes = 0
        self._sequence, self._held, self._unreported, self._is_accepted = state or StreamState()
        self._arriving: list[int | None] = []
        self._change: Future[None] | None = None
        self.cancelled_at = -math.inf
        """A request that arrived before this time and is not yet accepted is refused."""
        self.scratchpad = Scratchpad(engine.pool)

    @property
    def scratchpad_bytes(self) -> int:
        return self.scratchpad.needed_bytes

    @property
    def scratchpad_allocations(self) -> int:
        return self.scratchpad.allocations

    @property
    def pending(self) -> int:
        return len(self._jobs)

    @property
    def sequence(self) -> int | None:
        """The last sequence number accepted."""
        return self._sequence

    @property
    def has_failure(self) -> bool:
        return self._unreported is not None

    def state(self) -> StreamState:
        return StreamState(self._sequence, self._held, self._unreported, self._is_accepted)

    def last_pending(self) -> Future[None] | None:
        with self._lock:
            return self._jobs[-1].ended if self._jobs else None

    def last_unawaited(self, *, but_early_answers: bool) -> Future[None] | None:
        """The end of the last request whose failure no answer of its own would report."""
        with self._lock:
            for job in reversed(self._jobs):
                if (not but_early_answers) if job.answers_early else not job.is_awaited:
                    return job.ended
            return None

    def take_failure(self) -> TensorwireError | None:
        """The first failure of a request that nobody waited for. It is reported once."""
        with self._lock:
            failure, self._unreported = self._unreported, None
        if failure is None:
            return None
        return failure._copy(detail=f"an earlier request on this stream failed: {failure.detail}", accepted=False)

    def replay(self, sequence: int | None, unanswered: int | None) -> Future[Answer] | None:
        """The answer to a request that was accepted before; None if this one is new.

        A new request shows that the client has the answers before `unanswered`, or all of them, so those are dropped.
        """
        if sequence is None:
            return None
        if self._sequence is None or sequence > self._sequence:
            first = sequence if unanswered is None else unanswered
            self._held = {number: answer for number, answer in self._held.items() if number >= first}
            return None
        if sequence not in self._held:
            raise AlreadyExecuted(f"sequence number {sequence} is past: this stream has accepted {self._sequence}")
        return self._held[sequence]

    def hold(self, sequence: int | None, answer: Future[Answer], *, is_accepted: bool) -> None:
        if sequence is not None:
            self._held = dict([*self._held.items(), (sequence, answer)][-MAX_HELD_ANSWERS:])
            self._sequence, self._is_accepted = sequence, is_accepted
            self._announce_change()

    def check_follows(self, sequence: int | None) -> None:
        """Raises `OutOfOrder` unless the last request to take a number took this one, and was accepted."""
        if sequence is not None and not (sequence == self._sequence and self._is_accepted):
            raise OutOfOrder(f"request {sequence} is not the last that this stream accepted, so this one did not run")

    @contextmanager
    def arrival(self, sequence: int | None) -> Iterator[None]:
        """Notes that a request is on its way to being accepted, so that those which follow it wait for it."""
        self._arriving.append(sequence)
        self._announce_change()
        try:
            yield
        finally:
            self._arriving.remove(sequence)
            self._announce_change()

    def is_arriving(self, sequence: int) -> bool:
        return sequence in self._arriving

    def next_change(self) -> Future[None]:
        """Done when a request next arrives, is accepted or is refused."""
        with self._lock:
            self._change = self._change or Future()
            return self._change

    def _announce_change(self) -> None:
        with self._lock:
            change, self._change = self._change, None
        if change:
            change.set_result(None)

    def cancel(self, up_to: int | None) -> int:
        """Withdraws the requests that have not started, or those with a sequence number up to this. Counts them."""
        if up_to is None:
            self.cancelled_at = time.monotonic()
        elif self._sequence is None or up_to > self._sequence:  # it may be on its way
            self.hold(up_to, answered(Answer(error=cancelled())), is_accepted=False)
        with self._lock:
            jobs = [job for job in self._jobs if up_to is None or (job.sequence is not None and job.sequence <= up_to)]
        return sum(job.withdraw(cancelled()) for job in reversed(jobs))  # or a later one might start in the gap

    def check_room(self) -> None:
        if len(self._jobs) >= (limit := self._engine.limits.max_queued_requests):
            raise Busy(
                f"this stream has {limit:,} requests queued; {option('max_queued_requests')} raises that", limit=limit
            )

    def backlog(self) -> Future[None] | None:
        """What a new request must wait for, so that a fast client's queued requests do not take all the memory."""
        with self._lock:
            is_heavy = len(self._jobs) > 1 and self._queued_bytes > self._engine.pool.limit // _BACKLOG_SHARE
            return self._jobs[0].ended if is_heavy else None

    def enqueue(self, job: Job, *, may_run_here: bool = False, is_only_request: bool = False) -> bool:
        """Returns True if no thread was woken for the job, and the caller must call `run_here`.

        Waking a thread, and being woken by it, takes as long as a small model does. So the caller runs a brief job
        itself if nobody would have to wait for that: the engine is idle, and the last request was this stream's too.
        """
        with self._lock:
            self._jobs.append(job)
            self._queued_bytes += job.size_bytes
            alone = self._engine.activity.seconds_alone(id(self))
            if len(self._jobs) > 1:
                return False
            if may_run_here and not job.answers_early and alone is not None and len(self._arriving) <= 1:
                longest = _BRIEF_SECONDS_ALONE if is_only_request and alone >= _ALONE_SECONDS else _BRIEF_SECONDS
                if job.expected_seconds < longest:
                    return True
            self._engine.workers.submit(self._drain)
            return False

    def run_here(self) -> None:
        if self._run_next():
            self._engine.workers.submit(self._drain)

    def _drain(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        job = self._jobs[0]
        answer = job.run()
        with self._lock:
            self._jobs.popleft()
            self._queued_bytes -= job.size_bytes
            if not job.is_awaited:
                self._unreported = self._unreported or answer.error
            has_more = bool(self._jobs)
        job.conclude(answer)
        return has_more
