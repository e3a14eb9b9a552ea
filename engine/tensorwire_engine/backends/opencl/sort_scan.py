"""Fits the jobs of `compiler/sort_scan.py` to kernels/merge.cl, scan.cl, locate.cl, suppress.cl and append.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.sort_scan import Append, Book, Locate, Scan, Sort, SortScanJob, Suppress
from ...compiler.view import View
from ...core.dtypes import DType
from ...core.memory import MemoryDesc
from .skeleton import GROUP, WORDS, Offset, Recipe, define, power_of_two_above

_FIRST_WAYS = 16  # runs of one key take no searching
_WAYS = 4
_ITEMS = 8
_COLUMNS = 32
_OWNERS = 251  # of the slots of a cache. A prime, so that the same place in different pages has different owners
_SUMMED = {DType.F32: "float", DType.F64: "double", DType.S64: "ulong"}
_COMBINED = {
    "add": "((a) + (b))",
    "mul": "((a) * (b))",
    "max": "((a) > (b) || (a) != (a) ? (a) : (b))",
    "min": "((a) < (b) || (a) != (a) ? (a) : (b))",
}


def recipes(job: SortScanJob, book: Book) -> list[Recipe]:
    match job:
        case Sort():
            return list(_sort(job, book))
        case Scan():
            return list(_scan(job, book))
        case Locate():
            return [_recipe("locate", job, [*job.keys.dims, job.ends.dims[1]], job.keys.elements)]
        case Suppress():
            (rows, length), macros = job.candidates.dims, {"value_t": _SUMMED[job.corners.dtype]}
            return [_recipe("suppress", job, [length, job.kept.dims[1]], rows * GROUP, macros)]
        case Append():
            return [_append(job)]


def _append(job: Append) -> Recipe:
    """Moves the widest words that are aligned in every tensor."""
    pages, _, heads, page_size, width = job.after.dims
    size, pitches = job.after.dtype.itemsize, [job.key.strides[0], job.value.strides[0]]
    word = math.gcd(16 // size, width, *pitches, *(view.offset for view in (job.key, job.value, job.before, job.after)))
    in_bytes = [view._replace(dtype=DType.U8, offset=view.offset * view.dtype.itemsize) for view in job]
    sizes = [
        job.slots.elements,
        *(pitch // word for pitch in pitches),
        pages * page_size,
        page_size,
        heads,
        width // word,
    ]
    macros = {"word_t": WORDS[word * size], "OWNERS": _OWNERS}
    return _recipe("append", in_bytes, sizes, _OWNERS * GROUP, macros)._replace(is_table_by_value=True)


class _Round(NamedTuple):
    """The sizes in the table of merge.cl."""

    length: int
    run: int
    ways: int
    merged_length: int
    merged_run: int


def _rounds(length: int, kept: int) -> Iterator[_Round]:
    """No run keeps more than is wanted, so a row shrinks with each round once its runs are that long."""
    run, ways = 1, _FIRST_WAYS
    while True:
        merged_run = min(run * ways, kept)
        whole, rest = divmod(length, run * ways)
        merged_length = whole * merged_run + min(rest, merged_run)
        yield _Round(length, run, ways, merged_length, merged_run)
        if length <= run * ways:
            return
        length, run, ways = merged_length, merged_run, _WAYS


def _sort(job: Sort, book: Book) -> Iterator[Recipe]:
    rows, length = job.keys.dims
    rounds = list(_rounds(length, job.origins.dims[1]))
    spare = [[book(MemoryDesc([rows, own.merged_length], DType.S64)) for _ in range(2)] for own in rounds[:-1][:2]]
    source = [job.keys, job.keys]
    for index, sizes in enumerate(rounds):
        target = [job.sorted_keys, job.origins] if index + 1 == len(rounds) else spare[index % 2]
        yield _recipe("merge", [*source, *target], [rows, *sizes, not index], rows * sizes.length)
        source = target


def _scan(job: Scan, book: Book, key_step: int = 1) -> Iterator[Recipe]:
    rows, length, width = job.values.dims
    columns = min(power_of_two_above(width), _COLUMNS)
    team = min(power_of_two_above(-(-length // _ITEMS)), GROUP // columns)
    pieces = -(-length // (team * _ITEMS))
    totals = book(MemoryDesc([rows, pieces, width], job.values.dtype)) if pieces > 1 else job.sums
    keys = job.keys or job.values  # a kernel's every pointer needs a buffer
    sizes = [rows, length, width, pieces, team, columns, keys.dims[1], key_step]
    is_ordering = job.combine in ("max", "min")
    macros = {
        "ITEMS": _ITEMS,
        "value_t": "long" if job.values.dtype is DType.S64 and is_ordering else _SUMMED[job.values.dtype],
        "COMBINE(a, b)": _COMBINED[job.combine],
        "HAS_KEYS": int(job.keys is not None),
    }

    def launch(stores_totals: bool) -> Recipe:
        views = [job.values, job.sums, totals, keys]
        return _recipe("scan", views, [*sizes, stores_totals], rows * pieces * width * team, macros)

    if pieces > 1:
        yield launch(stores_totals=True)
        yield from _scan(job._replace(values=totals, sums=totals), book, key_step * team * _ITEMS)
    yield launch(stores_totals=False)


def _recipe(
    kernel: str, views: Sequence[View], sizes: Sequence[int], work_items: int, macros: Mapping[str, object] = {}
) -> Recipe:
    prelude = "".join(f"{define(name, value)}\n" for name, value in {"GROUP": GROUP, **macros}.items())
    table = np.array([*(view.offset for view in views), *sizes], np.uint64)
    buffers = [view.buffer for view in views]
    offsets = [Offset(word, view.buffer, view.dtype.itemsize) for word, view in enumerate(views)]
    return Recipe(kernel, "general", prelude, {}, table, buffers, -(-work_items // GROUP), offsets=offsets)
