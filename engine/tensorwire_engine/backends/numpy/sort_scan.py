"""Sorts, scans and locates in NumPy.

The memory ledger does not see NumPy's temporaries, so none is larger than a few tiles, however long a row is. A sort
that needs more room books it in the scratchpad.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ...compiler.device import Buffers, Launch, PythonLaunch, Queue
from ...compiler.sort_scan import Book, Locate, Scan, Sort, Suppress, views_of
from ...compiler.view import View
from ...core.dtypes import Array, DType
from ...core.memory import MemoryDesc
from .suppression import suppress
from .tiling import TILE_ELEMENTS, Tiling, filled

_SHORTEST_PIECE = 256  # NumPy has a fixed cost for each line that it accumulates
_NARROWEST_TILE = 128  # and for each row that it indexes
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

RunTasks = Callable[[Callable[[int], None], int], None]
"""Calls a task for each index below a count, in any order."""


def compile_sort_scan(job: Sort | Scan | Locate | Suppress, book: Book, run_tasks: RunTasks) -> Launch:
    """Each tile holds whole lines along axis 1, so tiles are independent and may run in parallel."""
    dims, views = job[0].dims, views_of(job)
    work: Callable[..., None]
    least = dims[1:]
    match job:
        case Sort() if dims[1] <= TILE_ELEMENTS:
            work = _sort
        case Sort() if job.origins.dims[1] <= TILE_ELEMENTS:
            work = _select_smallest
        case Sort():
            work = _sort_in_scratch
            views += [book(MemoryDesc(dims, DType.S64)) for _ in range(2)]
        case Locate():
            work = _locate
        case Suppress():
            work = suppress
        case Scan():
            work = partial(_reduce_runs, _UFUNCS[job.combine]) if job.keys else _scan
            least = dims[1], min(dims[2], _NARROWEST_TILE)
    tiles = Tiling(dims, filled(dims, (1, *least), reversed(range(len(dims))), TILE_ELEMENTS))

    def run_tile(arrays: list[Array], index: int) -> None:
        rows, _, *columns = tiles.tile(index)
        work(*(array[(rows, slice(None), *columns)[: array.ndim]] for array in arrays))

    def run(_: Queue, buffers: Buffers) -> None:
        run_tasks(partial(run_tile, [_array(view, buffers) for view in views]), math.prod(tiles.counts))

    return PythonLaunch(type(job).__name__.lower(), run, [view.buffer for view in views])


def _array(view: View, buffers: Buffers) -> Array:
    return np.ndarray(view.dims, view.dtype.numpy, buffers[view.buffer], view.offset * view.dtype.itemsize)


def _pieces(array: Array) -> Iterator[slice]:
    """Cuts axis 1 into pieces of about one tile."""
    length, step = array.shape[1], max(TILE_ELEMENTS // array[:, 0].size, _SHORTEST_PIECE)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _sort(keys: Array, sorted_keys: Array, origins: Array) -> None:
    """For rows of about one tile or less."""
    length, kept = keys.shape[1], origins.shape[1]
    least, bits = int(keys.min()), (length - 1).bit_length()
    if (int(keys.max()) - least) << bits < 2**63:
        # With its index in the low bits every key is distinct, so NumPy's much faster unstable sorts will do.
        packed = (keys - least) << bits | np.arange(length)
        if kept < length:
            packed.partition(kept - 1)
        origins[:] = np.sort(packed[:, :kept]) & (1 << bits) - 1
    else:
        origins[:] = np.argsort(keys, kind="stable")[:, :kept]
    sorted_keys[:] = np.take_along_axis(keys, origins, 1)


def _select_smallest(keys: Array, sorted_keys: Array, origins: Array) -> None:
    """For few results from a long row: merges each piece of the row with the smallest keys so far."""
    kept = origins.shape[1]
    _sort(keys[:, :kept], sorted_keys, origins)
    for start in range(kept, keys.shape[1], TILE_ELEMENTS):
        candidates = np.concatenate([sorted_keys, keys[:, start : start + TILE_ELEMENTS]], axis=1)
        chosen = np.empty_like(origins)
        _sort(candidates, sorted_keys, chosen)
        earlier = np.take_along_axis(origins, np.minimum(chosen, kept - 1), 1)
        origins[:] = np.where(chosen < kept, earlier, chosen - kept + start)


def _sort_in_scratch(keys: Array, sorted_keys: Array, origins: Array, *scratch: Array) -> None:
    """For many results from one long row: a radix sort, lowest digit first, whose every pass sorts in place.

    A digit is as wide as fits in 64 bits beside an index, so the keys of f32 values need only one pass.
    """
    (row,), pieces = keys, list(_pieces(keys))
    order, packed = (array[0].view(np.uint64) for array in scratch)
    least, index_bits = int(row.min()), (len(row) - 1).bit_length()
    for piece in pieces:
        order[piece] = np.arange(piece.start, piece.stop, dtype=np.uint64)
    for shift in range(0, (int(row.max()) - least).bit_length(), 64 - index_bits):
        for piece in pieces:
            digits = (row[order[piece]] - least).view(np.uint64) >> shift
            packed[piece] = digits << index_bits | np.arange(piece.start, piece.stop, dtype=np.uint64)
        packed.sort()
        for piece in pieces:
            packed[piece] = order[packed[piece] & (1 << index_bits) - 1]
        order, packed = packed, order
    for piece in _pieces(origins):
        origins[0, piece], sorted_keys[0, piece] = order[piece], row[order[piece]]


def _scan(values: Array, sums: Array) -> None:
    wide = np.result_type(values, np.int64)  # f32 is summed in f64
    carried = np.zeros_like(values[:, 0], wide)
    for piece in _pieces(values):
        running = values[:, piece].astype(wide)
        running[:, 0] += carried
        sums[:, piece] = np.cumsum(running, 1, out=running)
        carried = running[:, -1]


@np.errstate(all="ignore")
def _reduce_runs(combine: np.ufunc, values: Array, sums: Array, keys: Array) -> None:
    """Leaves the result of each run of equal keys at its end. A run that spans pieces is carried across them in f64."""
    rows = np.arange(len(keys))
    carried = np.zeros_like(values[:, 0], np.result_type(values, np.int64))
    for piece in _pieces(values):
        own, is_end = values[:, piece].copy(), _is_end(keys[:, piece])
        _reduce_runs_pairwise(combine, own, is_end)
        first_end, last = is_end.argmax(1), own[:, -1].astype(carried.dtype)
        if piece.start:
            continues = keys[:, piece.start] == keys[:, piece.start - 1]
            total = combine(carried, own[rows, first_end])
            own[rows[continues], first_end[continues]] = total[continues]
            last = np.where((continues & (first_end == is_end.shape[1] - 1))[:, None], total, last)
        sums[:, piece], carried = own, last


def _reduce_runs_pairwise(combine: np.ufunc, values: Array, is_end: Array) -> None:
    """In place. In each round, every other partial result of a run, counted from its end, takes in the one before."""
    lines = values.reshape(-1, values.shape[2])
    ends = np.flatnonzero(is_end)
    lengths = np.diff(ends, prepend=-1)
    places = np.arange(is_end.size)
    after = np.repeat(ends, lengths) - places
    before = np.repeat(lengths, lengths) - 1 - after
    gap = 1
    while len(places := places[(before[places] >= gap) & (after[places] & gap == 0)]):
        lines[places] = combine(lines[places], lines[places - gap])
        gap *= 2


def _locate(keys: Array, ends: Array) -> None:
    """A run that spans pieces is noted in each, and its true end last."""
    for piece in _pieces(keys):
        own = keys[:, piece]
        rows, places = np.nonzero(_is_end(own) & (own >= 0) & (own < ends.shape[1]))
        ends[rows, own[rows, places]] = places + piece.start


def _is_end(keys: Array) -> Array:
    is_end = np.ones(keys.shape, np.bool_)
    is_end[:, :-1] = keys[:, :-1] != keys[:, 1:]
    return is_end
