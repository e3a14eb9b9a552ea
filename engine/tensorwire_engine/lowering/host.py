"""Implementations for the cpu engine, where launches are cheap and index arithmetic for each element is not."""

from __future__ import annotations

import itertools
import math

from ..compiler.builder import Implementation, Implementations, Plan
from ..compiler.device import Declined
from ..compiler.expression import Expr, Type, constant, coordinate, gather, select, total
from ..compiler.sweep import Store
from ..primitives import Pooling
from .formulas import clamp
from .pooling import divisor_of, winners
from .windows import Phase, phases, whole

_MOST_PHASES = 16


def for_host(general: Implementations) -> Implementations:
    return {**general, "pooling": [Implementation("phases", _pooling_gradient), *general.get("pooling", ())]}


def _pooling_gradient(op: Pooling, plan: Plan) -> None:
    """The same taps cover all the elements of a phase, so its windows are read like those of a convolution."""
    if plan.forward:
        raise Declined("it is for the gradient")
    target, rank = plan.view("diff_src"), len(plan.desc("diff_src").dims)
    geometry, sizes = op._windows(rank), target.dims[2:]
    count = math.prod(min(window.stride, size) for window, size in zip(geometry, sizes, strict=True))
    if count > _MOST_PHASES or target.is_blocked:
        raise Declined("it has many phases, or blocks")
    diff_dst, spatial, turns = plan.unblocked(plan.view("diff_dst")), range(2, rank), range(rank, 2 * rank - 2)

    def gradient(phase: tuple[Phase, ...]) -> Expr:
        indices = list(map(Phase.window, phase, spatial, turns))
        share = gather(diff_dst, [0, 1, *indices])
        if op.algorithm != "max":
            inside = [clamp(index, 0, whole(dim - 1)) for index, dim in zip(indices, diff_dst.dims[2:], strict=True)]
            divisor = divisor_of(op, geometry, sizes, inside)
            return total(share) / divisor if divisor.op == "parameter" else total(share / divisor)
        weights = [math.prod(window.taps for window in geometry[axis + 1 :]) for axis in range(rank - 2)]
        steps = {turn: (len(own.taps), own.taps.step * w) for turn, own, w in zip(turns, phase, weights, strict=True)}
        tap = coordinate(steps, sum(own.taps.start * weight for own, weight in zip(phase, weights, strict=True)))
        return total(select(gather(winners(op, plan), [0, 1, *indices], Type.WHOLE).equals(tap), share, 0))

    for phase in itertools.product(*map(phases, geometry, sizes)):
        view = target
        for axis, own in zip(spatial, phase, strict=True):
            view = view.sliced(axis, own.start, own.length, own.step)
        plan.sweep([Store(view, gradient(phase) if all(own.taps for own in phase) else constant(0))], over=turns)
