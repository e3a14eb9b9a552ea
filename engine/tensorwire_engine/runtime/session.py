"""Named tensors and streams on one engine."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..compiler.cost import check_work
from ..compiler.limits import check_limit, option
from ..core.errors import (
    Busy,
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
from .admission import Adapter, Draft
from .cache import Build
from .engine import Engine
from .job import Answer, Job, Terms, Work, too_late
from .pool import Account, Block, Budget
from .stream import Standing, Stream, answered, cancelled
from .tensor import Tensor
from .transfers import Upload

DEFAULT_STREAM = "default"


@dataclass
class Submission:
    """A request on its way to being accepted."""

    request: Request
    uploads: list[Upload] = field(default_factory=list)
    """One for each of the request's inputs, filled. Emptied on acceptance."""
    stream: str | None = DEFAULT_STREAM
    """None runs it beside the session's streams, as a tensor's own routes do."""
    sequence: int | None = None
    adapt: Adapter | None = None
    deadline: float = math.inf
    """By which it must start, on the monotonic clock."""
    arrived_at: float = field(default_factory=time.monotonic)
    job: Job | None = None
    answer: Future[Answer] | None = None
    """Set on acceptance. With `"wait": false` it is done at once."""
    builds: dict[str, Build] = field(default_factory=dict)
    """Holds the request's primitives between attempts, whatever the cache evicts."""
    has_missed: bool = False

    def unfinished_build(self) -> Build | None:
        """The one that was queued last, so that a request with thousands comes back only a few times."""
        return next((build for build in reversed(self.builds.values()) if not build.done()), None)


class Session:
    """Safe for any number of threads. Only `run` and `free` wait."""

    def __init__(self, engine: Engine, shared: Budget | None = None) -> None:
        """`shared` bounds this session's memory together with that of others."""
        self.engine = engine
        self._lock = threading.Lock()
        self._budget = Budget(engine.limits.session_memory_limit, option("session_memory_limit"))
        self._account = Account((self._budget, shared) if shared else (self._budget,))
        self._tensors: dict[str, Tensor] = {}
        self._streams = {DEFAULT_STREAM: Stream(engine)}
        self._deleted: list[Future[None]] = []
        """The ends of deleted streams' work. Until then each holds a thread and a queue, and so counts as a stream."""
        self._pinned: dict[str, Build] = {}
        self._running: set[Future[None]] = set()
        self._turns = threading.Semaphore(engine.limits.max_running_requests)
        self._waiting: set[Future[None]] = set()
        self._is_sealed = False
        # To check a request may take seconds, so it is not done under the lock: others are told to come back.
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
        return {name: tensor.desc for name, tensor in self.values().items()}

    def values(self) -> dict[str, Tensor]:
        with self._lock:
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
            del self._tensors[name]
            return None

    def free(self, name: str) -> None:
        while obstacle := self.try_free(name):
            obstacle.result()

    def streams(self) -> dict[str, Stream]:
        return dict(self._streams)

    def stream(self, name: str) -> Stream:
        if stream := self._streams.get(name):
            return stream
        raise StreamNotFound(f"there is no stream {brief(name)}")

    def create_stream(self, name: str) -> Stream:
        """Finds it, if it exists."""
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
        """What it has accepted still runs."""
        if name == DEFAULT_STREAM:
            raise InvalidArguments("the default stream cannot be deleted")
        with self._lock:
            self._check_open()
            if end := self.stream(name).last_pending():
                self._deleted.append(end)
            del self._streams[name]

    def build(self, operation: Operation) -> tuple[Build, bool]:
        """As the engine does, in this session's turn."""
        return self.engine.build(operation, self._account)

    def check_room_to_build(self, operation: Operation) -> None:
        self.engine.check_room_to_build(operation, self._account)

    def pinned(self) -> dict[str, Build]:
        return dict(self._pinned)

    def pin(self, id: str, build: Build) -> None:
        """Keeps a built primitive's id good in this session, whatever the cache evicts."""
        with self._lock:
            self._check_open()
            count = len(self._pinned) + (id not in self._pinned)
            limit = self.engine.limits.max_primitives
            check_limit("the number of the session's primitives", count, limit, "max_primitives")
            self._pinned[id] = build

    def check_room(self, size: int) -> None:
        self.engine.pool.check_room(size, self._account)

    def upload(self, desc: MemoryDesc) -> Upload:
        """A fresh tensor to fill. It gets its name from the request that it is an input of."""
        self._check_open()
        return Upload(self.engine, self._account, desc)

    def replay(self, stream: str, sequence: int | None) -> Future[Answer] | None:
        """Lets a caller learn that a request is a retry before it receives the request's tensors."""
        with self._lock:
            self._check_open()
            return self.stream(stream).replay(sequence)

    def any_running(self) -> Future[None] | None:
        """The end of a request, which may free memory."""
        return next((ended for ended in list(self._running) if not ended.done()), None)

    def cancel(self, stream: str, up_to: int | None = None) -> int:
        """As the stream's own does."""
        with self._lock:
            self._check_open()
            count = self.stream(stream).cancel(up_to)
        self._wake_all()
        return count

    def try_accept(self, submission: Submission) -> Future[Any] | None:
        """Accepts the request, or refuses it and changes nothing, or returns what to wait for before trying again."""
        with self._lock:
            self._check_open()
            if self._is_checking:
                return self._end_of_check()
            stream = Stream(self.engine) if submission.stream is None else self.stream(submission.stream)
            submission.answer = stream.replay(submission.sequence)
            self._is_checking = True
        try:
            if submission.answer is None and (obstacle := self._accept(submission, stream)):
                return self._until(obstacle)
            submission.uploads.clear()
            return None
        finally:
            with self._lock:
                self._is_checking, checked, self._checked = False, self._checked, None
            if checked:
                checked.set_result(None)

    def run(self, request: Request, uploads: Sequence[Upload] = (), stream: str | None = DEFAULT_STREAM) -> Answer:
        """Accepts a request and waits for its answer."""
        submission = Submission(request, list(uploads), stream)
        while obstacle := self.try_accept(submission):
            obstacle.result()
        assert submission.answer
        return submission.answer.result().checked()

    def seal(self) -> None:
        """From now on nothing changes but by the requests that were accepted, so that the session can be saved."""
        with self._lock:
            self._is_sealed = True
        self._wake_all()

    def resume(self, tensors: Mapping[str, Tensor], streams: Mapping[str, Standing], pins: Mapping[str, Build]) -> None:
        """Takes over what a saved session had."""
        with self._lock:
            self._tensors.update(tensors)
            self._streams.update((name, Stream(self.engine, standing)) for name, standing in streams.items())
            self._pinned.update(pins)

    def close(self) -> None:
        """Frees everything, as soon as the requests and downloads that are under way let go of it."""
        with self._lock:
            self.engine.pool.close(self._account)
            self._tensors, self._streams, self._pinned = {}, {}, {}  # a check under way still reads the old ones
        self._wake_all()

    def _check_open(self) -> None:
        self.engine.check_running()
        if self._is_sealed:
            raise Unavailable("the server is stopping")
        if self._account.closed:
            raise SessionNotFound("the session was closed")

    def _end_of_check(self) -> Future[None]:
        self._checked = self._checked or Future()
        return self._checked

    def _until(self, obstacle: Future[Any]) -> Future[None]:
        """Done when the obstacle is, or when something has happened that may make the wait pointless."""
        wait: Future[None] = Future()
        self._waiting.add(wait)
        obstacle.add_done_callback(lambda _: self._wake(wait))
        return wait

    def _wake(self, wait: Future[None]) -> None:
        with suppress(KeyError):  # of several threads, only one removes it
            self._waiting.remove(wait)
            wait.set_result(None)

    def _wake_all(self) -> None:
        for wait in list(self._waiting):
            self._wake(wait)

    def _accept(self, submission: Submission, stream: Stream) -> Future[Any] | None:
        request = submission.request
        _check_wanted(submission, stream)
        # A request that will be waited for learns first how those before it that were not have ended.
        if request.wait and (earlier := stream.last_pending(unawaited_only=True)):
            return earlier
        if stream.has_failure and self._report_failure(submission, stream):
            return None
        if unfinished := submission.unfinished_build():
            return unfinished
        stream.check_room()
        if earlier := stream.backlog():
            return earlier

        uploads = [upload.tensor for upload in submission.uploads]
        draft = Draft(request, uploads, self._tensors, partial(self._start_build, submission), submission.adapt)
        self._check_count(draft.written, request.free)
        if draft.unfinished_build():
            return submission.unfinished_build() or answered(Answer())
        running = self.any_running()
        try:
            work = draft.finish(self._take, self._check_work)
            self._find_scratchpad(work, stream)
        except OutOfMemory:
            if running:
                return running
            raise
        self._commit(submission, stream, draft.written, work)
        return None

    def _report_failure(self, submission: Submission, stream: Stream) -> bool:
        with self._lock:
            self._check_open()
            if not (failure := stream.take_failure()):
                return False
            if submission.sequence is None:
                raise failure._copy()  # to raise a local would tie it, this frame and the uploads in a cycle
            submission.answer = answered(Answer(error=failure))
            stream.hold(submission.sequence, submission.answer)
            return True

    def _check_count(self, written: Mapping[str, Tensor], freed: Sequence[str]) -> None:
        limit = self.engine.limits.max_tensors
        if len(self._tensors) + len(written) > limit:
            growth = sum(name not in self._tensors for name in written) - len(set(freed))
            if growth > 0:
                check_limit("the number of the session's tensors", len(self._tensors) + growth, limit, "max_tensors")

    def _commit(self, submission: Submission, stream: Stream, written: Mapping[str, Tensor], work: Work) -> None:
        request = submission.request
        with self._lock:
            self._check_open()
            _check_wanted(submission, stream)
            submission.answer = stream.replay(submission.sequence)  # it may have been cancelled during its check
            if submission.answer:
                return
            terms = Terms(request.wait, self._turns, submission.sequence, submission.arrived_at, submission.deadline)
            job = submission.job = Job(self.engine, work, terms)
            self._tensors.update(written)
            for name in request.free:
                self._tensors.pop(name, None)
            submission.answer = job.answer if request.wait else answered(Answer())
            stream.hold(submission.sequence, submission.answer)
            self._running.add(job.ended)
            job.ended.add_done_callback(self._finished)
            stream.enqueue(job)

    def _finished(self, ended: Future[None]) -> None:
        self.finished_at = time.monotonic()
        self._running.discard(ended)

    def _start_build(self, submission: Submission, wanted: Operation | str) -> Build:
        key = wanted if isinstance(wanted, str) else wanted.key
        if key not in submission.builds:
            if isinstance(wanted, str):
                submission.builds[key] = self._pinned.get(wanted) or self.engine.find(wanted)
            else:
                if not submission.has_missed:  # once it has begun to queue builds, it may queue all that it needs
                    self.check_room_to_build(wanted)
                submission.builds[key], is_hit = self.build(wanted)
                submission.has_missed |= not is_hit
        return submission.builds[key]

    def _check_work(self, work: int) -> None:
        check_work("the request", work, self.engine.limits, self.engine.device)

    def _take(self, size: int) -> Block:
        return self.engine.pool.take(size, self._account)

    def _find_scratchpad(self, work: Work, stream: Stream) -> None:
        if needed := max((step.primitive.scratchpad_bytes for step in work.steps), default=0):
            block = stream.scratchpad
            work.scratchpad = block if block and block.size >= needed else self._take(needed)
            stream.grow_scratchpad(work.scratchpad, needed)


def _check_wanted(submission: Submission, stream: Stream) -> None:
    if submission.arrived_at <= stream.cancelled_at:
        raise cancelled()
    if time.monotonic() >= submission.deadline:
        raise too_late()
