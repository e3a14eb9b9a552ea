from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, dot, load
from ..primitives import InnerProduct
from .attributes import results
from .convolution import bias_gradient


def inner_product(op: InnerProduct, plan: Plan) -> None:
    def placed(argument: str, *first_axes: int, then: int = 1) -> Expr:
        """The argument's further axes follow from `then` on."""
        view = plan.unblocked(plan.view(argument))
        return load(view.placed([*first_axes, *range(then, then + len(view.dims) - len(first_axes))]))

    if plan.forward:
        value = dot(placed("src", 0, then=2), placed("weights", 1, then=2))
        if plan.has("bias"):
            value += placed("bias", 1)
        plan.sweep(results(op, plan, value), over=range(2, len(plan.desc("src").dims) + 1))
    elif op.prop == "backward_data":
        summed = len(plan.desc("diff_src").dims)
        plan.sweep([plan.store("diff_src", dot(placed("diff_dst", 0, summed), placed("weights", summed)))], [summed])
    else:
        summed = len(plan.desc("src").dims)
        plan.sweep([plan.store("diff_weights", dot(placed("diff_dst", summed, 0), placed("src", summed)))], [summed])
        bias_gradient(plan)
