from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, exp, largest, log1p, select, total
from ..primitives import Softmax
from .attributes import results


def probabilities(x: Expr) -> Expr:
    weight = exp(x - largest(x))
    return weight * (1 / total(weight))


def log_probabilities(x: Expr) -> Expr:
    shifted = x - largest(x)
    is_top = shifted.equals(0)
    # The largest weight, 1, stays out of the sum, or a probability near 1 would have the logarithm 0.
    return shifted - log1p(total(select(is_top, 0, exp(shifted))) + (total(select(is_top, 1, 0)) - 1))


def softmax(op: Softmax, plan: Plan) -> None:
    if plan.forward:
        formula = log_probabilities if op.algorithm == "log" else probabilities
        stores = results(op, plan, formula(plan.load("src")))
    else:
        y, g = plan.load("dst"), plan.load("diff_dst")
        stores = [plan.store("diff_src", g - exp(y) * total(g) if op.algorithm == "log" else y * (g - total(g * y)))]
    rank = len(stores[0].view.dims)
    plan.sweep(stores, over=[op.axis % rank])
