"""Decides which of a tape's numbers are built into its program, and which are sent with each call."""

from __future__ import annotations

import numpy as np

from tensorwire_engine.core.dtypes import Array

FIXED = -1


class Feeding:
    """A number is built in until it is seen to change. Fed numbers that have always been equal share one slot.

    An optimizer passes the same step size for each parameter, so sharing keeps its program small. Numbers are compared
    by their bits, which tells 0 from −0 and makes NaN equal to itself.
    """

    def __init__(self, numbers: Array, is_fed: Array, earlier_slots: Array) -> None:
        self._bits = numbers.view(np.int64)
        self._fixed, self._fed = np.flatnonzero(~is_fed), np.flatnonzero(is_fed)
        histories = np.stack([earlier_slots, self._bits], 1)[self._fed]
        _, firsts, slots = np.unique(histories, axis=0, return_index=True, return_inverse=True)
        self._sources = self._fed[firsts]
        """For each slot, the position of a number that fills it."""
        self._equals = self._sources[slots.ravel()]
        self.count = len(firsts)
        self.slots = np.full(len(numbers), FIXED)
        self.slots[self._fed] = slots.ravel()

    @classmethod
    def first(cls, numbers: Array, expected_to_change: Array) -> Feeding:
        return cls(numbers, expected_to_change, np.zeros(len(numbers), np.int64))

    def fits(self, numbers: Array) -> bool:
        bits = numbers.view(np.int64)
        return bool((bits == self._bits)[self._fixed].all() and (bits[self._fed] == bits[self._equals]).all())

    def widened(self, numbers: Array) -> Feeding:
        """One that fits these numbers, and all that this one fits."""
        was_fed = self.slots != FIXED
        _, values = np.unique(self._bits, return_inverse=True)
        histories = np.where(was_fed, self.slots, self.count + values)
        return Feeding(numbers, was_fed | (numbers.view(np.int64) != self._bits), histories)

    def fed(self, numbers: Array) -> Array:
        return numbers[self._sources]
