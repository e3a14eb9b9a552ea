"""The jobs that no sweep can express, because a result depends on its neighbours, or its address on data.

Their tensors are never empty and, unless a job says otherwise, are dense, row-major, and f32, f64 or s64. Sweeps
convert their inputs and outputs, so these jobs need to handle nothing else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from ..core.memory import MemoryDesc
from .view import View

Combine = Literal["add", "mul", "max", "min"]


class Sort(NamedTuple):
    """Sorts each row of `keys`, s64 `[rows, length]`, in ascending order. The sort is stable."""

    keys: View
    sorted_keys: View
    """s64 `[rows, kept]`: the `kept` smallest keys of each row."""
    origins: View
    """s64 `[rows, kept]`: each of those keys' original index in its row."""


class Scan(NamedTuple):
    """Running sums along the middle axis of `[rows, length, width]`, in an order that depends only on the dims.

    The error of an f32 sum grows no faster than the logarithm of the length. An s64 sum wraps around.
    """

    values: View
    sums: View
    """May be `values` itself."""
    keys: View | None = None
    """Sorted s64 `[rows, length]`, for a segmented sum. Only the last sum in each run of equal keys is defined."""
    combine: Combine = "add"
    """For a scan with `keys`: what takes the place of the sum. In `max` and `min`, NaN wins."""


class Locate(NamedTuple):
    """Records where each run of equal keys ends in a row of `keys`, which is sorted s64 `[rows, length]`."""

    keys: View
    ends: View
    """s64 `[rows, slots]`, indexed by key. Keys out of range are skipped, and slots with no key are left unchanged."""


class Suppress(NamedTuple):
    """Visits each row's boxes in order, and keeps those that overlap no kept one by more than the row's threshold."""

    candidates: View
    """s64 `[rows, length]`: each box's index, or −1 for one to skip. The job may overwrite it."""
    corners: View
    """`[rows, length, 4]`: each box's two lower coordinates, then its two upper ones."""
    thresholds: View
    """`[rows, 1]`, for the intersection over union. It has the dtype of `corners`."""
    kept: View
    """s64 `[rows, most]`: the indices of the first boxes that are kept, and then −1."""


class Append(NamedTuple):
    """Writes tokens into a paged cache, as the kind `cache_append` defines it. It moves bits, of any one dtype."""

    key: View
    """`[T, H, E]`, like `value`. The tokens may be any stride apart."""
    value: View
    slots: View
    """s32 `[T]`."""
    before: View
    after: View
    """`[pages, 2, H, B, E]`. It first becomes a copy of `before`, unless the two turn out to be the same memory."""


SortScanJob = Sort | Scan | Locate | Suppress | Append
Book = Callable[[MemoryDesc], View]
"""Allocates a job's temporary tensor in the scratchpad."""


def views_of(job: SortScanJob) -> list[View]:
    return [field for field in job if isinstance(field, View)]
