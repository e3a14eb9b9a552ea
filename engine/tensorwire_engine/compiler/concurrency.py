"""Which of a program's launches may run side by side, on a device that can: those that share no memory."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable

import numpy as np

_COLUMNS = 5
_MOST_COMPARISONS = 2**22  # beyond that, as with thousands of tensors in one step, launches run in order


class Footprints:
    """The memory that each step of a program reads and writes. Any other primitive has none, and runs in order."""

    def __init__(self) -> None:
        self._buffers: dict[str, int] = {}
        self._rows = array("q")
        """For each range of bytes: its step, its buffer, its start and end, and 1 if it is written."""
        self._steps: dict[int, int] = {}
        """The step of each launch."""
        self._count = 0

    def add(self, launches: range, ranges: Iterable[tuple[str, int, int, bool]]) -> None:
        """Each range is a buffer, an offset, a size and whether it is written. Aliases must have one name."""
        if launches:
            self._steps.update(dict.fromkeys(launches, self._count))
            for buffer, offset, size, is_written in ranges:
                number = self._buffers.setdefault(buffer, len(self._buffers))
                self._rows.extend((self._count, number, offset, offset + size, is_written))
            self._count += 1

    def dependencies(self, launches: range) -> list[tuple[int, int]]:
        """Pairs of places among these launches, of which the second must wait for the first. None implies another."""
        steps = [self._steps.get(index, -1) for index in launches]
        if -1 in steps or not (conflicts := self._conflicts(steps[0], steps[-1] + 1)):
            return list(itertools.pairwise(range(len(launches))))
        lasts: list[int] = []  # for each step so far, the place of its last launch
        ancestors: list[int] = []  # and a bit for itself and each step that it waits for
        edges = []
        for place, step in enumerate(own - steps[0] for own in steps):
            if step < len(lasts):
                edges.append((place - 1, place))
                lasts[step] = place
                continue
            wanted, reached = conflicts[step], 1 << step
            while wanted := wanted & ~reached:
                latest = wanted.bit_length() - 1
                edges.append((lasts[latest], place))
                reached |= ancestors[latest]
            lasts.append(place)
            ancestors.append(reached)
        return edges

    def _conflicts(self, first: int, stop: int) -> list[int] | None:
        """For each of these steps, a bit for each earlier one that writes what it uses, or reads what it writes."""
        rows = np.frombuffer(self._rows, np.int64).reshape(-1, _COLUMNS)
        rows = rows[slice(*rows[:, 0].searchsorted([first, stop]))]
        step, buffer, start, end, _ = rows.T
        writer, target, low, high, _ = rows[rows[:, -1] == 1].T[..., None]
        if len(writer) * len(step) > _MOST_COMPARISONS:
            return None
        writes, uses = np.nonzero((buffer == target) & (start < high) & (end > low))
        meet = np.zeros((stop - first, stop - first), bool)
        meet[writer[writes, 0] - first, step[uses] - first] = True
        bits = np.packbits(np.tril(meet | meet.T, -1), axis=1, bitorder="little")
        return [int.from_bytes(row, "little") for row in bits]
