from __future__ import annotations

from ..compiler.builder import Plan
from ..primitives import Check


def check(_: Check, plan: Plan) -> None:
    plan.sweep([plan.status(plan.load("src").equals(0))], over=range(max(len(plan.desc("src").dims), 1)))
