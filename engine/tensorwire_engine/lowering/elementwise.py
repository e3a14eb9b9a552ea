"""The kinds in which each result depends on one element of each input: eltwise, binary, reorder and transpose."""

from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Type
from ..primitives import Binary, Eltwise, Reorder, Transpose
from ..primitives.contract.algorithms import USE_DST
from ..primitives.contract.attribute_rules import has_attributes
from . import formulas
from .attributes import dequantized, is_exact, results
from .moves import moved


def eltwise(op: Eltwise, plan: Plan) -> None:
    if plan.forward:
        exact = op.algorithm in ("abs", "neg") and is_exact(op, plan, "src", "dst")
        x = plan.load("src", Type.WHOLE if exact else Type.REAL)
        plan.sweep(results(op, plan, formulas.eltwise(op.algorithm, x, op.alpha, op.beta)))
    else:
        known = plan.load("dst" if op.algorithm.endswith(USE_DST) else "src")
        slope = formulas.eltwise_slope(op.algorithm, known, op.alpha, op.beta)
        plan.sweep([plan.store("diff_src", plan.load("diff_dst") * slope)])


def binary(op: Binary, plan: Plan) -> None:
    if op.algorithm not in ("div", "atan2") and is_exact(op, plan, "src", "src_1", "dst"):
        left, right = plan.load("src", Type.WHOLE), plan.load("src_1", Type.WHOLE)
    else:
        left, right = dequantized(op, plan, "src"), dequantized(op, plan, "src_1")
    condition = plan.load("src_2", Type.TRUTH) if plan.has("src_2") else None
    value = formulas.binary(op.algorithm, left, right, condition)
    plan.sweep(results(op, plan, formulas.wrapped(value, plan.desc("dst").dtype) if op.wrap else value))


def reorder(op: Reorder, plan: Plan) -> None:
    if has_attributes(op):
        plan.sweep(results(op, plan, dequantized(op, plan, "src")))
    elif op.wrap:
        plan.sweep([plan.store("dst", formulas.wrapped(plan.load("src", Type.WHOLE), plan.desc("dst").dtype))])
    else:
        plan.sweep([moved(plan.view("src"), plan.view("dst"))])


def transpose(op: Transpose, plan: Plan) -> None:
    plan.sweep([moved(plan.view("src").permuted(op.permutation), plan.view("dst"))])
