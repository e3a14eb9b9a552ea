"""Evenly spaced indices. Unlike Python's `range`, they keep a symbolic size symbolic."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Range:
    """`count` indices. Its constructors spell equal ranges alike: one of fewer than two indices has the step 1."""

    start: int
    count: int
    step: int = 1

    @classmethod
    def between(cls, start: int, stop: int) -> Range:
        """Its count is negative if `stop` is below `start`."""
        return cls(start, stop - start)

    @classmethod
    def whole(cls, size: int) -> Range:
        return cls(0, size)

    @classmethod
    def sliced(cls, size: int, start: int | None, stop: int | None, step: int | None) -> Range:
        """The indices of `range(size)[start:stop:step]`."""
        step = 1 if step is None else step
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def clamped(index: int | None, default: int) -> int:
            return default if index is None else max(index + size, low) if index < 0 else min(index, high)

        first, end = clamped(start, low if step > 0 else high), clamped(stop, high if step > 0 else low)
        count = -((first - end) // step)
        return cls(0, 0) if count <= 0 else cls(first, count, step if count > 1 else 1)

    @property
    def last(self) -> int:
        return self.start + (self.count - 1) * self.step

    @property
    def stop(self) -> int:
        """Right after the last index, in the direction of the step."""
        return self.last + (1 if self.step > 0 else -1)
