"""Implementations for the cpu engine, where launches are cheap and index arithmetic for each element is not."""

from __future__ import annotations

import itertools
import math
import operator
from functools import partial

from ..compiler.builder import Implementation, Implementations, Plan
from ..compiler.device import Declined
from ..compiler.expression import Expr, Type, constant, coordinate, dot, gather, load, select, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..primitives import InnerProduct, Pooling
from .attributes import rearranged, results
from .formulas import clamp
from .inner_product import inner_product
from .pooling import divisor_of, winners
from .windows import Phase, phases, whole

_MOST_PHASES = 16
_FEW_ROWS, _LARGE_WEIGHTS = 8, 2**18


def for_host(general: Implementations) -> Implementations:
    return {
        **general,
        "inner_product": [Implementation("product", _inner_product)],
        "pooling": [Implementation("phases", _pooling_gradient), *general.get("pooling", ())],
    }


def _inner_product(op: InnerProduct, plan: Plan) -> None:
    """A few rows do not repay packing large weights. Each gets a sum of its own, and they share the weights' loads."""
    if not (plan.forward and _has_few_rows(plan.view("src"), plan.view("weights"))):
        return inner_product(op, plan)
    src, weights = plan.view("src").placed([0, 2]), load(plan.view("weights").placed([1, 2]))
    with rearranged(plan, partial(results, op, plan)) as finish:
        stores: list[Store] = []
        for row in range(src.dims[0]):
            value = dot(load(src.at(0, row)), weights)
            if plan.has("bias"):
                value += load(plan.unblocked(plan.view("bias")).placed([1]))
            stores += finish(value, operator.methodcaller("at", 0, row))
        return plan.sweep(stores, over=[2])


def _has_few_rows(src: View, weights: View) -> bool:
    is_plain = all(len(view.dims) == 2 and not view.is_blocked and view.strides[1] == 1 for view in (src, weights))
    return is_plain and src.dtype is DType.F32 and 1 < src.dims[0] <= _FEW_ROWS and weights.elements >= _LARGE_WEIGHTS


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
