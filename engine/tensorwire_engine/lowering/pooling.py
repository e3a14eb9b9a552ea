"""A sweep over the result's axes and, after them, the taps of a window."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from ..compiler.builder import Plan
from ..compiler.expression import (
    Expr,
    Type,
    coordinate,
    gather,
    largest,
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
from .attributes import results
from .windows import counter, covering, tap_place, whole


def pooling(op: Pooling, plan: Plan) -> None:
    src, dst = (plan.desc(name if plan.forward else f"diff_{name}") for name in ("src", "dst"))
    rank = len(src.dims)
    geometry, spatial, reduced = op._windows(rank), range(2, rank), range(rank, 2 * rank - 2)
    stores = _forward if plan.forward else _backward
    plan.sweep(stores(op, plan, geometry, src.dims[2:], dst.dims[2:], spatial, reduced), over=reduced)


def _forward(
    op: Pooling, plan: Plan, geometry: list[Window], sizes: Dims, counts: Dims, spatial: range, taps: range
) -> list[Store]:
    src, places = plan.unblocked(plan.view("src")), list(map(tap_place, geometry, counts, spatial, taps))
    if op.algorithm != "max":
        divisor = divisor_of(op, geometry, sizes, list(map(counter, spatial, counts)))
        return results(op, plan, total(gather(src, [0, 1, *places])) / divisor)
    x = gather(src, [0, 1, *places], outside=-math.inf)
    best = largest(x)
    if not plan.has("workspace"):
        return results(op, plan, best)
    kernel = [window.taps for window in geometry]
    number = coordinate({axis: (kernel[i], math.prod(kernel[i + 1 :])) for i, axis in enumerate(taps)})
    winner = smallest(select(x.equals(best) | ~x.equals(x), number, 2**31))
    first = _tap_number(geometry, list(map(_first_inside, geometry, map(counter, spatial, counts))))
    return [*results(op, plan, best), Store(winners(op, plan), maximum(winner, first))]  # padding ties with −∞


def _backward(
    op: Pooling, plan: Plan, geometry: list[Window], sizes: Dims, counts: Dims, spatial: range, turns: range
) -> list[Store]:
    indices, taps = zip(*map(covering, geometry, sizes, counts, spatial, turns), strict=True)
    share = gather(plan.unblocked(plan.view("diff_dst")), [0, 1, *indices])
    if op.algorithm == "max":
        number = _tap_number(geometry, taps)
        share = select(gather(winners(op, plan), [0, 1, *indices], Type.WHOLE).equals(number), share, 0)
    else:
        share /= divisor_of(op, geometry, sizes, [maximum(index, 0) for index in indices])
    return [plan.store("diff_src", total(share))]


def divisor_of(op: Pooling, geometry: list[Window], sizes: Dims, indices: Sequence[Expr]) -> Expr:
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
