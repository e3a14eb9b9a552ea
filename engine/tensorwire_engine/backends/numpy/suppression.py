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
            block = block[~_overlaps(corners[block], rivals, threshold).any(1)]
        block = block[_survivors(_overlaps(corners[block], corners[block], threshold))][: len(places) - count]
        places[count : count + len(block)] = block
        if (count := count + len(block)) == len(places):
            break
    return places[:count]


def _survivors(overlaps: Array) -> list[int]:
    """Visits the boxes in order. Each row of the matrix becomes a set of bits."""
    kept, struck = [], 0
    for place, row in enumerate(np.packbits(overlaps, 1, bitorder="little")):
        if not struck >> place & 1:
            kept.append(place)
            struck |= int.from_bytes(row.tobytes(), "little")
    return kept


def _overlaps(first: Array, second: Array, threshold: Any) -> Array:
    """For each pair of boxes, whether they overlap by more than the threshold."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)
    shared, height = (np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]) for axis in range(2))
    do_meet = (shared > 0) & (height > 0)
    shared *= height
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    union -= shared
    shared /= union
    return np.asarray(do_meet & (shared > threshold))
