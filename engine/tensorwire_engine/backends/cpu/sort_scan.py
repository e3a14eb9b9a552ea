"""Sorts, scans and locates in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...compiler.device import Buffers, Launch, Queue
from ...compiler.sort_scan import Locate, Pass, Scan, Sort
from ...compiler.view import View
from ...core.dtypes import Array
from .threads import Threads
from .tiling import TILE_ELEMENTS, Tiling, filled

_SHORTEST_PIECE = 256  # NumPy pays for each line that it accumulates
_NARROWEST_TILE = 128  # and for each row that it picks


def compile_pass(job: Pass, threads: Threads) -> Launch:
    """Tiles hold whole lines along axis 1, and so do not depend on each other."""
    dims = job[0].dims
    work: Callable[..., None]
    match job:
        case Sort():
            work, least = _sort, dims[1:]
        case Locate():
            work, least = _locate, dims[1:]
        case Scan():
            work, least = _sum_runs if job.keys else _scan, (dims[1], min(dims[2], _NARROWEST_TILE))
    tiles = Tiling(dims, filled(dims, (1, *least), reversed(range(len(dims))), TILE_ELEMENTS))

    def run_tile(arrays: list[Array], index: int) -> None:
        rows, _, *columns = tiles.tile(index)
        work(*(array[(rows, slice(None), *columns)[: array.ndim]] for array in arrays))

    def run(_: Queue, buffers: Buffers) -> None:
        threads.run(partial(run_tile, [_array(view, buffers) for view in job if view]), math.prod(tiles.counts))

    return Launch(type(job).__name__.lower(), run)


def _array(view: View, buffers: Buffers) -> Array:
    return np.ndarray(view.dims, view.dtype.numpy, buffers[view.buffer], view.offset * view.dtype.itemsize)


def _sort(keys: Array, sorted_keys: Array, origins: Array) -> None:
    length, kept = keys.shape[1], origins.shape[1]
    least, bits = int(keys.min()), (length - 1).bit_length()
    if (int(keys.max()) - least) << bits < 2**63:
        # With its place in the low bits no key has an equal, and NumPy's far faster unstable methods will do.
        packed = (keys - least) << bits | np.arange(length)
        if kept < length:
            packed.partition(kept - 1)
        origins[:] = np.sort(packed[:, :kept]) & (1 << bits) - 1
    else:
        origins[:] = np.argsort(keys, kind="stable")[:, :kept]
    sorted_keys[:] = np.take_along_axis(keys, origins, 1)


def _scan(values: Array, sums: Array) -> None:
    wide = np.result_type(values, np.int64)  # f32 is summed in f64
    step = max(TILE_ELEMENTS // values[:, 0].size, _SHORTEST_PIECE)
    carried = np.zeros_like(values[:, 0], wide)
    for start in range(0, values.shape[1], step):
        piece = values[:, start : start + step].astype(wide)
        piece[:, 0] += carried
        sums[:, start : start + step] = np.cumsum(piece, 1, out=piece)
        carried = piece[:, -1]


def _sum_runs(values: Array, sums: Array, keys: Array) -> None:
    """Pairwise: in each round, every other sum of a run, counted from its end, takes in the one before it."""
    sums[:] = values
    lines = sums.reshape(-1, sums.shape[2])  # a view: tiles hold whole rows
    ends = np.flatnonzero(_is_end(keys))
    lengths = np.diff(ends, prepend=-1)
    places = np.arange(keys.size)
    after = np.repeat(ends, lengths) - places
    before = np.repeat(lengths, lengths) - 1 - after
    gap = 1
    while len(places := places[(before[places] >= gap) & (after[places] & gap == 0)]):
        lines[places] += lines[places - gap]
        gap *= 2


def _locate(keys: Array, ends: Array) -> None:
    rows, places = np.nonzero(_is_end(keys) & (keys >= 0) & (keys < ends.shape[1]))
    ends[rows, keys[rows, places]] = places


def _is_end(keys: Array) -> Array:
    is_end = np.ones(keys.shape, np.bool_)
    is_end[:, :-1] = keys[:, :-1] != keys[:, 1:]
    return is_end
