"""An accepted request: runs its steps on a queue, and leaves no half results if one fails."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..compiler.builder import STATUS, Primitive, previous
from ..compiler.device import Queue
from ..compiler.scratch import SCRATCHPAD
from ..core.errors import Cancelled, CheckFailed, DeadlineExceeded, TensorInvalid, TensorwireError, brief
from ..core.memory import MemoryDesc
from .engine import Engine
from .pool import Block
from .tensor import Tensor
from .timing import Profiler, Stopwatch, Timing, report
from .transfers import SMALL_BYTES, Download

_COPIED_BYTES = 8 * SMALL_BYTES


class Step(NamedTuple):
    primitive: Primitive
    reads: dict[str, Tensor]
    """By buffer: the inputs, and what the `inout` arguments were before."""
    writes: dict[str, Tensor]
    names: dict[str, str]
    """The client's name for each argument."""
    op: int | None
    """Its place among the request's ops; None where the step only converts a fetch."""
    prepares: bool = False
    """It computes a constant for that op."""

    @property
    def is_an_op(self) -> bool:
        return self.op is not None and not self.prepares

    @property
    def updates(self) -> bool:
        operation = self.primitive.operation
        return len(operation.written) > len(operation.outputs)


class Fetched(NamedTuple):
    name: str
    desc: MemoryDesc
    source: Tensor
    converted: Tensor


@dataclass(frozen=True)
class Answer:
    """A failure is a value here, not a future's exception, whose traceback would keep tensors alive."""

    outputs: tuple[Download, ...] = ()
    profile: tuple[Timing, ...] | None = None
    error: TensorwireError | None = None

    def checked(self) -> Answer:
        if self.error:
            raise self.error._copy()
        return self


@dataclass
class Work:
    uploads: list[Tensor]
    steps: list[Step] = field(default_factory=list)
    fetches: list[Fetched] = field(default_factory=list)
    profile: bool = False
    scratchpad: Block | None = None


class JobOptions(NamedTuple):
    is_awaited: bool
    turns: threading.Semaphore
    """Limits how many of the session's requests run at once. Held while the ops run."""
    sequence: int | None
    arrived_at: float
    deadline: float
    """The time by which it must start. Both times are on the monotonic clock."""


def too_late() -> DeadlineExceeded:
    return DeadlineExceeded("the request had not started by its deadline")


class Job:
    def __init__(self, engine: Engine, work: Work, options: JobOptions) -> None:
        self.is_awaited, self._turns, self.sequence, self._arrived_at, self._deadline = options
        self.answer: Future[Answer] = Future()
        self.ended: Future[None] = Future()
        """Later than the answer for a withdrawn job, which keeps its place in the stream and is undone in its turn."""
        self._lock = threading.Lock()
        self._has_started = False
        self._withdrawal: TensorwireError | None = None
        self._engine = engine
        self._work = work
        self._written = threading.Event()
        self._valid_steps = 0
        made = (*work.uploads, *(tensor for step in work.steps for tensor in step.writes.values()))
        for tensor in made:
            tensor.written = self._written
        self.size_bytes = sum(block.size for block in {tensor.block for tensor in made})
        """The memory that was taken for it on acceptance."""
        self._context = copy_context()  # carries the request's id to the log
        engine.activity.count_queued(1)

    def withdraw(self, error: TensorwireError) -> bool:
        """Answers with the error, unless the job has started. Says whether it did."""
        with self._lock:
            if self._has_started or self._withdrawal:
                return False
            self._withdrawal = error
        self.answer.set_result(Answer(error=error._copy(accepted=True)))
        return True

    def conclude(self, answer: Answer) -> None:
        """Publishes the answer that `run` returned."""
        with self._lock:
            self._has_started = True
        self.ended.set_result(None)  # first, so that whoever has the answer finds the session idle
        if not self._withdrawal:
            self.answer.set_result(answer)

    def run(self) -> Answer:
        """Blocks until the device is done. Lets go of every tensor but those fetched."""
        return self._context.run(self._run_or_undo)

    def _run_or_undo(self) -> Answer:
        work, self._work = self._work, Work([])
        try:
            with self._engine.device.queue(self._is_profiled(work)) as queue:
                try:
                    return self._run(work, queue)
                finally:
                    queue.finish()
        except Exception as exception:
            error = self._engine.explain(exception)
            self._undo(work, error)
            return Answer(error=error._copy(accepted=True))
        finally:
            self._written.set()
            self._engine.activity.count_queued(-1)

    def _is_profiled(self, work: Work) -> bool:
        return work.profile or self._engine.is_verbose

    def _run(self, work: Work, queue: Queue) -> Answer:
        for tensor in work.uploads:
            if tensor.unsent is not None:
                queue.write(tensor.block.memory, 0, tensor.unsent)
                tensor.unsent = None
        self._check_wanted()
        ended = None
        for step in work.steps:
            for buffer, tensor in step.reads.items():
                if tensor.written is not ended:  # a model's weights come from few requests
                    ended = self._ended(tensor)
                if tensor.cause and step.op is not None and not step.prepares:
                    argument = buffer.split()[0]
                    raise _invalid(step.names[argument], tensor, argument)._in_op(step.op)

        # Taken only now: holding a turn while waiting for another stream's tensor could deadlock.
        with self._turns if work.steps else nullcontext():
            self._check_wanted(is_starting=True)
            if work.steps:
                self._engine.activity.waits.add(time.monotonic() - self._arrived_at)
            timings = self._launch(work, queue)
        for fetch in work.fetches:
            if self._await(fetch.source):  # no fault of the ops: their results stand
                return Answer(error=_invalid(fetch.name, fetch.source)._copy(accepted=True))
        return Answer(tuple(self._downloads(work.fetches, queue)), timings if work.profile else None)

    def _check_wanted(self, *, is_starting: bool = False) -> None:
        if time.monotonic() > self._deadline:
            self.withdraw(too_late())
        with self._lock:
            if self._withdrawal:
                raise self._withdrawal._copy()
            self._has_started = is_starting

    def _check_running(self) -> None:
        if self._engine.is_stopped:  # not as `Unavailable`, which a client would retry
            raise Cancelled("the server was stopped before this request had run")

    def _await(self, tensor: Tensor) -> bool:
        """Waits for another request's tensor, and says whether it is invalid."""
        self._ended(tensor)
        return tensor.cause is not None

    def _ended(self, tensor: Tensor) -> threading.Event | None:
        if tensor.written and tensor.written is not self._written:
            tensor.written.wait()
        return tensor.written

    def _launch(self, work: Work, queue: Queue) -> tuple[Timing, ...]:
        engine = self._engine
        watch = (Profiler if self._is_profiled(work) else Stopwatch)(queue, engine.device.is_host, self._check_running)
        unchecked: list[int] = []
        scratchpad = {SCRATCHPAD: _cleared(work.scratchpad, queue)} if work.scratchpad else {}
        for index, step in enumerate(work.steps):
            if unchecked and step.updates:
                self._check_indices(work, unchecked, queue)
            buffers = {buffer: tensor.block.memory for buffer, tensor in step.reads.items()} | scratchpad
            for buffer, tensor in step.writes.items():
                buffers[buffer] = _cleared(tensor.block, queue)
            watch.run(step.primitive, buffers)
            if STATUS in step.writes:
                unchecked.append(index)
                if step.updates:  # the next steps may reuse the memory of the values to fall back on
                    self._check_indices(work, unchecked, queue)
        self._check_indices(work, unchecked, queue)
        seconds, timings = watch.read()
        engine.activity.count_device_seconds(seconds)
        if engine.is_verbose:
            report(engine.id, timings)
        return tuple(timing for step, timing in zip(work.steps, timings, strict=False) if step.is_an_op)

    def _check_indices(self, work: Work, unchecked: list[int], queue: Queue) -> None:
        queue.finish()
        for index in unchecked:
            step = work.steps[index]
            status = np.empty(len(step.primitive.index_rules), np.int32)
            queue.read(step.writes[STATUS].block.memory, 0, status.view(np.uint8))
            if status.any():
                assert step.op is not None
                self._valid_steps = index
                raise step.primitive.index_rules[np.flatnonzero(status)[0]].error()._in_op(step.op)
        unchecked.clear()

    def _downloads(self, fetches: list[Fetched], queue: Queue) -> Iterator[Download]:
        """Copies small outputs to the host now, up to a fixed total, since no budget counts these copies."""
        room = _COPIED_BYTES
        for fetch in fetches:
            download, size = Download.of(fetch.name, fetch.desc, fetch.converted, self._engine), fetch.desc.size_bytes
            if download.host is None and size <= min(SMALL_BYTES, room):
                room -= size
                queue.read(fetch.converted.block.memory, 0, host := np.empty(size, np.uint8))
                download = download._replace(host=host)
            yield download

    def _undo(self, work: Work, error: TensorwireError) -> None:
        """Outputs become invalid. An `inout` argument keeps the value that it had where the request went wrong."""
        cause = error._copy()
        for tensor in work.uploads:
            if tensor.unsent is not None:
                tensor.cause = cause
        # After a fault of the device, a block that two steps shared may hold the later one's bytes.
        is_orderly = isinstance(error, CheckFailed | TensorInvalid)
        for index, step in enumerate(work.steps):
            for argument, tensor in step.writes.items():
                before = step.reads.get(previous(argument))
                if before is not None:
                    self._await(before)
                tensor.cause = cause if before is None else before.cause
                if before is not None and (index >= self._valid_steps or not is_orderly):
                    tensor.block = before.block


def _cleared(block: Block, queue: Queue) -> object:
    if block.is_fresh:
        queue.clear(block.memory, block.size)
        block.is_fresh = False
    return block.memory


def _invalid(name: str, tensor: Tensor, argument: str | None = None) -> TensorInvalid:
    assert tensor.cause
    first_cause = tensor.cause.detail.rpartition(_BECAUSE)[2]
    detail = f"tensor {brief(name)} is invalid until it is written again{_BECAUSE}{first_cause}"
    return TensorInvalid(f"{argument}: {detail}" if argument else detail, argument=argument)


_BECAUSE = ", because of an earlier failure: "
