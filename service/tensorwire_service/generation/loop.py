"""The generation loop: schedules some steps, starts them, and hands out the tokens of the steps before them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import TensorwireError
from tensorwire_engine.runtime.activity import Durations
from tensorwire_engine.runtime.job import Answer
from tensorwire_engine.runtime.stream import answered

from .decoder import LoadedDecoder, outputs_of_steps
from .options import Options
from .pages import Pages
from .scheduler import Batch, BatchLimits, Scheduler
from .sequence import Event, FinishReason, Sequence, Token

Post = Callable[[Callable[[], None]], object]
"""Calls a function on the listeners' thread."""

_Events = list[tuple[Sequence, Event]]
_ROUND_SECONDS, _MOST_STEPS = 0.016, 16
_LAUNCH_SECONDS = 0.004  # the longest that finished tokens wait for the next round to be launched
_NOT_FINITE = "the model's logits are not finite: its weights are damaged, or overflow the dtype that it is served in"


@dataclass
class Statistics:
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    first_tokens: Durations = field(default_factory=Durations)


class _Round(NamedTuple):
    """Steps of the same sequences, which go to the engine as one request."""

    batches: list[Batch]
    answer: Future[Answer]
    launched: threading.Event


class Loop:
    """Holds one of the engine's threads while it has work. A round is queued while the one before it still runs."""

    def __init__(self, decoder: LoadedDecoder, options: Options) -> None:
        self._decoder, self._engine = decoder, decoder.runner.engine
        # On a GPU, 16 rows take about as long as two, since both wait for the weights.
        repeatable_rows = min(4 if self._engine.device.is_host else 16, options.max_batch_size)
        limits = BatchLimits(options.max_batch_size, options.step_tokens(self._engine), repeatable_rows)
        self.scheduler = Scheduler(Pages(decoder.page_count), limits)
        self.statistics = Statistics()
        self._lock = threading.Lock()
        self._arrivals: list[Sequence] = []
        self._is_running = False
        self._finished_at, self._step_seconds = 0.0, _ROUND_SECONDS
        self._left_over: Batch | None = None
        """Scheduled, but not of the batch before it, and so the start of the next round."""
        self._needs_restart = False

    def submit(self, sequences: Iterable[Sequence], post: Post) -> None:
        """Each sequence's listener gets its tokens, up to one with a finish reason, or else an error."""
        with self._lock:
            self._arrivals += sequences
            self._post = post
            if not self._is_running:
                self._engine.workers.submit(self._run)
                self._is_running = True

    def _run(self) -> None:
        under_way: _Round | None = None
        while self._take_arrivals(is_busy=under_way is not None):
            if self._needs_restart and not under_way:
                self._restart()
            batches = [] if self._needs_restart else self._schedule(under_way.batches[-1] if under_way else None)
            finishing, under_way = under_way, self._start(batches) if batches else None
            if finishing and under_way and not self._engine.device.is_host:
                # The device is idle until the next round is launched, and that thread would lose the GIL to this one.
                finishing.answer.result()
                under_way.launched.wait(_LAUNCH_SECONDS)
            if finishing and (events := self._finish(finishing)):
                self._post(partial(_deliver, events))

    def _schedule(self, latest: Batch | None) -> list[Batch]:
        """The device idles between two rounds, so a round has several steps of one batch if they are short."""
        first, self._left_over = self._left_over or self.scheduler.next_batch(latest), None
        batches = [first] if first else []
        while first and first.is_chained and len(batches) < _MOST_STEPS:
            if (len(batches) + 1) * self._step_seconds > _ROUND_SECONDS:
                break
            if not ((batch := self.scheduler.next_batch(batches[-1])) and batch.is_chained):
                self._left_over = batch
                break
            batches.append(batch)
        return batches

    def _restart(self) -> None:
        """A step that failed on the device may have left the cache invalid. The other sequences are computed again."""
        self.scheduler.restart()
        self._decoder.has_cache = self._needs_restart = False
        self._left_over = None

    def _take_arrivals(self, is_busy: bool) -> bool:
        """False if the loop has no work, and has stopped."""
        with self._lock:
            for sequence in self._arrivals:
                self.scheduler.add(sequence)
            self._arrivals.clear()
            self._is_running = is_busy or bool(self.scheduler.running or self.scheduler.waiting_count)
            return self._is_running

    def _start(self, batches: list[Batch]) -> _Round:
        launched = threading.Event()
        try:
            answer = self._decoder.start(batches, launched)
        except Exception as error:
            answer = answered(Answer(error=self._engine.explain(error)))
        answer.add_done_callback(partial(self._time_round, len(batches), time.perf_counter()))
        return _Round(batches, answer, launched)

    def _time_round(self, steps: int, queued_at: float, answer: Future[Answer]) -> None:
        """Runs as the round ends, which the loop may be too busy to notice."""
        if answer.result().error:
            return
        started_at, self._finished_at = max(queued_at, self._finished_at), time.perf_counter()
        self._step_seconds = (self._finished_at - started_at) / steps

    def _finish(self, round: _Round) -> _Events:
        try:
            outputs = outputs_of_steps(round.answer)
        except Exception as error:
            failure = self._engine.explain(error)
            self._needs_restart |= failure.accepted
            return [_ended(sequence, failure) for sequence in round.batches[0].sequences if not sequence.is_over]
        return [event for index, batch in enumerate(round.batches) for event in self._events(batch, outputs[index])]

    def _events(self, batch: Batch, outputs: dict[str, Array]) -> _Events:
        self.statistics.steps += 1
        events: _Events = []
        chunks = [chunk for chunk in batch.chunks if not chunk.sequence.is_over]
        are_finite, chosen = np.isfinite(outputs["largest"]).tolist(), outputs["chosen"][:, 0].tolist()
        for row, (sequence, position) in enumerate(batch.picks):
            if sequence.is_over:
                continue
            if not are_finite[row]:
                events.append(_ended(sequence, TensorwireError(_NOT_FINITE)))
            elif position == len(sequence.tokens):
                events.append((sequence, self._append(sequence, _token(sequence, chosen[row], outputs, row))))
            elif position == sequence.prompt_length - sequence.unscored < sequence.prompt_length:
                sequence.unscored -= 1
                token = _token(sequence, sequence.tokens[position], outputs, row)
                events.append((sequence, token._replace(is_prompt=True)))
        for chunk in chunks:
            self.scheduler.publish(chunk)
        return events

    def _append(self, sequence: Sequence, token: Token) -> Token:
        statistics = self.statistics
        if len(sequence.tokens) == sequence.prompt_length:
            statistics.first_tokens.add(time.monotonic() - sequence.arrived_at)
            statistics.prompt_tokens += sequence.prompt_length
            statistics.reused_tokens += sequence.reused_tokens
        statistics.generated_tokens += 1
        sequence.tokens.append(token.id)
        sequence.awaited -= 1
        reason: FinishReason | None = None
        if token.id in sequence.sampling.stop_tokens:
            reason = "stop"
        elif sequence.is_at_limit and not sequence.awaited:
            reason = "length"
        if not reason:
            return token
        sequence.cancel()
        return token._replace(finish_reason=reason)


def _token(sequence: Sequence, chosen: int, outputs: dict[str, Array], row: int) -> Token:
    if (count := sequence.sampling.logprobs) is None:
        return Token(chosen)
    columns = [outputs[name][row, :count].tolist() for name in ("top_tokens", "top_logprobs") if count]
    return Token(chosen, float(outputs["logprob"][row, 0]), tuple(zip(*columns, strict=True)))


def _ended(sequence: Sequence, error: TensorwireError) -> tuple[Sequence, Event]:
    sequence.cancel()
    return sequence, error


def _deliver(events: _Events) -> None:
    for sequence, event in events:
        sequence.listener(event)
