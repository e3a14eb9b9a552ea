from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, coordinate, gather, load, parameter, power, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.memory import unblocked
from ..primitives import LRN


def lrn(op: LRN, plan: Plan) -> None:
    src = plan.unblocked(plan.view("src"))
    rank = len(src.dims)
    along = [1] if op.algorithm == "across_channels" else list(range(2, rank))
    taps = range(rank, rank + len(along))
    weight = op.alpha / op.local_size ** len(along)

    def neighbours(view: View) -> Expr:
        places: list[int | Expr] = list(range(rank))
        for axis, tap_axis in zip(along, taps, strict=True):
            reach = min(op.local_size // 2, max(src.dims[axis] - 1, 0))
            places[axis] = coordinate({axis: (src.dims[axis], 1), tap_axis: (2 * reach + 1, 1)}, -reach)
        return gather(view, places)

    x, near = load(src), neighbours(src)
    base = parameter(op.k) + parameter(weight) * total(near * near)
    damping = power(base, parameter(-op.beta))
    if plan.forward:
        plan.sweep([plan.store("dst", x * damping)], over=taps)
        return
    # Each element also damps its neighbours. `pull` is what a neighbour's result has to say about that.
    direct, pull = (plan.scratch(unblocked(plan.desc("src"), plan.real)) for _ in range(2))
    damped = plan.load("diff_dst") * damping
    plan.sweep([Store(direct, damped), Store(pull, damped * x / base)], over=taps)
    diff_src = load(direct) - parameter(2 * op.beta * weight) * x * total(neighbours(pull))
    plan.sweep([plan.store("diff_src", diff_src)], over=taps)
