from __future__ import annotations

import functools
import operator

from ..compiler.builder import Plan
from ..compiler.expression import Type, load
from ..compiler.sweep import Store
from ..core.memory import like
from ..primitives.contract.sources import SOURCES
from ..primitives.kinds.sum import Sum
from .attributes import dequantized

_MOST_TERMS = 48  # each brings up to two buffers, and OpenCL promises a kernel only 128 arguments


def sum_(op: Sum, plan: Plan) -> None:
    terms = [dequantized(op, plan, name) for name in filter(plan.has, SOURCES)]
    if len(terms) > _MOST_TERMS:
        head = plan.scratch(like(plan.desc("dst"), dtype=plan.real))
        plan.sweep([Store(head, functools.reduce(operator.add, terms[:_MOST_TERMS]))])
        terms[:_MOST_TERMS] = [load(head)]
    is_move = len(terms) == 1 and not op.scales and plan.desc("src").dtype == plan.desc("dst").dtype
    value = plan.load("src", Type.BITS) if is_move else functools.reduce(operator.add, terms)
    plan.sweep([plan.store("dst", value)])
