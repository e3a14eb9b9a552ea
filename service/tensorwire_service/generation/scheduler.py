"""Decides which sequences hold pages of the cache, and which of them the next step runs.

A step either decodes, one token for each sequence, or prefills a chunk of some prompts. The sequence that has waited
longest leads the step, and all that need the same kind of step join it. So a long prompt holds up the others for
one chunk at a time.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from tensorwire_engine.huggingface.step import StepShape

from .buckets import half_octave, power_of_two, power_of_two_below
from .pages import PAGE_TOKENS, Pages, pages_for
from .sampler import Features, Pick
from .sequence import Sequence

_FEWEST_TOKENS = 16
_FEWEST_PAGES = 16
_MOST_SCORED_TOKENS = 128  # each needs a whole row of logits


class Chunk(NamedTuple):
    """The tokens of a sequence that one step computes."""

    sequence: Sequence
    start: int
    stop: int
    pages: list[int]
    """The sequence may be cancelled, and give them up, before the step has been queued."""
    shape: StepShape
    """Of a step that has only this chunk."""

    @property
    def is_scored(self) -> bool:
        """Whether it needs the logits of all its tokens, and not only those of the last. It then runs alone."""
        return self.sequence.sampling.scores_prompt and self.start < self.sequence.prompt_length


class Batch(NamedTuple):
    shape: StepShape
    chunks: list[Chunk]
    is_chained: bool = False
    """Whether its tokens are those that the step before it chooses, and are still on the device."""

    @property
    def is_scored(self) -> bool:
        return self.chunks[0].is_scored

    @property
    def sequences(self) -> list[Sequence]:
        return [chunk.sequence for chunk in self.chunks]

    @property
    def picks(self) -> list[Pick]:
        if self.is_scored:
            ((sequence, start, stop, *_),) = self.chunks
            return [Pick(sequence, position + 1) for position in range(start, stop)]
        return [Pick(chunk.sequence, chunk.stop) for chunk in self.chunks]


class BatchLimits(NamedTuple):
    sequences: int
    tokens: int
    """In one step that prefills."""
    repeatable_rows: int
    """The size of every step in which repeatable sequences decode."""


class Scheduler:
    """Only the generation loop calls it."""

    def __init__(self, pages: Pages, limits: BatchLimits) -> None:
        self.pages = pages
        self.running: list[Sequence] = []
        """Those that hold pages, oldest first."""
        self.waiting_count = 0
        self.preemptions = 0
        self._waiting: dict[str, deque[Sequence]] = {}
        self._limits = limits
        self._steps = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self._waiting.setdefault(sequence.owner, deque()).append(sequence)
        self.waiting_count += 1

    def next_batch(self, under_way: Batch | None) -> Batch | None:
        """None if there is no work, or if the next step needs the results of the one that is under way."""
        for sequence in [own for own in self.running if own.is_over]:
            self._release(sequence)
        while not self._grow():
            if under_way:
                return None
            self._preempt(self.running[-1])
        self._admit()
        if not (ready := [own for own in self.running if not own.is_at_limit]):
            return None
        batch = self._batch(ready)
        if any(own.awaited for own in batch.sequences):
            if not (under_way and _can_follow(batch, under_way)):
                return None
            batch = batch._replace(is_chained=True)
        step = next(self._steps)
        for sequence, _, stop, _, _ in batch.chunks:
            sequence.awaited += stop == sequence.length
            sequence.computed, sequence.last_step = stop, step
        return batch

    def publish(self, chunk: Chunk) -> None:
        """Call it once the chunk's step has succeeded."""
        sequence = chunk.sequence
        for page in range(sequence.published, chunk.stop // PAGE_TOKENS):
            self.pages.publish(sequence.pages[page], sequence.key(page))
            sequence.published = page + 1

    def restart(self) -> None:
        """Forgets all that the cache holds. No step may be under way."""
        for sequence in self.running[::-1]:
            sequence.awaited = 0
            self._preempt(sequence)
        self.pages = Pages(self.pages.count)

    def _grow(self) -> bool:
        """Gives each running sequence a page for its next token. False if they run out."""
        for sequence in self.running:
            if sequence.length > len(sequence.pages) * PAGE_TOKENS and not sequence.is_at_limit:
                if not (page := self.pages.take(1)):
                    return False
                sequence.pages += page
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence is computed again when there is room. One that runs alone always fits."""
        self._release(sequence)
        self._waiting.setdefault(sequence.owner, deque()).appendleft(sequence)
        self.waiting_count += 1
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pages.release(sequence.pages)
        sequence.pages = []

    def _admit(self) -> None:
        """The owner with the fewest running sequences goes first."""
        while self._waiting and len(self.running) < self._limits.sequences:
            counts = Counter(own.owner for own in self.running)
            owner = min(self._waiting, key=lambda owner: (counts[owner], self._waiting[owner][0].arrived_at))
            queue = self._waiting[owner]
            if not (queue[0].is_over or self._start(queue[0])):
                return
            queue.popleft()
            self.waiting_count -= 1
            if not queue:
                del self._waiting[owner]

    def _start(self, sequence: Sequence) -> bool:
        """False if it must wait: for pages, or for another sequence that is about to compute its prefix."""
        # The last token is always computed, for its logits. Keys from another step would be rounded differently.
        reusable = 0 if sequence.sampling.is_repeatable or sequence.unscored else (sequence.length - 1) // PAGE_TOKENS
        prefix = list(itertools.takewhile(self.pages.__contains__, map(sequence.key, range(reusable))))
        if (page := len(prefix)) < reusable:
            computing = (own for own in self.running if own.published <= page < own.prompt_length // PAGE_TOKENS)
            if any(own.key(page) == sequence.key(page) for own in computing):
                return False
        # The running sequences each get room for another page, or they would soon preempt this one.
        if not (pages := self.pages.take(pages_for(sequence.length), prefix, spare=len(self.running))):
            return False
        sequence.pages, sequence.published, sequence.computed = pages, page, page * PAGE_TOKENS
        if not sequence.last_step:
            sequence.reused_tokens = sequence.computed
        self.running.append(sequence)
        return True

    def _batch(self, ready: list[Sequence]) -> Batch:
        leader, *others = map(self._chunk, sorted(ready, key=lambda own: own.last_step))
        kind, tokens, limits = _kind(leader), leader.shape.tokens, self._limits
        alike = [leader, *(own for own in others if _kind(own) == kind)]
        if leader.is_scored:
            rows = 1
        elif leader.sequence.sampling.is_repeatable:
            rows = limits.repeatable_rows if tokens == 1 else 1
        elif tokens == 1:
            rows = half_octave(len(alike))
        else:  # a row of padding would cost as much as a prompt
            rows = power_of_two_below(min(len(alike), limits.tokens // tokens))
        del alike[rows:]
        return Batch(StepShape(rows, tokens, max(own.shape.pages for own in alike)), alike)

    def _chunk(self, sequence: Sequence) -> Chunk:
        start, stop, most = sequence.computed, sequence.length, self._limits.tokens
        if sequence.sampling.is_repeatable:  # after a preemption, it repeats the steps that it took before
            stop = max(sequence.prompt_length, start + 1)
        if sequence.sampling.scores_prompt:
            most = min(most, _MOST_SCORED_TOKENS)
        stop = min(stop, start + most)
        return Chunk(sequence, start, stop, sequence.pages, _shape(stop - start, start > 0, pages_for(stop)))


@lru_cache(4096)
def _shape(count: int, has_past: bool, pages: int) -> StepShape:
    tokens = 1 if count == 1 else half_octave(count, _FEWEST_TOKENS)
    return StepShape(1, tokens, power_of_two(pages, _FEWEST_PAGES) if has_past or count == 1 else 0)


def _kind(chunk: Chunk) -> Hashable:
    """Chunks of one kind can share a step.

    A program computes each row alike, whatever the other rows hold, but two programs may round differently. So the
    programs that a repeatable sequence runs in follow from that sequence alone.
    """
    sequence, shape = chunk.sequence, chunk.shape
    if sequence.sampling.is_repeatable:
        return sequence.adapter, chunk.is_scored, shape, Features.of([sequence.sampling])
    return sequence.adapter, chunk.is_scored, shape.tokens, shape.pages > 0


def _can_follow(batch: Batch, under_way: Batch) -> bool:
    """Whether the device can feed one step's tokens to the next, so that it need not wait for the host."""
    return (
        batch.sequences == under_way.sequences
        and batch.shape.sequences == under_way.shape.sequences
        and not under_way.is_scored
        and all(own.awaited for own in batch.sequences)
    )
