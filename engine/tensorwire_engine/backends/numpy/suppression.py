"""Non-maximum suppression in NumPy, a block of boxes at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.dtypes import Array

_BLOCK = 256
_RIVALS = 1024


def suppress(candidates: Array, corners: Array, thresholds: Array, kept: Array) -> None:
    for row, (threshold,) in enumerate(thresholds):
        with np.errstate(all="ignore"):
            places = _kept_places(candidates[row], corners[row], threshold, kept[row])
        places[:], kept[row, len(places) :] = candidates[row, places], -1


def _kept_places(candidates: Array, corners: Array, threshold: Any, places: Array) -> Array:
    """Fills the start of `places`, and returns that part."""
    count = 0
    for start in range(0, len(candidates), _BLOCK):
        block = start + np.flatnonzero(candidates[start : start + _BLOCK] >= 0)
        if not len(block):
            continue
        for first in range(0, count, _RIVALS):
            rivals = corners[places[first : min(first + _RIVALS, count)]]
            block = np.delete(block, _overlaps(corners[block], rivals, threshold)[0])
        winners, losers = _overlaps(corners[block], corners[block], threshold)
        is_kept, is_later = [True] * len(block), winners < losers
        for winner, loser in zip(winners[is_later].tolist(), losers[is_later].tolist(), strict=True):
            if is_kept[winner]:
                is_kept[loser] = False
        block = block[np.array(is_kept, bool)][: len(places) - count]
        places[count : count + len(block)] = block
        if (count := count + len(block)) == len(places):
            break
    return places[:count]


def _overlaps(first: Array, second: Array, threshold: Any) -> tuple[Array, Array]:
    """The pairs of indices whose boxes overlap by more than the threshold, ordered by the first index."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)
    rows, columns = np.divmod(
        np.flatnonzero((a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])), len(second) or 1
    )
    a, b = first.T[:, rows], b[:, columns]
    width, height = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    shared, both = width * height, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    exceeds = (width > 0) & (height > 0) & (shared / (both - shared) > threshold)
    return rows[exceeds], columns[exceeds]
