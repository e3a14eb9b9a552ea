"""Allocates a program's intermediates in the scratchpad. Two share memory if their lifetimes do not overlap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .nodes import Value, aligned


class Arena(NamedTuple):
    offsets: dict[Value, int]
    used_bytes: list[int]
    """For each step, the offset at which the live values end. The step may use the scratchpad beyond it."""
    live_bytes: int
    """The peak of live bytes, which is a lower bound for any allocation."""


def allocate(steps: Sequence[Iterable[Value]]) -> Arena:
    """Places the values from largest to smallest, each in the lowest gap that is free for its whole lifetime."""
    lifetimes: dict[Value, list[int]] = {}
    for index, touched in enumerate(steps):
        for value in touched:
            if not value.slot:
                lifetimes.setdefault(value, [index, index])[1] = index
    values = sorted(lifetimes, key=lambda value: -value.desc.size_bytes)
    # As floats, which cannot overflow: they are exact for every arena that a device could hold.
    sizes = np.array([aligned(value.desc.size_bytes) for value in values], np.float64)
    firsts, lasts = np.array([lifetimes[value] for value in values], np.int64).reshape(-1, 2).T
    starts = np.zeros_like(sizes)
    used_bytes, live = np.zeros((2, len(steps)))
    for count, (size, first, last) in enumerate(zip(sizes, firsts, lasts, strict=True)):
        overlapping = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
        overlapping = overlapping[np.argsort(starts[overlapping])]
        gaps = np.maximum.accumulate(np.append(0, starts[overlapping] + sizes[overlapping]))
        starts[count] = gaps[np.argmax(np.append(starts[overlapping], np.inf) - gaps >= size)]
        life = slice(first, last + 1)
        used_bytes[life] = np.maximum(used_bytes[life], starts[count] + size)
        live[life] += size
    return Arena(dict(zip(values, map(int, starts), strict=True)), list(map(int, used_bytes)), int(live.max(initial=0)))
