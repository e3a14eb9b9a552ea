"""Which of a program's launches may run side by side, on a device that can: those that share no memory."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np

_COLUMNS = 5


class Footprints:
    """The memory that each step of a program reads and writes. Any other primitive has none, and runs in order."""

    def __init__(self) -> None:
        self._buffers: dict[str, int] = {}
        self._rows = array("q")
        """For each range of bytes: its step's first launch, its buffer, start and end, and 1 if it is written."""
        self._steps: dict[int, int] = {}
        """For each launch, the first of its step."""

    def add(self, launches: range, ranges: Iterable[tuple[str, int, int, bool]]) -> None:
        """Each range is a buffer, an offset, a size and whether it is written. Aliases must have one name."""
        self._steps.update(dict.fromkeys(launches, launches.start))
        for buffer, offset, size, is_written in ranges if launches else ():
            number = self._buffers.setdefault(buffer, len(self._buffers))
            self._rows.extend((launches.start, number, offset, offset + size, is_written))

    def dependencies(self, launches: range) -> list[list[int]]:
        """For each of these launches, the places of the earlier ones that it must wait for. None implies another."""
        firsts = [self._steps.get(index) for index in launches]
        if None in firsts:
            return [[place - 1] * bool(place) for place in range(len(launches))]
        conflicts = self._conflicts(self._steps[launches.start], launches.stop)
        lasts: dict[int | None, int] = {}
        ancestors: list[int] = []  # a bit for each place
        found = []
        for place, first in enumerate(firsts):
            wanted = [lasts[first]] if first in lasts else [lasts[step] for step in conflicts.get(first, ())]
            direct, reached = [], 0
            for earlier in sorted(wanted, reverse=True):
                if not reached >> earlier & 1:
                    direct.append(earlier)
                    reached |= ancestors[earlier] | 1 << earlier
            found.append(direct)
            ancestors.append(reached)
            lasts[first] = place
        return found

    def _conflicts(self, first: int, stop: int) -> dict[int | None, set[int]]:
        """For each step in this range, the earlier ones that write what it uses, or read what it writes."""
        rows = np.frombuffer(self._rows, np.int64).reshape(-1, _COLUMNS)
        step, buffer, start, end, is_written = rows[slice(*rows[:, 0].searchsorted([first, stop]))].T
        found: dict[int | None, set[int]] = {}
        for row in np.flatnonzero(is_written):
            overlaps = (buffer == buffer[row]) & (start < end[row]) & (end > start[row]) & (step != step[row])
            for other in set(step[overlaps].tolist()):
                earlier, later = sorted((other, int(step[row])))
                found.setdefault(later, set()).add(earlier)
        return found
