"""Cuts dims into tiles. The CPU engine shares these functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core.layout import Dims

TILE_ELEMENTS = 2**16

Box = tuple[range, ...]
"""The indices that a tile covers on each axis."""


class Tiling(NamedTuple):
    """The dims of a sweep, and the shape of one tile."""

    dims: Dims
    shape: Dims

    @property
    def counts(self) -> Dims:
        return tuple(-(-dim // size) for dim, size in zip(self.dims, self.shape, strict=True))

    def tile(self, index: int) -> tuple[slice, ...]:
        places = np.unravel_index(index, self.counts)
        return tuple(slice(place * size, place * size + size) for place, size in zip(places, self.shape, strict=True))


def filled(dims: Dims, shape: Iterable[int], axes: Iterable[int], elements: int) -> Dims:
    """Widens `shape` along `axes`, one after another, until it holds about this many elements."""
    sizes = list(shape)
    for axis in axes:
        room = max(elements * sizes[axis] // math.prod(sizes), sizes[axis])
        sizes[axis] = -(-dims[axis] // -(-dims[axis] // room))  # tiles of equal size, with no tiny remainder
    return tuple(sizes)


def boxes(box: Box, shape: Dims, axes: Sequence[int]) -> Iterator[Box]:
    """Cuts `box` along `axes` into pieces no larger than `shape`, in row-major order."""
    if not axes:
        yield box
        return
    axis, size = axes[0], shape[axes[0]]
    for start in range(0, len(box[axis]), size):
        yield from boxes((*box[:axis], box[axis][start : start + size], *box[axis + 1 :]), shape, axes[1:])
