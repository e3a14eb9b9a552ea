"""Named tensors and streams on one engine."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..compiler.cost import check_work
from ..compiler.limits import check_limit, option
from ..core.errors import (
    Busy,
    GroupFailed,
    InvalidArguments,
    OutOfMemory,
    SessionNotFound,
    StreamNotFound,
    TensorNotFound,
    Unavailable,
    brief,
)
from ..core.memory import MemoryDesc
from ..primitives.contract.operation import Operation
from ..wire.request import Request, check_name
from .admission import Admission, AdmissionOptions
from .binder import Binder, StateInUse, TakesLong
from .cache import Build
from .calls import BoundCall
from .engine import Engine
from .group import Group, Seat, Transport
from .job import Answer, Job
from .message_buffers import MessageBuffers
from .pins import Pin
from .pool import Account, Block, Budget
from .session_builds import SessionBuilds
from .stream import DEFAULT_STREAM, Stream, StreamState, answered
from .submission import Submission
from .tensor import Tensor
from .transfers import Upload
from .waits import Waits
from .work import Work

_AT_ONCE = answered(Answer())
"""A blocker that makes the caller try again without waiting."""


class Session:
    """Safe for any number of threads. Only `run` and `free` wait."""

    def __init__(self, engine: Engine, shared: Budget | None = None) -> None:
        """`shared` is the memory budget of the session's token, which is also charged for its builds and pins."""
        self.engine = engine
        self.group: Group | None = None
        self._lock = threading.Lock()
        self._budget = Budget(engine.limits.session_memory_limit, option("session_memory_limit"))
        self._account = Account((self._budget, shared) if shared else (self._budget,))
        token = shared or self._budget
        self._tensors: dict[str, Tensor] = {}
        self._streams = {DEFAULT_STREAM: Stream(engine)}
        self._deleted: list[Future[None]] = []
        """When each deleted stream's work ends. Until then it holds a thread and a queue, and so counts as a stream."""
        self._builds = SessionBuilds(engine, self._account, token)
        self._binder = Binder(engine.launch_budget.share_of(token))
        self._running: set[Future[None]] = set()
        self._turns = threading.Semaphore(engine.limits.max_running_requests)
        self._waits = Waits()
        self._is_sealed = False
        # Checking a request may take seconds, so it runs outside the lock. Other callers get a future to wait for.
        self._is_checking = False
        self._checked: Future[None] | None = None
        self.finished_at = time.monotonic()
        """When the last request ended."""

    @property
    def used_bytes(self) -> int:
        return self._budget.used_bytes

    @property
    def pending(self) -> int:
        return len(self._running)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensors(self) -> dict[str, MemoryDesc]:
        with self._lock:
            return {name: tensor.desc for name, tensor in self._tensors.items()}

    def values(self) -> dict[str, Tensor]:
        """The values as of now, which later requests will not change."""
        with self._lock:
            self._binder.states.release_all()
            return dict(self._tensors)

    def desc(self, name: str) -> MemoryDesc:
        if tensor := self._tensors.get(name):
            return tensor.desc
        raise TensorNotFound(f"there is no tensor {brief(name)}")

    def try_free(self, name: str) -> Future[None] | None:
        """Drops the name, or returns what to wait for before trying again."""
        with self._lock:
            self._check_open()
            if self._is_checking:
                return self._end_of_check()
            self.desc(name)
            self._binder.states.release(self._binder.states.holding_any([name]))
            del self._tensors[name]
            return None

    def free(self, name: str) -> None:
        while blocker := self.try_free(name):
            blocker.result()

    def streams(self) -> dict[str, Stream]:
        return dict(self._streams)

    def stream(self, name: str) -> Stream:
        if stream := self._streams.get(name):
            return stream
        raise StreamNotFound(f"there is no stream {brief(name)}")

    def create_stream(self, name: str) -> Stream:
        """Returns the existing stream, if there is one."""
        with self._lock:
            self._check_open()
            if check_name(name) not in self._streams:
                count, limit = len(self._streams) + 1, self.engine.limits.max_streams
                check_limit("the number of streams", count, limit, "max_streams")
                self._deleted = [end for end in self._deleted if not end.done()]
                if count + len(self._deleted) > limit:
                    raise Busy("there is no room for a stream until deleted ones have finished their work", limit=limit)
                self._streams[name] = Stream(self.engine)
            return self._streams[name]

    def delete_stream(self, name: str) -> None:
        """Requests that the stream has accepted still run."""
        if name == DEFAULT_STREAM:
            raise InvalidArguments("the default stream cannot be deleted")
        with self._lock:
            self._check_open()
            if end := self.stream(name).last_pending():
                self._deleted.append(end)
            del self._streams[name]

    def join(self, seat: Seat, connect: Callable[[Group], Transport]) -> Group:
        """Takes a place in a new group, and leaves any other."""
        pool, budgets = self.engine.pool, self._account.budgets
        with self._lock:
            self._check_open()
            self.leave()
            buffers = MessageBuffers(self.engine.device.pinned_memory, lambda size: pool.reserved(size, *budgets))
            self.group = Group(self.engine, buffers, seat, connect)
            return self.group

    def leave(self) -> None:
        """Fails the collectives that have been accepted, here and on the other members."""
        group, self.group = self.group, None
        if group:
            group.fail("the session has left its group")

    def build_pinned(self, pin: Pin, operation: Operation | None = None) -> tuple[Build, bool]:
        """`Engine.build_pinned`, in this session's turn and at its token's expense."""
        return self._builds.build_pinned(pin, operation)

    def check_room_to_build(self, operation: Operation) -> None:
        self.engine.check_room_to_build(operation, self._account)

    def pinned(self) -> dict[str, Pin]:
        return self._builds.pins.all()

    def pin(self, pin: Pin, *, evict: bool = False) -> None:
        """Keeps the id valid in this session. If it has too many, `evict` unpins the least recently used."""
        with self._lock:
            self._check_open()
            self._builds.pins.add(pin, evict=evict)

    def unpin(self, id: str) -> None:
        """Requests that have been accepted hold their primitives, and still run."""
        with self._lock:
            self._check_open()
            self._builds.pins.remove(id)

    def calls(self) -> dict[str, dict[str, str]]:
        return {name: call.args for name, call in self._binder.calls.all().items()}

    def check_room(self, size: int) -> None:
        self.engine.pool.check_room(size, self._account)

    def upload(self, desc: MemoryDesc) -> Upload:
        """A fresh tensor to fill. It gets its name from the request that it is an input of."""
        self._check_open()
        return Upload(self.engine, self._account, desc)

    def replay(self, stream: str, sequence: int | None, unanswered: int | None = None) -> Future[Answer] | None:
        """Lets a caller learn that a request is a retry before it receives the request's tensors."""
        with self._lock:
            self._check_open()
            return self.stream(stream).replay(sequence, unanswered)

    def any_running(self) -> Future[None] | None:
        """The end of a request, which may free memory."""
        return next((ended for ended in list(self._running) if not ended.done()), None)

    def cancel(self, stream: str, up_to: int | None = None) -> int:
        """Withdraws the stream's requests that have not started, and counts them."""
        with self._lock:
            self._check_open()
            count = self.stream(stream).cancel(up_to)
        self._waits.wake_all()
        return count

    def try_accept(self, submission: Submission) -> Future[Any] | None:
        """Accepts the request, or refuses it and changes nothing, or returns what to wait for before trying again.

        A quick submission that is known to be brief may also have run by the time that this returns.
        """
        with self._lock:
            self._check_open()
            if self._is_checking:
                return self._end_of_check()
            stream = Stream(self.engine) if submission.stream is None else self.stream(submission.stream)
            submission.answer = stream.replay(submission.sequence, submission.unanswered)
            self._is_checking = True
        try:
            if submission.answer is None and (blocker := self._accept(submission, stream)):
                return self._waits.until(blocker)
            submission.uploads.clear()
            return None
        finally:
            with self._lock:
                self._is_checking, checked, self._checked = False, self._checked, None
            if checked:
                checked.set_result(None)
            if submission.runs_here:
                stream.run_here()

    def run(self, request: Request, uploads: Sequence[Upload] = (), stream: str | None = DEFAULT_STREAM) -> Answer:
        """Accepts a request and waits for its answer."""
        submission = Submission(request, list(uploads), stream)
        while blocker := self.try_accept(submission):
            blocker.result()
        assert submission.answer
        return submission.answer.result().checked()

    def seal(self) -> None:
        """From now on nothing changes but by the requests that were accepted, so that the session can be saved."""
        with self._lock:
            self._is_sealed = True
        self._waits.wake_all()

    def resume(
        self,
        tensors: Mapping[str, Tensor],
        streams: Mapping[str, StreamState],
        pins: Iterable[Pin],
        calls: Mapping[str, Mapping[str, str]],
    ) -> None:
        """Fills a new session from a saved one."""
        with self._lock:
            self._tensors.update(tensors)
            self._streams.update((name, Stream(self.engine, state)) for name, state in streams.items())
            for pin in pins:
                self._builds.pins.restore(pin)
            for name, args in calls.items():
                self._binder.calls.add(name, BoundCall(args))

    def close(self) -> None:
        """Frees everything, as soon as the requests and downloads that are under way let go of it."""
        with self._lock:
            self.engine.pool.close(self._account)
            self._tensors, self._streams = {}, {}  # a check under way still reads the old ones
            self._builds.pins.clear()
            self._binder.clear()
            self.leave()
        self._waits.wake_all()

    def _check_open(self) -> None:
        self.engine.check_running()
        if self._is_sealed:
            raise Unavailable("the server is stopping")
        if self._account.closed:
            raise SessionNotFound("the session was closed")

    def _end_of_check(self) -> Future[None]:
        self._checked = self._checked or Future()
        return self._checked

    def _accept(self, submission: Submission, stream: Stream) -> Future[Any] | None:
        request = submission.request
        submission.check_wanted(stream)
        stream.check_follows(submission.after)
        # An awaited request reports the failure of any earlier `"wait": false` request, so those must end first.
        if request.wait and (earlier := stream.last_unawaited(but_early_answers=request.wait == "fetch")):
            return earlier
        if stream.has_failure and self._report_failure(submission, stream):
            return None
        self._builds.find_pinned(submission)
        if unfinished := submission.unfinished_build():
            return unfinished
        stream.check_room()
        if earlier := stream.backlog():
            return earlier

        running = self.any_running()
        try:
            return self._admit(submission, stream)
        except OutOfMemory:
            if running:
                return running
            raise
        except Busy:
            # A build found too many of the token's launches in use. Waiting helps unless they are this request's own.
            self._builds.drop_failed(submission)
            if running:
                return running
            raise

    def _admit(self, submission: Submission, stream: Stream) -> Future[Any] | None:
        request, uploads = submission.request, [upload.tensor for upload in submission.uploads]
        start_build, pending = partial(self._builds.start, submission), stream.last_pending()
        options = AdmissionOptions(submission.adapt, submission.is_quick, may_wait=bool(pending))
        try:
            admission = Admission.of(request, uploads, self._tensors, self._binder, start_build, options)
        except TakesLong:
            submission.is_quick = False
            return _AT_ONCE
        except StateInUse:
            return pending
        self._check_count(admission.written, request.free)
        if admission.unfinished_build():
            return submission.unfinished_build() or _AT_ONCE
        work = admission.finish(self.engine.pool, self._take, self._check_work)
        work.group = self._group_for(work, submission)
        work.scratchpad = stream.scratchpad.blocks_for(work, self._take)
        return None if self._commit(submission, stream, admission, work) else _AT_ONCE

    def _group_for(self, work: Work, submission: Submission) -> Group | None:
        if not any(step.primitive.has_collectives for step in work.steps):
            return None
        if submission.stream != DEFAULT_STREAM:
            raise InvalidArguments("collectives run only on a session's default stream, which keeps them in order")
        if not (group := self.group):
            raise GroupFailed("the request has collectives, but the session is in no group")
        group.check()
        return group

    def _report_failure(self, submission: Submission, stream: Stream) -> bool:
        with self._lock:
            self._check_open()
            if not (failure := stream.take_failure()):
                return False
            if submission.sequence is None:
                raise failure._copy()  # to raise a local would tie it, this frame and the uploads in a cycle
            submission.answer = answered(Answer(error=failure))
            stream.hold(submission.sequence, submission.answer, is_accepted=False)
            return True

    def _check_count(self, written: Mapping[str, Tensor], freed: Sequence[str]) -> None:
        limit = self.engine.limits.max_tensors
        if len(self._tensors) + len(written) > limit:
            growth = sum(name not in self._tensors for name in written) - len(set(freed))
            if growth > 0:
                check_limit("the number of the session's tensors", len(self._tensors) + growth, limit, "max_tensors")

    def _commit(self, submission: Submission, stream: Stream, admission: Admission, work: Work) -> bool:
        """Returns False if the request must be checked again, since a state that it updates was released meanwhile."""
        request = submission.request
        with self._lock, ExitStack() as locks:
            self._check_open()
            submission.check_wanted(stream)
            # It may have been cancelled during its check.
            submission.answer = stream.replay(submission.sequence, submission.unanswered)
            if submission.answer:
                return True
            stream.check_follows(submission.after)
            for state in work.states:
                locks.enter_context(state.lock)
            if not admission.binding.commit():
                return False
            job = submission.job = Job(self.engine, work, submission.job_options(self._turns))
            self._tensors.update(admission.written)
            for name in request.free:
                self._tensors.pop(name, None)
            submission.answer = job.answer if request.wait else answered(Answer())
            stream.hold(submission.sequence, submission.answer, is_accepted=True)
            self._running.add(job.ended)
            job.ended.add_done_callback(self._finished)
            may_run_here = submission.is_quick and request.wait and submission.stream and submission.after is None
            submission.runs_here = stream.enqueue(
                job, may_run_here=bool(may_run_here), is_only_request=submission.is_only_request
            )
            return True

    def _finished(self, ended: Future[None]) -> None:
        self.finished_at = time.monotonic()
        self._running.discard(ended)

    def _check_work(self, work: int) -> None:
        check_work("the request", work, self.engine.limits, self.engine.device)

    def _take(self, size: int) -> Block:
        return self.engine.pool.take(size, self._account)
