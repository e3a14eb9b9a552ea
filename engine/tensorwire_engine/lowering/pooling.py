"""A sweep over the result's axes and, after them, the taps of a window."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from ..compiler.builder import Plan
from ..compiler.expression import (
    Expr,
    Type,
    constant,
    coordinate,
    gather,
    largest,
    load,
    maximum,
    minimum,
    parameter,
    select,
    smallest,
    total,
)
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.layout import Dims
from ..core.memory import MemoryDesc, like, unblocked
from ..primitives import Pooling
from ..primitives.contract.windows import Window
from .attributes import rearranged, results
from .plain_views import plain_views
from .windows import Phase, counter, covering, in_phase, phases, tap_place, whole

_MOST_PHASES = 8


def pooling(op: Pooling, plan: Plan) -> None:
    src, dst = (plan.desc(name if plan.forward else f"diff_{name}") for name in ("src", "dst"))
    rank = len(src.dims)
    geometry, spatial, reduced = op._windows(rank), range(2, rank), range(rank, 2 * rank - 2)
    sizes, counts = src.dims[2:], dst.dims[2:]
    if op.algorithm != "max" and all(map(_tiles, geometry, sizes)) and all(src.dims):
        _average_tiles(op, plan, geometry, counts, reduced)
    elif plan.forward:
        plan.sweep(_forward(op, plan, geometry, sizes, counts, spatial, reduced), over=reduced)
    elif _suits_phases(geometry, counts) and all(src.dims):
        _backward_by_phases(op, plan, geometry, sizes, spatial, reduced)
    else:
        indices, taps = zip(*map(covering, geometry, sizes, counts, spatial, reduced), strict=True)
        gradient = _gradient(op, plan, geometry, sizes)
        plan.sweep([plan.store("diff_src", gradient(indices, taps))], over=reduced)


def _tiles(window: Window, size: int) -> bool:
    """Whether each element is in exactly one window."""
    is_adjacent = window.taps in (size, window.stride) and not size % window.taps
    return is_adjacent and window.extent == window.taps and not window.before and not window.after


def _average_tiles(op: Pooling, plan: Plan, geometry: list[Window], counts: Dims, taps: range) -> None:
    """Such windows are a split of the axes: forward is a plain sum, and backward a broadcast. Both can fuse."""

    def tiled(view: View) -> View:
        for axis, (window, count) in reversed(list(enumerate(zip(geometry, counts, strict=True), 2))):
            view = view.split(axis, count, window.taps)
        return view.permuted([0, 1, *range(2, len(view.dims), 2), *range(3, len(view.dims), 2)])

    divisor = parameter(math.prod(window.taps for window in geometry))
    if plan.forward:
        plan.sweep(results(op, plan, total(load(tiled(plan.unblocked(plan.view("src"))))) / divisor), over=taps)
    else:
        with plain_views(plan, [], ["diff_src"]) as views:
            plan.sweep([Store(tiled(views["diff_src"]), plan.load("diff_dst") / divisor)])


def _forward(
    op: Pooling, plan: Plan, geometry: list[Window], sizes: Dims, counts: Dims, spatial: range, taps: range
) -> list[Store]:
    src, places = plan.unblocked(plan.view("src")), list(map(tap_place, geometry, counts, spatial, taps))
    if op.algorithm != "max":
        divisor = _divisor(op, geometry, sizes, list(map(counter, spatial, counts)))
        return results(op, plan, total(gather(src, [0, 1, *places])) / divisor)
    x = gather(src, [0, 1, *places], outside=-math.inf)
    best = largest(x)
    if not plan.has("workspace"):
        return results(op, plan, best)
    kernel = [window.taps for window in geometry]
    number = coordinate({axis: (kernel[i], math.prod(kernel[i + 1 :])) for i, axis in enumerate(taps)})
    candidate = number.to(_tap_type(geometry))
    winner = smallest(select(x.equals(best) | ~x.equals(x), candidate, 2**31)).to(Type.WHOLE)
    first = _tap_number(geometry, list(map(_first_inside, geometry, map(counter, spatial, counts))))
    return [*results(op, plan, best), Store(winners(op, plan), maximum(winner, first))]  # padding ties with −∞


def _suits_phases(geometry: list[Window], counts: Dims) -> bool:
    """Each phase is a launch, and visits every tap that could cover an element, however few windows there are."""
    is_dense = all(window.extent <= window.stride * count for window, count in zip(geometry, counts, strict=True))
    overlaps = any(window.extent > window.stride for window in geometry)
    return is_dense and overlaps and math.prod(window.stride for window in geometry) <= _MOST_PHASES


def _backward_by_phases(
    op: Pooling, plan: Plan, geometry: list[Window], sizes: Dims, spatial: range, turns: range
) -> None:
    """The elements of a phase are covered by the same taps, so no element has to search for its windows."""
    gradient = _gradient(op, plan, geometry, sizes)
    with rearranged(plan, lambda value: [plan.store("diff_src", value)]) as finish:
        for phase in itertools.product(*map(phases, geometry, sizes)):
            value = constant(0)
            if all(own.taps for own in phase):
                indices, taps = (list(map(place, phase, spatial, turns)) for place in (Phase.window, _tap_of))
                value = gradient(indices, taps)
            plan.sweep(finish(value, partial(in_phase, phase, spatial)), over=turns)


def _tap_of(phase: Phase, _: int, turn_axis: int) -> Expr:
    return coordinate({turn_axis: (len(phase.taps), phase.taps.step)}, phase.taps.start)


def _gradient(
    op: Pooling, plan: Plan, geometry: list[Window], sizes: Dims
) -> Callable[[Sequence[Expr], Sequence[Expr]], Expr]:
    """Returns the formula of an element's gradient, given the indices of the windows that cover it and their taps."""
    share_of = shares_of(op, plan, geometry, sizes)

    def gradient(indices: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        share = share_of(indices)
        if op.algorithm == "max":
            winner = gather(winners(op, plan), [0, 1, *indices], _tap_type(geometry))
            share = select(winner.equals(_tap_number(geometry, taps).to(winner.type)), share, 0)
        return total(share)

    return gradient


def shares_of(op: Pooling, plan: Plan, geometry: list[Window], sizes: Dims) -> Callable[[Sequence[Expr]], Expr]:
    """Returns the formula of what the window with some indices passes back."""
    shares = plan.unblocked(plan.view("diff_dst"))
    if op.algorithm != "max":
        divisor = _divisor(op, geometry, sizes, list(map(counter, itertools.count(2), shares.dims[2:])))
        if divisor.op == "parameter":
            return lambda indices: gather(shares, [0, 1, *indices]) / divisor
        # A window's own divisor takes dozens of steps, so it is worked out once and not for each tap.
        diff_dst, shares = shares, plan.scratch(unblocked(plan.desc("diff_dst"), plan.real))
        plan.sweep([Store(shares, load(diff_dst) / divisor)])
    return lambda indices: gather(shares, [0, 1, *indices])


def _tap_type(geometry: list[Window]) -> Type:
    """In which to compare the numbers of taps. Reals are quicker, and exact up to 2^24."""
    return Type.REAL if math.prod(window.taps for window in geometry) <= 2**24 else Type.WHOLE


def _divisor(op: Pooling, geometry: list[Window], sizes: Dims, indices: Sequence[Expr]) -> Expr:
    """Of the windows with these indices."""
    if op.algorithm == "avg_include_padding" or not any(window.before or window.after for window in geometry):
        return parameter(math.prod(window.taps for window in geometry))
    return reduce(operator.mul, map(_taps_inside, geometry, sizes, indices))


def _tap_number(geometry: list[Window], taps: Sequence[Expr]) -> Expr:
    number = taps[0]
    for tap, window in zip(taps[1:], geometry[1:], strict=True):
        number = number * whole(window.taps) + tap
    return number


def _first_inside(window: Window, index: Expr) -> Expr:
    """The first tap of this window that is not in the padding."""
    padding = maximum(whole(window.before) - index * whole(window.stride), 0)
    return (padding + whole(window.dilation - 1)) // whole(window.dilation) if window.dilation > 1 else padding


def _taps_inside(window: Window, size: int, index: Expr) -> Expr:
    start, dilation = index * whole(window.stride) - whole(window.before), whole(window.dilation)
    end = minimum((whole(size) - start + dilation - 1) // dilation, whole(window.taps))
    return (end - _first_inside(window, index)).to(Type.REAL)


def winners(op: Pooling, plan: Plan) -> View:
    """The workspace: for each window, in the axis order of `src`, the row-major number of the tap that won."""
    assert isinstance(op.src, MemoryDesc) and isinstance(op.dst, MemoryDesc)
    return plan.view("workspace", like(unblocked(op.src), op.dst.dims, op._tap_dtype(len(op.src.dims))))
