from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import parameter, total
from ..primitives.kinds.mse import MSE


def mse(op: MSE, plan: Plan) -> None:
    src = plan.view("src")
    error = plan.load("src") - plan.load("target")
    count = src.elements if op.reduction == "mean" else 1
    if not plan.forward:
        slope = error * (plan.load("diff_dst") * parameter(2 / max(count, 1)))
        gradients = {"diff_src": slope, "diff_target": -slope}
        plan.sweep(plan.store(name, value) for name, value in gradients.items() if plan.has(name))
    elif op.reduction == "none":
        plan.sweep([plan.store("dst", error * error)])
    else:
        plan.sweep([plan.store("dst", total(error * error) / parameter(count))], over=range(len(src.dims)))
