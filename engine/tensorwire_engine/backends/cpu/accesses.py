"""Decides how a compiled nest reaches memory: which loads its copies share, which bounds need no test, and what is
prefetched or bypasses the cache. None of it changes a result.
"""

from __future__ import annotations

import itertools
import math

from ...core.layout import Dims
from ..numpy.device import CACHE_LINE
from .loop_order import LoopOrder
from .loops.vectors import Spacing
from .routine import LOCAL
from .steps import Access, Step

_PREFETCH_BYTES = 2048  # and twice this with AVX-512, whose loops reach memory at twice the rate
_CACHED_BYTES = 2**18  # a tensor this small is not worth prefetching
_UNCACHED_BYTES = 2**24  # a result this large would push its own start out of the cache


def _offsets(order: LoopOrder, step: Step, access: Access) -> dict[Dims, int]:
    """For each copy of the step, by its index along each of the step's unrolled axes: how far it moves the access."""
    axes = [axis for axis in order.unrolled if axis in step.axes]
    copies = itertools.product(*(range(order.unrolled[axis]) for axis in axes))
    return {copy: sum(index * access.strides[axis] for axis, index in zip(axes, copy, strict=True)) for copy in copies}


def twins(order: LoopOrder, load: Step) -> dict[Dims, Dims]:
    """The copies of a load that read what an earlier copy does, as those of overlapping windows do."""
    if any(test.op != "is_inside" for test in load.tests) or load.offset or order.spacing(load) is Spacing.TRANSPOSED:
        return {}
    moves = [_offsets(order, load, access) for access in (load.data, *(test.data[0] for test in load.tests))]
    first: dict[Dims, Dims] = {}
    found = {copy: first.setdefault(tuple(own[copy] for own in moves), copy) for copy in moves[0]}
    return {copy: twin for copy, twin in found.items() if twin != copy}


def always_inside(order: LoopOrder, test: Step) -> list[Dims]:
    """The copies of a bounds test that never fail, such as the one for a window's middle tap."""
    position, extent = test.data
    moves = [stride * (order.dims[axis] - order.unrolled.get(axis, 1)) for axis, stride in enumerate(position.strides)]
    least, most = (position.offset + sum(pick(move, 0) for move in moves) for pick in (min, max))
    return [copy for copy, offset in _offsets(order, test, position).items() if -least <= offset < extent - most]


def bypasses_cache(order: LoopOrder, step: Step) -> bool:
    """Such stores pay only if they fill whole lines in quick succession."""
    if step.op != "store" or order.spacing(step) is not Spacing.ADJACENT or order.column in order.ragged:
        return False
    access, innermost = step.data, (order.inner or order.outer)[-1]
    written = math.prod(order.dims[axis] for axis in access.axes) * access.dtype.itemsize
    is_large = min(access.end, 4 * written) >= _UNCACHED_BYTES  # the phases of a strided result write a share each
    if not is_large or order.in_place or access.buffer == LOCAL or not order.processor.has("sse2"):
        return False
    size = order.lanes * access.dtype.itemsize
    fills_lines = size >= CACHE_LINE or (size >= 16 and innermost == order.column and not order.unrolled)
    return fills_lines and not order.is_slow_at(step.depth)


def prefetches(order: LoopOrder, step: Step) -> tuple[int, dict[Dims, int]]:
    """How many bytes ahead a load or a store prefetches. Also the copies that do so, and for how many rows each."""
    spacing, access = order.spacing(step), step.data
    is_streamed = spacing in (Spacing.ADJACENT, Spacing.ALTERNATE, Spacing.TRANSPOSED) and order.is_hot(step)
    if not is_streamed or access.buffer == LOCAL or access.end < _CACHED_BYTES or bypasses_cache(order, step):
        return 0, {}
    leaders, ahead = _leaders(order, step), _PREFETCH_BYTES * (1 + order.processor.has("avx512f"))
    covered, distance, along = order.lanes * access.dtype.itemsize * max(len(leaders), 1), 0, None
    for axis in reversed((*order.outer, *order.inner)):  # out to a loop so long that few prefetches fall past its end
        if (stride := access.strides[axis] * order.step(axis)) and covered < 16 * ahead:
            distance, along = stride * -(-ahead // covered), axis
            covered *= order.turns(axis)
    rows, columns = dict.fromkeys(leaders, 1), order.dims[order.column]
    row_bytes, is_whole = columns * access.dtype.itemsize, order.turns(order.column) * order.lanes >= columns
    if spacing is Spacing.ADJACENT and along != order.column and is_whole and row_bytes < ahead:
        for offset in sorted(rows, reverse=True):  # short rows come fastest in the order in which they lie
            if offset - row_bytes in rows:
                rows[offset - row_bytes] += rows.pop(offset)
    return distance, {leaders[offset]: count for offset, count in rows.items() if covered > ahead}


def _leaders(order: LoopOrder, step: Step) -> dict[int, Dims]:
    """The copies that reach new memory first, by offset. The others trail one by a loop's turn, or share its line."""
    access = step.data
    copies = {offset: copy for copy, offset in reversed(_offsets(order, step, access).items())}
    if order.spacing(step) is Spacing.TRANSPOSED:
        return copies
    looped = [axis for axis, dim in enumerate(order.dims) if dim > order.step(axis) and axis != order.column]
    gaps = {*range(CACHE_LINE), *(access.strides[axis] * order.step(axis) for axis in looped)} - {0}
    return {own: copy for own, copy in copies.items() if gaps.isdisjoint(other - own for other in copies)}
