"""Dynamic batching: one model's queue of requests. Not thread-safe: only the event loop uses it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import Busy, TensorwireError
from tensorwire_engine.runtime.job import too_late
from tensorwire_engine.runtime.transfers import SMALL_BYTES

from ..threads import offload
from .config import Batching, Config
from .runner import Arrays, Runner
from .shaping import BatchShape, Part, Shaper
from .statistics import Phases, Statistics

_TIMER_STEP = 0.0005
_QUICK_BYTES = 4 * SMALL_BYTES


_Outcome = dict[str, Array] | TensorwireError


@dataclass(eq=False)
class _Entry:
    """A queued request. `wanted` names its outputs."""

    part: Part
    wanted: Collection[str]
    deadline: float
    arrived_at: float = field(default_factory=time.monotonic)
    outcome: asyncio.Future[_Outcome] = field(default_factory=asyncio.Future)

    def settle(self, outcome: _Outcome) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class Batcher:
    """Runs at most `concurrency` batches at once. Each holds a slot while it runs."""

    def __init__(self, runner: Runner, shaper: Shaper, config: Config, statistics: Statistics) -> None:
        self._runner = runner
        self._shaper = shaper
        self._statistics = statistics
        self._policy = config.batching or Batching(max_batch_size=1)
        self._slots = self._free_slots = config.concurrency
        self._waiting: list[_Entry] = []
        self._unanswered = 0
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def infer(self, arrays: Arrays, wanted: Collection[str], deadline: float) -> dict[str, Array]:
        """Runs one request, perhaps in a batch. It fails unless it starts by `deadline`, on the monotonic clock."""
        if self._unanswered >= (limit := self._runner.engine.limits.max_queued_requests):
            raise Busy(
                f"this model has {limit:,} requests queued; {option('max_queued_requests')} raises that", limit=limit
            )
        if (limit := self._policy.max_queue_size or 0) and len(self._waiting) >= limit:
            raise Busy(f"this model has {limit:,} requests waiting, which is its max_queue_size", limit=limit)
        if self._policy.timeout_seconds:
            deadline = min(deadline, time.monotonic() + self._policy.timeout_seconds)
        entry = _Entry(self._shaper.part(arrays), wanted, deadline)
        self._waiting.append(entry)
        self._unanswered += 1
        try:
            self._dispatch()
            if deadline < math.inf:
                await asyncio.wait([entry.outcome], timeout=min(deadline - time.monotonic(), 2**20))
                if entry in self._waiting:
                    raise too_late()
            outcome = await entry.outcome
        except BaseException:  # it is late, or its client has cancelled it
            entry.outcome.cancel()
            if entry in self._waiting:
                self._waiting.remove(entry)
            raise
        finally:
            self._unanswered -= 1
        if isinstance(outcome, TensorwireError):
            raise outcome._copy()
        return {name: outcome[name] for name in wanted}

    def _dispatch(self) -> None:
        """Batches the oldest request with compatible ones, and starts the batch once it is full or its delay is up."""
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        while self._waiting and self._free_slots > 0:
            oldest, batch, room = self._waiting[0], [], self._shaper.most_rows
            for entry in self._waiting:
                if entry.part.batch_key == oldest.part.batch_key and entry.part.rows <= room:
                    batch.append(entry)
                    if not (room := room - entry.part.rows):
                        break
            if room and self._shaper.most_rows - room not in self._policy.preferred_batch_sizes:
                if self._free_slots < self._slots:  # the device is busy, so let this batch grow
                    return
                if (seconds := oldest.arrived_at + self._policy.max_delay_seconds - time.monotonic()) > _TIMER_STEP:
                    self._timer = loop.call_later(seconds, self._dispatch, context=Context())
                    return
            for entry in batch:
                self._waiting.remove(entry)
            self._free_slots -= 1
            task = loop.create_task(self._run_in_slot(batch), context=Context())  # logged under no request id
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_in_slot(self, batch: Sequence[_Entry]) -> None:
        try:
            outcomes = await self._serve(batch, self._shaper.size([entry.part for entry in batch]))
        finally:
            self._release_slot()  # first, so that the device runs the next batch while these answers are written
        for entry, outcome in outcomes.items():
            entry.settle(outcome)

    def _release_slot(self) -> None:
        self._free_slots += 1
        self._dispatch()

    async def _serve(self, batch: Sequence[_Entry], size: BatchShape) -> Mapping[_Entry, _Outcome]:
        """If a batch fails, retries each request alone, and then without padding, so that only the faulty one fails."""
        try:
            return await self._run(batch, size)
        except Exception as exception:
            error = self._runner.engine.explain(exception)
        if len(batch) > 1:
            alone = [await self._serve([entry], self._shaper.size([entry.part])) for entry in batch]
            return {entry: outcome for outcomes in alone for entry, outcome in outcomes.items()}
        if size != (exact := BatchShape(batch[0].part.rows, batch[0].part.length)):
            return await self._serve(batch, exact)
        return {batch[0]: error}

    async def _run(self, batch: Sequence[_Entry], size: BatchShape) -> Mapping[_Entry, _Outcome]:
        parts, began = [entry.part for entry in batch], time.monotonic()
        # Padding to the longest request may make the batch much larger than its parts.
        self._runner.check_room(joined_bytes := self._shaper.joined_bytes(parts[0], size))
        arrays = await offload(partial(self._shaper.joined, parts, size), unless=joined_bytes <= _QUICK_BYTES)
        if not (program := self._runner.at_hand(arrays)):
            self._release_slot()  # other batches may run while this program is built
            try:
                program = await self._runner.prepared(arrays)
            finally:
                self._free_slots -= 1
        for entry in batch:
            if time.monotonic() > entry.deadline:
                entry.settle(too_late())
        if not (wanted := {name for entry in batch if not entry.outcome.done() for name in entry.wanted}):
            return {}
        started = time.monotonic()
        outputs = await self._runner.run(program, arrays, wanted)
        ended = time.monotonic()
        cuts = self._shaper.cut(outputs, parts, size)
        if len(batch) > 1 and _bytes(outputs) > _QUICK_BYTES:  # a view keeps the whole batch alive for a slow client
            cuts = await offload(lambda: [{name: view.copy() for name, view in cut.items()} for cut in cuts])
        phases = Phases(started - began, ended - started, time.monotonic() - ended)
        waits = [began - entry.arrived_at for entry in batch]
        self._statistics.count_batch(sum(part.rows for part in parts), waits, phases)
        return dict(zip(batch, cuts, strict=True))


def _bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())
