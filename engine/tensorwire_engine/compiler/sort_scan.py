"""Sorts, scans and locates: no sweep can do them, because a result depends on its neighbours, or its address on data.

Their tensors are dense, row-major and never empty. Sweeps prepare and finish them, so these jobs meet no layout, and
no dtype but f32, f64 and s64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..core.memory import MemoryDesc
from .view import View


class Sort(NamedTuple):
    """Puts each row of `keys`, s64 `[rows, length]`, in ascending order. Equal keys keep their order."""

    keys: View
    sorted_keys: View
    """s64 `[rows, kept]`: only so many of the smallest are wanted."""
    origins: View
    """Likewise: where in its row each of those was."""


class Scan(NamedTuple):
    """Running sums along the middle axis of `[rows, length, width]`, in an order that the dims alone decide.

    The error of an f32 sum grows no faster than the logarithm of the length. An s64 sum wraps around.
    """

    values: View
    sums: View
    """May be `values` itself."""
    keys: View | None = None
    """Sorted s64 `[rows, length]`. Each run of equal keys is summed apart, and only its last sum is defined."""


class Locate(NamedTuple):
    """Notes where each run of equal keys ends in a row of `keys`, sorted s64 `[rows, length]`."""

    keys: View
    ends: View
    """s64 `[rows, slots]`, by key. Keys outside it are passed over, and slots that no key names stay as they are."""


Pass = Sort | Scan | Locate
Book = Callable[[MemoryDesc], View]
"""Gives a pass room in the scratchpad."""
