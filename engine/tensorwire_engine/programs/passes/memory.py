"""Allocates a program's intermediates in the scratchpad. Two share memory if their lifetimes do not overlap."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from .nodes import Value, aligned

_MOST_BITS = 2**13  # in a lifetime. In a longer program, a bit stands for several steps


class Arena(NamedTuple):
    offsets: dict[Value, int]
    used_bytes: list[int]
    """For each step, the offset at which the live values end. The step may use the scratchpad beyond it."""
    live_bytes: int
    """The peak of live bytes, which is a lower bound for any allocation."""


def allocate(steps: Sequence[Iterable[Value]], segment_bytes: float = math.inf) -> Arena:
    """Places the values from largest to smallest, each in the lowest gap that is free for its whole lifetime.

    `steps` has the values that each step touches. None that fits a segment straddles a multiple of `segment_bytes`.
    """
    firsts: dict[Value, int] = {}
    lasts: dict[Value, int] = {}
    for index, touched in enumerate(steps):
        for value in touched:
            if not value.slot:
                firsts.setdefault(value, index)
                lasts[value] = index
    grain = len(steps) // _MOST_BITS + 1
    spans: list[list[int]] = []
    """Each range of bytes that is in use, in order: its start, its end, and a bit for each time at which it is."""
    offsets, growth = {}, [0] * (len(steps) + 1)
    for value in sorted(firsts, key=lambda value: -value.desc.size_bytes):
        size, first, last = aligned(value.desc.size_bytes), firsts[value], lasts[value]
        life = (2 << last // grain) - (1 << first // grain)
        start = offsets[value] = _lowest_gap(spans, size, life, segment_bytes)
        place = bisect_left(spans, [start, start + size])
        if place < len(spans) and spans[place][:2] == [start, start + size]:
            spans[place][2] |= life
        else:
            spans.insert(place, [start, start + size, life])
        growth[first] += size
        growth[last + 1] -= size
    tops = _tops(spans, len(steps) // grain + 1)
    return Arena(offsets, [tops[index // grain] for index in range(len(steps))], max(accumulate(growth)))


def _lowest_gap(spans: list[list[int]], size: int, life: int, segment_bytes: float) -> int:
    gap, last_in_first_segment = 0, segment_bytes - size
    for start, end, times in spans:
        if end > gap and times & life:
            if start > gap and start >= gap + size:
                break
            gap = end
            if gap > last_in_first_segment and size <= segment_bytes < gap % segment_bytes + size:
                gap += int(segment_bytes - gap % segment_bytes)
    return gap


def _tops(spans: list[list[int]], count: int) -> list[int]:
    """For each time, where the highest span in use ends."""
    tops, covered = [0] * count, 0
    for _, end, times in sorted(spans, key=itemgetter(1), reverse=True):
        new, covered = times & ~covered, covered | times
        while new:
            time = new.bit_length() - 1
            tops[time], new = end, new ^ 1 << time
    return tops
