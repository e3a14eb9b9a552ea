"""Allocates a program's intermediates in the scratchpad. Two share memory if their lifetimes do not overlap."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress, count
from operator import itemgetter
from typing import NamedTuple

from .nodes import Value, aligned

_MOST_BITS = 2**13  # in a lifetime. In a longer program, a bit stands for several steps
_OVERLAP = 6  # the steps that may run beside a side step
_SHARE_OF_PEAK = 0.95  # the rest is for the gaps between values
_SCRATCH_OF_OTHERS = 2**24  # a side step's own scratch starts this far above that of the steps beside it


class Arena(NamedTuple):
    offsets: dict[Value, int]
    used_bytes: list[int]
    """For each step, the offset at which the live values end. The step may use the scratchpad beyond it."""
    live_bytes: int
    """The peak of live bytes, which is a lower bound for any allocation."""


def allocate(
    steps: Sequence[Iterable[Value]], segment_bytes: float = math.inf, are_aside: Sequence[bool] = ()
) -> Arena:
    """Places the values from largest to smallest, each in the lowest gap that is free for its whole lifetime.

    `steps` has the values that each step touches. None that fits a segment straddles a multiple of `segment_bytes`.
    `are_aside` marks the steps that may run beside the next few, which should therefore not reuse their memory.
    """
    firsts: dict[Value, int] = {}
    lasts: dict[Value, int] = {}
    for index, touched in enumerate(steps):
        for value in touched:
            if not value.slot:
                firsts.setdefault(value, index)
                lasts[value] = index
    growth = [0] * (len(steps) + 1)
    for value, first in firsts.items():
        growth[first] += aligned(value.desc.size_bytes)
        growth[lasts[value] + 1] -= aligned(value.desc.size_bytes)
    live = list(accumulate(growth))
    peak = max(live)
    if any(are_aside):
        _prolong(lasts, steps, are_aside, live)
    grain = len(steps) // _MOST_BITS + 1
    spans: list[list[int]] = []
    """Each range of bytes that is in use, in order: its start, its end, and a bit for each time at which it is."""
    offsets = {}
    for value in sorted(firsts, key=lambda value: -value.desc.size_bytes):
        size, first, last = aligned(value.desc.size_bytes), firsts[value], lasts[value]
        life = (2 << last // grain) - (1 << first // grain)
        start = offsets[value] = _lowest_gap(spans, size, life, segment_bytes)
        place = bisect_left(spans, [start, start + size])
        if place < len(spans) and spans[place][:2] == [start, start + size]:
            spans[place][2] |= life
        else:
            spans.insert(place, [start, start + size, life])
    tops = _tops(spans, len(steps) // grain + 1)
    used, highest = [tops[index // grain] for index in range(len(steps))], max(tops)
    for index in compress(count(), are_aside):
        used[index] = min(max(used[index : index + _OVERLAP + 1]) + _SCRATCH_OF_OTHERS, highest)
    return Arena(offsets, used, peak)


def _prolong(
    lasts: dict[Value, int], steps: Sequence[Iterable[Value]], are_aside: Sequence[bool], live: list[int]
) -> None:
    """Keeps the values of the side steps alive for longer, wherever that stays below the peak of `live` bytes."""
    ceiling = max(live) * _SHARE_OF_PEAK
    for index in compress(count(), are_aside):
        for value in filter(lasts.__contains__, steps[index]):
            size, end = value.desc.size_bytes, min(index + _OVERLAP, len(steps) - 1)
            while lasts[value] < end and live[lasts[value] + 1] + size <= ceiling:
                lasts[value] += 1
                live[lasts[value]] += size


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


def _tops(spans: list[list[int]], length: int) -> list[int]:
    """For each time, where the highest span in use ends."""
    tops, covered = [0] * length, 0
    for _, end, times in sorted(spans, key=itemgetter(1), reverse=True):
        new, covered = times & ~covered, covered | times
        while new:
            time = new.bit_length() - 1
            tops[time], new = end, new ^ 1 << time
    return tops
