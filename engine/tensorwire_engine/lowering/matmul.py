from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, dot, load
from ..primitives import Matmul
from .attributes import product_type, quantization, results


def matmul(op: Matmul, plan: Plan) -> None:
    """One sweep over `[..., M, N, K]`, so that everything after the product happens before its only store."""
    rank = len(plan.desc("src").dims)
    type = Type.REAL if plan.desc("src").dtype.is_floating else Type.WHOLE
    left = plan.unblocked(plan.view("src")).expanded(rank - 1)
    right = plan.unblocked(plan.view("weights")).permuted([*range(rank - 2), rank - 1, rank - 2]).expanded(rank - 2)

    def centred(name: str, value: Expr) -> Expr:
        zero_point = quantization(op, plan, "zero_points", name, type)
        return value - zero_point if zero_point else value

    value = dot(centred("src", load(left, type)), centred("weights", load(right, type)))
    value = value.to(product_type(op, plan))
    for name in ("src", "weights"):
        if scale := quantization(op, plan, "scales", name):
            value *= scale
    if plan.has("bias"):
        value += plan.load("bias")
    plan.sweep(results(op, plan, value), over=[rank])
