"""A label is compared with each class and never used as an index, so a bad one can reach no memory."""

from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, exp, largest, load, log, parameter, position, select, total
from ..compiler.sweep import Store
from ..core.memory import MemoryDesc
from ..primitives import CrossEntropy
from .softmax import probabilities


def cross_entropy(op: CrossEntropy, plan: Plan) -> None:
    dims = plan.desc("src").dims
    axis = op._class_axis(len(dims)) % len(dims)
    label = load(plan.view("labels").expanded(axis), Type.WHOLE)
    counts = ~label.equals(parameter(op.ignore_index, Type.WHOLE))
    is_label = position((1,) * axis + (dims[axis],)).equals(label)
    status = plan.status(counts & ((label < 0) | (label >= parameter(dims[axis], Type.WHOLE))))
    counted, everything = total(counts.to(Type.REAL)), range(len(dims))
    confidence, spread = parameter(1 - op.label_smoothing), parameter(op.label_smoothing / dims[axis])
    x = plan.load("src")

    if not plan.forward:
        upstream = load(plan.view("diff_dst").expanded(axis)) if op.reduction == "none" else plan.load("diff_dst")
        if op.reduction == "mean":
            share = plan.scratch(MemoryDesc([1], plan.real))
            plan.sweep([status, Store(share, upstream / counted)], over=everything)
            upstream = load(share)
        else:
            plan.sweep([status], over=everything)
        slope = probabilities(x) - (select(is_label, confidence, 0) + spread)
        plan.sweep([plan.store("diff_src", select(counts, slope * upstream, 0))], over=[axis])
        return

    samples = MemoryDesc(plan.desc("labels").dims, plan.real)
    losses = plan.view("dst") if op.reduction == "none" else plan.scratch(samples)
    losses = losses.expanded(axis)
    plan.sweep([Store(losses, select(counts, _loss(op, x, is_label, confidence, spread), 0))], over=[axis])
    summed = total(load(losses))
    outcome = {"none": [], "sum": [plan.store("dst", summed)], "mean": [plan.store("dst", summed / counted)]}
    plan.sweep([status, *outcome[op.reduction]], over=everything)


def _loss(op: CrossEntropy, x: Expr, is_label: Expr, confidence: Expr, spread: Expr) -> Expr:
    shifted = x - largest(x)
    expected = total(select(is_label, shifted, 0))
    if op.label_smoothing:  # without it, a class masked by −∞ must not enter the sum
        expected = confidence * expected + spread * total(shifted)
    return log(total(exp(shifted))) - expected
