"""Places are worked out in whole numbers, as multiples of 1 / (2·O): f32 could not tell them apart on a long axis."""

from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, constant, gather, maximum, minimum, parameter, select, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.memory import like, unblocked
from ..primitives import Resampling
from .attributes import is_exact, results
from .windows import counter, whole


def resampling(op: Resampling, plan: Plan) -> None:
    if plan.forward:
        _forward(op, plan)
    elif plan.view("diff_dst").elements:
        _backward(op, plan)
    else:
        plan.sweep([plan.store("diff_src", constant(0))])


def _nearest(index: Expr, size: int, count: int) -> Expr:
    return (2 * index + 1) * whole(size) // whole(2 * count)


def _between(index: Expr, size: int, count: int) -> tuple[Expr, Expr, Expr, Expr]:
    """The two elements of `size` between which result `index` of `count` lies, and the share of each."""
    unit = whole(2 * count)
    place = minimum(maximum((2 * index + 1) * whole(size) - whole(count), 0), whole(2 * count * (size - 1)))
    lower = place // unit
    beyond = place - lower * unit
    low, high = (part.to(Type.REAL) / parameter(2 * count) for part in (unit - beyond, beyond))  # 1 − high loses digits
    return lower, lower + (beyond > 0).to(Type.WHOLE), low, high


def _forward(op: Resampling, plan: Plan) -> None:
    src, dims = plan.unblocked(plan.view("src")), plan.desc("dst").dims
    axes = [(counter(axis, dims[axis]), src.dims[axis], dims[axis]) for axis in range(2, len(dims))]
    if op.algorithm == "nearest":
        type = Type.WHOLE if is_exact(op, plan, "src", "dst") else Type.REAL
        plan.sweep(results(op, plan, gather(src, [0, 1, *(_nearest(*axis) for axis in axes)], type)))
        return
    neighbours = [_between(*axis) for axis in axes]

    def blend(*places: Expr) -> Expr:
        if len(places) == len(axes):
            return gather(src, [0, 1, *places])
        lower, upper, low, high = neighbours[len(places)]
        first = blend(*places, lower)
        return select(high > 0, low * first + high * blend(*places, upper), first)  # 0 · ∞ would be NaN

    plan.sweep(results(op, plan, blend()))


def _backward(op: Resampling, plan: Plan) -> None:
    """One axis at a time, those that shrink the gradient first, so that no step is larger than both ends."""
    gradient, target = plan.unblocked(plan.view("diff_dst")), plan.desc("diff_src")
    *early, last = sorted(range(2, len(target.dims)), key=lambda axis: target.dims[axis] / gradient.dims[axis])
    for axis in early:
        dims = (*gradient.dims[:axis], target.dims[axis], *gradient.dims[axis + 1 :])
        step = plan.scratch(like(unblocked(target), dims, plan.real))
        _collect(op, plan, gradient, axis, step)
        gradient = step
    _collect(op, plan, gradient, last, plan.view("diff_src"))


def _collect(op: Resampling, plan: Plan, gradient: View, axis: int, target: View) -> None:
    """Each element sums over the run of results that may have read it, asking of each how much."""
    rank, size, count = len(target.dims), target.dims[axis], gradient.dims[axis]
    own = counter(axis, size)
    reach = 1 if op.algorithm == "nearest" else 2  # the stretch of src, in elements, whose results read one of them
    first = maximum((2 * own + whole(1 - reach)) * whole(count) - whole(size), 0) // whole(2 * size)
    index = first + counter(rank, min(reach * count // size + 2, count))
    value = gather(gradient, [index if other == axis else other for other in range(rank)])
    if op.algorithm == "nearest":
        term = select(_nearest(index, size, count).equals(own), value, 0)
    else:
        lower, upper, low, high = _between(index, size, count)
        term = select(lower.equals(own), low * value, select(upper.equals(own), high * value, 0))
    plan.sweep([Store(target, total(term))], over=[rank])
