"""An accepted request: runs its steps on a queue, and leaves no half results if one fails."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ..compiler.device import NEVER, Queue
from ..compiler.primitive import GROUP, MESSAGES, STATUS, previous
from ..core.dtypes import Array
from ..core.errors import CheckFailed, DeadlineExceeded, TensorInvalid, TensorwireError, brief
from .checked_call import BoundArguments, Frame
from .engine import Engine
from .group import Group
from .state import State
from .tensor import Tensor
from .timing import Barrier, Profiler, Stopwatch, Timing, report
from .transfers import SMALL_BYTES, Download
from .work import Fetched, Step, Work

_COPIED_BYTES = 8 * SMALL_BYTES
_NO_WORK = Work([])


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


class JobOptions(NamedTuple):
    wait: bool | Literal["fetch"]
    turns: threading.Semaphore
    """Limits how many of the session's requests run at once. Held while the ops run."""
    sequence: int | None
    arrived_at: float
    deadline: float
    """The time by which it must start. Both times are on the monotonic clock."""
    is_state_expendable: bool
    launched: threading.Event | None


def too_late() -> DeadlineExceeded:
    return DeadlineExceeded("the request had not started by its deadline")


class Job:
    def __init__(self, engine: Engine, work: Work, options: JobOptions) -> None:
        wait, self._turns, self.sequence, self._arrived_at, self._deadline = options[:5]
        self._is_state_expendable, self._launched = options.is_state_expendable, options.launched
        self.is_awaited = bool(wait)
        """Whether its answer, which is still to come, tells of any failure."""
        is_worth_it = wait == "fetch" and not (engine.device.is_host or engine.is_verbose)
        self._fetches_ready_at = work.launches_for_fetches() if is_worth_it else None
        self.answers_early = self._fetches_ready_at is not None
        """Whether it answers while the device still runs its last step, so that the client can prepare the next."""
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
        self._earlier_steps = [state.join(self._written) for state in work.states]
        self._sending: list[Tensor] = []
        self._overwriting: State | None = None
        self._overwritten: list[State] = []
        """The states whose updates are queued, but not known to have run."""
        self._copies: dict[Tensor, Array] = {}
        self._room_for_copies = _COPIED_BYTES
        made = (*work.uploads, *(tensor for step in work.steps for tensor in step.writes.values()))
        for tensor in made:
            tensor.written = self._written
        self.size_bytes = sum(block.size for block in {tensor.block for tensor in made})
        """The memory that was taken for it on acceptance."""
        seconds = sum(step.bound.checked.seconds if step.bound and not work.group else math.inf for step in work.steps)
        self.expected_seconds = (
            seconds if self.size_bytes <= _COPIED_BYTES and not self._is_profiled(work) else math.inf
        )
        """On an idle device, going by the last run of its bound calls. Infinite if that is not known."""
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
        if not (self._withdrawal or self.answer.done()):
            self.answer.set_result(answer)

    def run(self) -> Answer:
        """Blocks until the device is done. Lets go of every tensor but those fetched."""
        return self._context.run(self._run_or_undo)

    def _run_or_undo(self) -> Answer:
        work, self._work = self._work, _NO_WORK
        try:
            with self._engine.device.queue(self._is_profiled(work)) as queue:
                try:
                    return self._run(work, queue)
                finally:
                    self._finish(queue)
        except Exception as exception:
            error = self._engine.explain(exception)
            if work.group:
                work.group.fail(f"a request of this member failed: {error.detail}")
            self._undo(work, error)
            return Answer(error=error._copy(accepted=True))
        finally:
            for state in work.states:
                state.leave()
            self._written.set()
            self._sending, self._copies, self._overwriting, self._overwritten = [], {}, None, []
            self._engine.activity.count_queued(-1)

    def _is_profiled(self, work: Work) -> bool:
        return work.profile or self._engine.is_verbose

    def _run(self, work: Work, queue: Queue) -> Answer:
        for tensor in work.uploads:
            if tensor.unsent is not None:
                queue.start_write(tensor.block.memory, tensor.unsent)
                self._sending.append(tensor)
        self._check_wanted()
        self._await_states()
        for step in work.steps:
            self._check_valid(step, step.reads)
            if step.bound:
                self._check_bound_valid(step, step.bound)

        # Taken only now: holding a turn while waiting for another stream's tensor could deadlock.
        with self._turns if work.steps else nullcontext():
            self._check_wanted(is_starting=True)
            if work.steps:
                self._engine.activity.waits.add(time.monotonic() - self._arrived_at)
            timings = self._launch(work, queue)
        for fetch in work.fetches:
            if self._await(fetch.source):  # no fault of the ops: their results stand
                return Answer(error=_invalid(fetch.name, fetch.source.cause)._copy(accepted=True))
        self._start_copies(work.fetches, queue)
        return Answer(tuple(map(self._download, work.fetches)), timings if work.profile else None)

    def _finish(self, queue: Queue) -> None:
        """Waits for the device. After that, the uploads are stored, and no update in place is half done."""
        queue.finish()
        for tensor in self._sending:
            tensor.unsent = None
        self._sending, self._overwritten = [], []

    def _await_states(self) -> None:
        """A state's earlier request may be on another stream."""
        for ended in self._earlier_steps:
            if ended:
                ended.wait()

    def _check_valid(self, step: Step, reads: Mapping[str, Tensor]) -> None:
        """Waits for the tensors that other requests write, and raises if one is invalid."""
        ended = None
        for buffer, tensor in reads.items():
            if tensor.written is not ended:  # a model's weights come from few requests
                ended = self._ended(tensor)
            if tensor.cause and step.op is not None and not step.prepares:
                argument = buffer.split()[0]
                raise _invalid(step.names[argument], tensor.cause, argument)._in_op(step.op)

    def _check_bound_valid(self, step: Step, bound: BoundArguments) -> None:
        if not bound.checked.is_valid:
            self._check_valid(step, bound.reads())
            bound.checked.is_valid = all(tensor.written is not self._written for tensor in bound.tensors)
        if bound.state and bound.state.cause and step.op is not None:
            argument, name = next(iter(bound.checked.updates.items()))
            raise _invalid(name, bound.state.cause, argument)._in_op(step.op)

    def _check_wanted(self, *, is_starting: bool = False) -> None:
        if time.monotonic() > self._deadline:
            self.withdraw(too_late())
        with self._lock:
            if self._withdrawal:
                raise self._withdrawal._copy()
            self._has_started = is_starting

    def _await(self, tensor: Tensor) -> bool:
        """Waits for another request's tensor, and says whether it is invalid."""
        self._ended(tensor)
        return tensor.cause is not None

    def _ended(self, tensor: Tensor) -> threading.Event | None:
        if tensor.written and tensor.written is not self._written:
            tensor.written.wait()
        return tensor.written

    def _launch(self, work: Work, queue: Queue) -> tuple[Timing, ...]:
        """Queues the steps and the copies of small results. It waits once, and also before each update of a tensor."""
        engine = self._engine
        watch = (Profiler if self._is_profiled(work) else Stopwatch)(queue, engine.device.is_host, engine.halt)
        unchecked: list[int] = []
        scratchpad = {segment: block.cleared(queue) for segment, block in work.scratchpad.items()}
        for index, step in enumerate(work.steps):
            if unchecked and step.updates and not self._is_state_expendable:
                self._check_indices(work, unchecked, queue)
            buffers = Frame(step.bound, scratchpad)
            group = work.group if work.group and step.primitive.has_collectives else None
            if group:
                buffers[GROUP], buffers[MESSAGES] = group, group.begin(step.primitive)
            for buffer, tensor in step.reads.items():
                buffers[buffer] = tensor.block.memory
            for buffer, tensor in step.writes.items():
                buffers[buffer] = tensor.block.cleared(queue)
            if STATUS in step.writes:
                unchecked.append(index)
            known = step.bound.addresses(step.primitive, queue) if step.bound else ()
            state = step.bound.state if step.bound else None
            if state and self._is_state_expendable:
                watch.run(step.primitive, buffers, known)
                state.side ^= 1
                continue
            if state:
                commit = partial(self._commit, state, work, unchecked, queue, watch, group)
                barriers = self._early_answer(work, unchecked, queue, watch) if step is work.steps[-1] else []
                update = range(step.primitive.in_place.commit, len(step.primitive.launches))
                step.primitive.replay.prepare(update)
                watch.run(step.primitive, buffers, known, [*barriers, Barrier(update.start, commit)])
                state.side ^= 1
                self._overwriting = None
                self._overwritten += [state] if state.in_place else []
                continue
            watch.run(step.primitive, buffers, known)
            if group and step.updates:
                self._check_indices(work, unchecked, queue)
                group.vote()
            elif unchecked and step.updates:  # the next steps may reuse the memory of the values to fall back on
                self._check_indices(work, unchecked, queue)
        self._start_copies([fetch for fetch in work.fetches if self._is_ready(fetch.source)], queue)
        if self._launched:
            self._launched.set()
        self._check_indices(work, unchecked, queue)
        seconds, timings = watch.read()
        engine.activity.count_device_seconds(seconds)
        elapsed = sum(seconds.values())
        for step in work.steps:
            if step.bound:
                step.bound.checked.seconds = elapsed
        if engine.is_verbose:
            report(engine.id, timings)
        return tuple(timing for step, timing in zip(work.steps, timings, strict=False) if step.is_an_op)

    def _early_answer(self, work: Work, unchecked: list[int], queue: Queue, watch: Stopwatch) -> list[Barrier]:
        """The fetches are copied as soon as they are computed, and awaited only once the device has more to do."""
        if self._fetches_ready_at is None:
            return []
        statuses = [work.steps[index].writes[STATUS] for index in unchecked]
        for status in statuses:  # of the last step alone, whose later checks will not have written their flags
            queue.clear(status.block.memory, status.desc.size_bytes)
        flags: list[Array] = []
        markers: list[Callable[[], None]] = []

        def start_copies() -> None:
            self._start_copies(work.fetches, queue)
            flags.extend(self._copy_to_host(status, queue) for status in statuses)
            markers.append(queue.marker())

        def answer() -> None:
            queue.marker()  # so that the device goes on meanwhile
            markers[0]()
            if all(fetch.converted in self._copies for fetch in work.fetches) and not any(map(np.any, flags)):
                watch.halt.check()
                watch.halt, self.is_awaited = NEVER, False  # a step that has been answered is not abandoned
                self.answer.set_result(Answer(tuple(map(self._download, work.fetches))))

        commit = work.steps[-1].primitive.in_place.commit
        return [Barrier(self._fetches_ready_at, start_copies), Barrier(commit, answer)]

    def _commit(
        self, state: State, work: Work, unchecked: list[int], queue: Queue, watch: Stopwatch, group: Group | None
    ) -> None:
        """The last moment at which a step can fail and leave its state unchanged. After it, nothing halts the job."""
        self._check_indices(work, unchecked, queue)
        watch.halt.check()
        if group:
            group.vote()
        watch.halt, self._overwriting = NEVER, state

    def _check_indices(self, work: Work, unchecked: list[int], queue: Queue) -> None:
        """Waits for the device, and raises the first failure of these steps' checks."""
        flags = [self._copy_to_host(work.steps[index].writes[STATUS], queue) for index in unchecked]
        self._finish(queue)
        for index, status in zip(unchecked, flags, strict=True):
            if any(status.data):
                step = work.steps[index]
                assert step.op is not None
                self._valid_steps = index
                raise step.primitive.index_rules[np.flatnonzero(status.view(np.int32))[0]].error()._in_op(step.op)
        unchecked.clear()

    def _is_ready(self, tensor: Tensor) -> bool:
        return (tensor.written is self._written or not tensor.written or tensor.written.is_set()) and not tensor.cause

    def _start_copies(self, fetches: list[Fetched], queue: Queue) -> None:
        """Copies small outputs to the host, up to a fixed total, since no budget counts these copies."""
        for fetch in () if self._engine.device.is_host else fetches:
            size = fetch.desc.size_bytes
            if fetch.converted not in self._copies and size <= min(SMALL_BYTES, self._room_for_copies):
                self._room_for_copies -= size
                self._copies[fetch.converted] = self._copy_to_host(fetch.converted, queue)

    def _copy_to_host(self, tensor: Tensor, queue: Queue) -> Array:
        queue.start_read(tensor.block.memory, host := self._engine.device.host_memory(tensor.desc.size_bytes))
        return host

    def _download(self, fetch: Fetched) -> Download:
        if (host := self._copies.get(fetch.converted)) is None:
            return Download.of(fetch.name, fetch.desc, fetch.converted, self._engine)
        return Download(fetch.name, fetch.desc, fetch.converted, self._engine, host)

    def _undo(self, work: Work, error: TensorwireError) -> None:
        """Outputs become invalid. An `inout` argument keeps the value that it had where the request went wrong."""
        cause = error._copy()
        self._await_states()
        half_written = work.states if self._is_state_expendable else (self._overwriting, *self._overwritten)
        for state in filter(None, half_written):
            state.cause = cause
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


def _invalid(name: str, cause: TensorwireError | None, argument: str | None = None) -> TensorInvalid:
    assert cause
    first_cause = cause.detail.rpartition(_BECAUSE)[2]
    detail = f"tensor {brief(name)} is invalid until it is written again{_BECAUSE}{first_cause}"
    return TensorInvalid(f"{argument}: {detail}" if argument else detail, argument=argument)


_BECAUSE = ", because of an earlier failure: "
