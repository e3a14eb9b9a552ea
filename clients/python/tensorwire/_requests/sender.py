"""Sends batches in order, so that each runs at most once, and applies their answers to the client's state.

A stream may have several batches in flight, each on a connection of its own. Each names the one before it, and the
server accepts it only after that one. Answers are read oldest first, and only the oldest batch is ever sent again. So
when the server refuses a batch, none of the later ones has run, and they go back to the queue.
"""

from __future__ import annotations

import secrets
import threading
from collections import deque
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from tensorwire_engine.core.errors import (
    AlreadyExecuted,
    Busy,
    CallNotFound,
    Cancelled,
    DeadlineExceeded,
    OutOfMemory,
    OutOfOrder,
    PrimitiveNotFound,
    TensorInvalid,
    TensorNotFound,
    TensorwireError,
    Unavailable,
)
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.wire.framing import AFTER_HEADER, SEQUENCE_HEADER, UNANSWERED_HEADER

from .._transport.effects import Call, Holding, Start, Steps
from .._transport.retry import Endpoint
from .batch import Batch, Slot, StreamState
from .pins import Pins

_SEQUENCE_STEP = 2**24
_MOST_ATTEMPTS_TO_RESTORE = 16
_MOST_FLIGHTS = 8
_MOST_BYTES_IN_FLIGHT = 2**28
"""Of uploads, which are kept for a retry. Two batches may be in flight whatever their size."""


class Sender:
    """An interruption leaves a batch queued with its sequence number, for the next delivery to finish."""

    def __init__(
        self, endpoint: Endpoint, path: str, pins: Pins, lock: threading.Lock, garbage_json_bytes: int
    ) -> None:
        self.garbage: deque[Slot] = deque()
        """Dropped tensors. Finalizers append here, on any thread and at any moment, so they take no lock."""
        self.profiles: dict[object, list[dict[str, Any]]] = {}
        """While there are any, requests ask for timings, and each of these lists gets them."""
        self._unseen_failures: list[Batch] = []
        """The batches with a label that have failed, and whose failure has not been raised."""
        self._program_caches: WeakSet[LRU[Any, Any]] = WeakSet()
        """The programs in these hold constants on the server, so the caches shrink when the server is out of memory."""
        self._strays: deque[str] = deque()
        """Names to free that the server may not have."""
        self._endpoint = endpoint
        self._path = path
        self._pins = pins
        self._lock = lock
        self._garbage_json_bytes = garbage_json_bytes
        # Two clients on one stream must never send one number, or the second would get the answer of the first.
        self._own_remainder = secrets.randbelow(_SEQUENCE_STEP)

    def watch(self, program_cache: LRU[Any, Any]) -> None:
        with self._lock:
            self._program_caches.add(program_cache)

    def deliver(self, batch: Batch, *, wait: bool = True) -> Steps[None]:
        """Sends the batch, after the batches that it depends on. Raises only if the server gives no answer."""
        due = [batch]
        while due:
            with self._lock:
                due[-1].is_sealed = True
                earlier = [other for other in due[-1].after if not other.is_done]
            if earlier:
                due += earlier
            else:
                ready = due.pop()
                yield Holding(ready.stream.lock, self._send(ready, wait or ready.is_awaited))

    def post(self, batch: Batch, *, wait: bool) -> Steps[None]:
        """Sends the batch, and leaves its answer for `deliver` or a later `post` to read. Needs a blocking driver.

        It waits only for room among the batches in flight, and for unsent batches that must go first.
        """
        while blocker := (yield Holding(batch.stream.lock, self._start(batch, wait or batch.is_awaited))):
            yield from self.deliver(blocker, wait=False)

    def discard(self, batch: Batch) -> Steps[None]:
        """Waits for a batch whose results nobody wants, and forgets a failure of its own ops."""
        yield from self.deliver(batch)
        with self._lock:
            if (failure := batch.failure) and failure.accepted and batch.stream.failure is failure:
                batch.stream.failure = None

    def report(self, batch: Batch) -> None:
        """Raises the batch's failure. Unless it has a label, an earlier failure on its stream comes first."""
        if batch.stream.failure and not batch.label:
            self.report_stream(batch.stream)
        if error := batch.failure:
            with self._lock, suppress(ValueError):
                self._unseen_failures.remove(batch)
            raise error._copy()

    def report_unseen(self) -> None:
        """Raises the oldest failure of a batch with a label that no caller has seen. Later ones become its notes."""
        if not self._unseen_failures:
            return
        with self._lock:
            failures, self._unseen_failures = [batch.failure for batch in self._unseen_failures if batch.failure], []
        if failures:
            error = failures[0]._copy()
            for later in failures[1:]:
                error.add_note(later.detail)
            raise error

    def report_stream(self, stream: StreamState) -> None:
        with self._lock:
            failure, stream.failure = stream.failure, None
        if failure:
            raise failure._copy()

    def withdraw_upload(self, batch: Batch, *, is_named: bool) -> None:
        """Stops using a borrowed array whose upload has no answer yet. The batch stays, empty, to keep the order."""
        with self._lock:
            if not batch.is_done:
                unwanted = batch.dropped + [upload.slot for upload in batch.uploads if not is_named]
                self._strays.extend(slot.name for slot in unwanted)
                batch.uploads, batch.dropped, batch.call = [], [], None
                batch.uploaded.error = TensorInvalid("the upload of this tensor was interrupted")

    def cancel(self, stream: StreamState) -> Steps[None]:
        """Drops the ops and fetches of unsent batches, and asks the server to cancel those that were sent."""
        with self._lock:
            batch = stream.last
            while batch and not batch.is_done:
                batch.is_cancelled = batch.is_sealed = True
                if batch.call is None:
                    self._drop_if_doomed(batch)
                batch = next((earlier for earlier in batch.after if earlier.stream is stream), None)
            up_to = {SEQUENCE_HEADER: str(stream.sequence)}  # so that a delayed copy of this call harms no later work
        yield from self._endpoint.exchange(Call("POST", f"{stream.path}/cancel", up_to))

    def sweep(self, endpoint: Endpoint) -> Steps[bool]:
        """Frees dropped tensors and pins now, outside any stream. Says whether there were any tensors."""
        yield from self._pins.unpin_dropped(endpoint)
        with self._lock:
            self._strays.extend(slot.name for slot in self._take_garbage(None))
        has_freed = False
        while name := self._next_stray():
            try:
                with suppress(TensorNotFound):
                    yield from endpoint.ask("DELETE", f"{self._path}/tensors/{name}")
            except BaseException:
                self._strays.append(name)
                raise
            has_freed = True
        return has_freed

    def _start(self, batch: Batch, wait: bool) -> Steps[Batch | None]:
        """Puts the batch in flight, or gives a batch whose answer must be read first."""
        with self._lock:
            batch.is_sealed = True
            if batch.is_done or batch.flight:
                return None
            flying = batch.stream.unanswered()
            earlier = [other for other in batch.after if not (other.is_done or other in flying)]
        if flying and not _may_follow(flying, batch):
            return flying[0]
        if earlier:
            return earlier[0]
        if call := self._prepare(batch, wait):
            if flying:
                order = {AFTER_HEADER: str(flying[-1].sequence), UNANSWERED_HEADER: str(flying[0].sequence)}
                call = call._replace(headers={**call.headers, **order})
            try:
                batch.flight = yield Start(call)
            except Unavailable:
                return batch
        return None

    def _send(self, batch: Batch, wait: bool) -> Steps[None]:
        while call := self._prepare(batch, wait):
            flight, batch.flight = batch.flight, None
            try:
                reply = yield from self._endpoint.exchange(call, is_replayed=True, flight=flight)
            except OutOfOrder:  # the batches before it have been answered since, so it now goes without a condition
                if not flight:
                    raise
                batch.attempts -= 1
            except (Busy, Unavailable):
                raise
            except TensorwireError as error:
                if not (yield from self._can_try_again(batch, error, wait)):
                    self._settle_failure(batch, error)
                # Its uploads follow, and must not keep the caller waiting for the queue that it has given up on.
                wait = wait and not isinstance(error, Cancelled | DeadlineExceeded)
            else:
                with self._lock:
                    batch.arrays[:], batch.stream.may_be_running = reply.arrays, batch.may_answer_early
                    self._settle(batch)
                if timings := reply.fields.get("profile"):
                    stream = {"stream": batch.stream.path.rpartition("/")[2]}
                    for profile in list(self.profiles.values()):
                        profile += [timing | stream for timing in timings]

    def _prepare(self, batch: Batch, wait: bool) -> Call | None:
        with self._lock:
            if batch.call is None and not batch.is_done:
                self._drop_if_doomed(batch)
                if not batch.is_done:
                    stream = batch.stream
                    stream.sequence = (stream.sequence // _SEQUENCE_STEP + 1) * _SEQUENCE_STEP + self._own_remainder
                    stream.numbered = [*stream.unanswered(), batch]
                    batch.frees = [slot for slot in batch.frees if slot.exists]
                    batch.sequence, batch.dropped, batch.attempts = stream.sequence, self._take_garbage(batch), 0
                    batch.call = batch.encode(wait, profile=bool(self.profiles))
            return None if batch.is_done else batch.call

    def _drop_if_doomed(self, batch: Batch) -> None:
        if batch.is_cancelled and (batch.ops or batch.fetches):
            batch.computed.error = batch.failure = Cancelled("the stream was cancelled before this work was sent")
            batch.drop_computation()
        # A name whose new value was refused may still hold an old one, which no op may read in its place.
        for outcome in batch.needs:
            if outcome.error:
                return self._drop_computation(batch, self._note_failure(batch, outcome.error))
        return None

    def _can_try_again(self, batch: Batch, error: TensorwireError, wait: bool) -> Steps[bool]:
        """Tries to remove the cause of a refusal, and says whether to send the batch again."""
        if isinstance(error, AlreadyExecuted) and batch.attempts == 1:
            self._unsend(batch)
            batch.stream.catch_up((yield from self._endpoint.ask("GET", batch.stream.path)))
            return True
        if isinstance(error, OutOfMemory) and not error.accepted:  # a request frees only after it has allocated
            self._unsend(batch)
            if (yield from self.sweep(self._endpoint)):
                return True
            with self._lock:
                caches = list(self._program_caches)
            for cache in caches:
                cache.shrink_to(1)
            return (yield from self.sweep(self._endpoint))
        if isinstance(error, PrimitiveNotFound) and batch.pins and batch.attempts < _MOST_ATTEMPTS_TO_RESTORE:
            try:
                yield from self._pins.restore(list(batch.pins))
            except (Busy, Unavailable):
                raise
            except TensorwireError:
                return False
            return True  # under the same sequence number, since an earlier attempt may still be on its way
        if isinstance(error, CallNotFound) and batch.attempts < _MOST_ATTEMPTS_TO_RESTORE:
            with self._lock:
                for op in batch.ops:
                    if op.binding:
                        op.binding.is_sent = False
                batch.call = batch.encode(wait or batch.is_awaited, profile=bool(self.profiles))
            return True
        return False

    def _unsend(self, batch: Batch) -> None:
        with self._lock:
            self._take_back(batch.stream.unanswered())

    def _take_back(self, batches: list[Batch]) -> None:
        """Returns to the queue batches that the server has not accepted, and never will."""
        for batch in batches:
            flight, dropped = batch.flight, batch.dropped
            batch.flight, batch.dropped, batch.call = None, [], None
            self.garbage.extend(dropped)
            if flight:
                flight.abandon()

    def _note_failure(self, batch: Batch, error: TensorwireError) -> TensorwireError:
        """Records the error for the caller who is to see it, and returns it as that caller will."""
        if not batch.label:
            batch.failure = error._copy()
            batch.stream.failure = batch.stream.failure or batch.failure
            return batch.failure
        if not (batch.failure or (batch.is_cancelled and isinstance(error, Cancelled))):
            self._unseen_failures.append(batch)
        label = batch.label
        batch.failure = error._copy(
            detail=label(error.detail) if callable(label) else f"{label} failed: {error.detail}"
        )
        return batch.failure

    def _settle_failure(self, batch: Batch, error: TensorwireError) -> None:
        with self._lock:
            is_first_failure, error = batch.failure is None, self._note_failure(batch, error)
            if error.accepted:
                is_only_a_fetch = isinstance(error, TensorInvalid) and error.op is None
                batch.computed.error = None if is_only_a_fetch else error
                return self._settle(batch)
            dropped, batch.dropped, batch.call = batch.dropped, [], None
            if not isinstance(error, AlreadyExecuted):  # which leaves open whether it ran, and so whether they did
                self._take_back(batch.stream.unanswered())
            if isinstance(error, TensorNotFound | AlreadyExecuted):  # freeing a missing one would fail each request
                self._strays.extend(slot.name for slot in dropped if slot.exists)
                dropped = [slot for slot in dropped if not slot.exists]
            self.garbage.extend(dropped)
            is_borrowed = any(not (upload.is_temporary or isinstance(upload.source, bytes)) for upload in batch.uploads)
            if is_first_failure and not is_borrowed and not isinstance(error, AlreadyExecuted):
                return self._drop_computation(batch, error)
            batch.uploaded.error = batch.computed.error = error
            return batch.release()

    def _drop_computation(self, batch: Batch, error: TensorwireError) -> None:
        """Leaves the uploads to be sent on their own: the fault is seldom theirs, and they may be the only copy."""
        batch.computed.error = error
        batch.drop_computation()
        if not batch.uploads:
            batch.release()

    def _settle(self, batch: Batch) -> None:
        for slot in batch.written():
            slot.exists = True
        for slot in batch.frees:
            slot.exists = False
        batch.release()

    def _take_garbage(self, batch: Batch | None) -> list[Slot]:
        """The dropped tensors that exist, and that nothing after `batch` needs."""
        if not self.garbage:
            return []
        written = set().union(*map(Batch.written, batch.stream.numbered)) if batch else set()
        taken, room = [], self._garbage_json_bytes
        for _ in range(len(self.garbage)):
            slot = self.garbage.popleft()
            if room < len(slot.name) + 3 or slot.is_needed_after(batch):
                self.garbage.append(slot)
            elif slot.exists or slot in written:
                taken.append(slot)
                room -= len(slot.name) + 3
        return taken

    def _next_stray(self) -> str | None:
        with self._lock:
            return self._strays.popleft() if self._strays else None


def _may_follow(flying: list[Batch], batch: Batch) -> bool:
    """Whether the batch may join those in flight. An answer that has arrived is read first, to report failures soon."""
    flights = [own.flight for own in flying if own.flight]
    if len(flights) < len(flying) or len(flights) >= _MOST_FLIGHTS:
        return False
    if batch.stream.deadline_seconds:  # waiting behind this client's own steps would use it up
        return False
    is_heavy = len(flying) > 1 and sum([own.tensor_bytes for own in (*flying, batch)]) > _MOST_BYTES_IN_FLIGHT
    return not (is_heavy or flights[0].has_landed())
