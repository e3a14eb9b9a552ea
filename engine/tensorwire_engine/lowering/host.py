"""Implementations for the cpu engine, where launches are cheap and index arithmetic for each element is not."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from ..compiler.builder import Implementation, Implementations, Plan
from ..compiler.device import Declined
from ..compiler.expression import Expr, Type, constant, coordinate, gather, select, total
from ..compiler.sweep import Store
from ..core.layout import Dims
from ..primitives import Pooling
from .pooling import shares_of, winners
from .windows import Phase, in_phase, phases

_MOST_PHASES = 16
_FEW_TAPS = 16


def for_host(general: Implementations) -> Implementations:
    return {**general, "pooling": [Implementation("phases", _pooling_gradient), *general.get("pooling", ())]}


def _pooling_gradient(op: Pooling, plan: Plan) -> None:
    """The same taps cover all the elements of a phase, so its windows are read like those of a convolution.

    A small window's sums are spelled out. Phases of equal size then share a sweep, and visit each cache line once.
    """
    if plan.forward:
        raise Declined("it is for the gradient")
    target, rank = plan.view("diff_src"), len(plan.desc("diff_src").dims)
    geometry, sizes = op._windows(rank), target.dims[2:]
    count = math.prod(min(window.stride, size) for window, size in zip(geometry, sizes, strict=True))
    if count > _MOST_PHASES or target.is_blocked:
        raise Declined("it has many phases, or blocks")
    share_of = shares_of(op, plan, geometry, sizes)
    spatial, turns = range(2, rank), range(rank, 2 * rank - 2)
    kernel = [window.taps for window in geometry]
    weights = [math.prod(kernel[axis + 1 :]) for axis in range(rank - 2)]

    def share(phase: Sequence[Phase]) -> Expr:
        indices = list(map(Phase.window, phase, spatial, turns))
        gradient = share_of(indices)
        if op.algorithm != "max":
            return gradient
        steps = {turn: (len(own.taps), own.taps.step * w) for turn, own, w in zip(turns, phase, weights, strict=True)}
        tap = coordinate(steps, sum(own.taps.start * weight for own, weight in zip(phase, weights, strict=True)))
        return select(gather(winners(op, plan), [0, 1, *indices], Type.WHOLE).equals(tap), gradient, 0)

    by_size: dict[Dims, list[Store]] = defaultdict(list)
    for phase in itertools.product(*map(phases, geometry, sizes)):
        view = in_phase(phase, spatial, target)
        if math.prod(kernel) > _FEW_TAPS and all(own.taps for own in phase):
            plan.sweep([Store(view, total(share(phase)))], over=turns)
        else:
            terms = map(share, itertools.product(*map(_tap_by_tap, phase)))
            by_size[view.dims].append(Store(view, sum(terms, constant(0))))
    for stores in by_size.values():
        plan.sweep(stores)


def _tap_by_tap(phase: Phase) -> list[Phase]:
    windows = itertools.count(phase.first_window, phase.window_step)
    return [phase._replace(taps=range(tap, tap + 1), first_window=next(windows)) for tap in phase.taps]
