"""The common runs of steps that have a loop of their own. Each saves passes over a block, and changes no bit."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from .loops.arithmetic import Formula
from .steps import Step, ordered


def _formula(text: str) -> Formula:
    """Numbers the operands as they appear."""
    names: dict[str, int] = {}

    def read(node: Any) -> Formula:
        if isinstance(node, ast.Name):
            return names.setdefault(node.id, len(names))
        return (node.func.id.rstrip("_"), *map(read, node.args))

    return read(ast.parse(text, mode="eval").body)


_WINNER = "select(or_(eq(x, best), not_(eq(x, x))), tap, last)"
_RUNS = [  # the first that matches is taken
    _WINNER,
    "add(mul(sub(x, mean), scale), shift)",
    "add(mul(x, scale), shift)",
    "add(x, mul(y, scale))",
    "mul(sub(sub(g, a), mul(sub(x, mean), b)), scale)",
    "mul(sub(sub(g, a), mul(x, b)), scale)",
    "mul(g, mul(sub(x, mean), scale))",
    "mul(g, select(lt(bound, x), a, b))",
    "mul(select(eq(gate, zero), nothing, x), gate)",
    "mul(sub(x, mean), y)",
    "mul(y, sub(x, mean))",
    "mul(half, erfc(mul(x, scale)))",
    "mul(exp(mul(a, mul(x, x))), scale)",
    "sub(x, mul(y, scale))",
    "max(add(x, y), bound)",
    "exp(sub(x, top))",
    "div(a, add(b, exp(neg(x))))",
    "select(lt(bound, x), x, mul(slope, x))",
    "select(lt(a, b), x, y)",
    "select(eq(a, b), x, y)",
    "select(test, x, mul(y, z))",
    "not_(le(a, b))",
    "not_(eq(a, b))",
]
_RUNS_BY_LAST_STEP: defaultdict[str, list[Formula]] = defaultdict(list)
for _text in _RUNS:
    _RUNS_BY_LAST_STEP[_text.partition("(")[0].rstrip("_")].append(_formula(_text))

FOLDED = {
    _formula(text)
    for text in [
        _WINNER,
        "mul(x, y)",
        "mul(y, sub(x, mean))",
        "mul(g, mul(sub(x, mean), scale))",
        "select(eq(a, b), x, y)",
        "select(test, x, mul(y, z))",
    ]
}
"""The formulas that a reduction computes as it goes."""


def _without_repeats(steps: list[Step]) -> list[Step]:
    first: dict[Hashable, Step] = {}
    same: dict[Step, Step] = {}
    for step in steps:
        step.args = tuple(same[arg] for arg in step.args)
        same[step] = first.setdefault((step.op, step.lane, step.args, step.data), step)
    return list(first.values())


def fused(steps: list[Step]) -> list[Step]:
    """A step is taken into its only user, unless that would compute it more often."""
    steps = _without_repeats(steps)
    uses = Counter(arg for step in steps for arg in step.args)

    def matches(run: Formula, step: Step, operands: dict[int, Step], user: Step | None = None) -> bool:
        if isinstance(run, int):
            return operands.setdefault(run, step) is step
        if step.op != "compute" or step.data[0] != run[0] or (user and (uses[step] > 1 or step.axes != user.axes)):
            return False
        return all(matches(inner, arg, operands, step) for inner, arg in zip(run[1:], step.args, strict=True))

    for step in reversed(steps):
        for run in _RUNS_BY_LAST_STEP.get(step.data[0], ()) if step.op == "compute" else ():
            operands: dict[int, Step] = {}
            if matches(run, step, operands):
                step.args, step.data = tuple(operands.values()), run
                break
    return ordered(step for step in steps if step.op == "store")
