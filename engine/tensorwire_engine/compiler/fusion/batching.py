"""Gathers independent maps of one formula, such as the casts of all the weights, so that they share a launch."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

from ...core.symbolic import larger
from ...programs.passes.nodes import Value
from .graph import Task

_MOST_OPEN = 16


@dataclass
class _Batch:
    place: int
    """Among the batches."""
    highest: int
    """The most bytes that are alive at any time since."""


def batched(tasks: Sequence[Task]) -> list[list[Task]]:
    """A map moves up to an earlier one if its operands are ready there, and its results do not raise peak memory."""
    live = _live_bytes(tasks)
    peak = reduce(larger, live, 0)
    batches: list[list[Task]] = []
    made_in: dict[Value, int] = {}
    open_: dict[Hashable, _Batch] = {}
    for task, alive in zip(tasks, live, strict=True):
        formula = task.kernel.formula if task.kernel and task.kernel.is_map else None
        batch, size = open_.pop(formula, None), sum(value.desc.size_bytes for value in task.writes if not value.slot)
        if batch and batch.highest + size <= peak and all(made_in.get(own, -1) < batch.place for own in task.reads):
            for other in (batch, *open_.values()):
                other.highest += size
        else:
            batch = _Batch(len(batches), alive)
            batches.append([])
        batches[batch.place].append(task)
        for value in task.writes:
            made_in[value] = max(made_in.get(value, -1), batch.place)
        if formula:
            open_[formula] = batch
        if len(open_) > _MOST_OPEN:
            del open_[next(iter(open_))]
        for other in open_.values():
            other.highest = larger(other.highest, alive)
    return batches


def _live_bytes(tasks: Sequence[Task]) -> list[int]:
    """In the scratchpad, during each task."""
    lifetimes: dict[Value, list[int]] = {}
    for index, task in enumerate(tasks):
        for value in (*task.reads, *task.writes):
            if not value.slot:
                lifetimes.setdefault(value, [index, index])[1] = index
    changes = [0] * (len(tasks) + 1)
    for value, (first, last) in lifetimes.items():
        changes[first] += value.desc.size_bytes
        changes[last + 1] -= value.desc.size_bytes
    return list(itertools.accumulate(changes[:-1]))
