"""Fuses common sequences of steps into one vector loop each. That saves loops over a block, and changes no result."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from .loops.arithmetic import Formula
from .steps import Step, ordered


def _formula(text: str) -> Formula:
    """Parses a pattern, numbering its operands in order of first appearance."""
    names: dict[str, int] = {}

    def read(node: Any) -> Formula:
        if isinstance(node, ast.Name):
            return names.setdefault(node.id, len(names))
        return (node.func.id.rstrip("_"), *map(read, node.args))

    return read(ast.parse(text, mode="eval").body)


_ARGMAX = "select(or_(eq(x, best), not_(eq(x, x))), tap, last)"
_PATTERNS = [  # the first pattern that matches is used
    _ARGMAX,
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
_PATTERNS_BY_LAST_STEP: defaultdict[str, list[Formula]] = defaultdict(list)
for _text in _PATTERNS:
    _PATTERNS_BY_LAST_STEP[_text.partition("(")[0].rstrip("_")].append(_formula(_text))

FOLDED = {
    _formula(text)
    for text in [
        _ARGMAX,
        "mul(x, y)",
        "mul(y, sub(x, mean))",
        "mul(g, mul(sub(x, mean), scale))",
        "select(eq(a, b), x, y)",
        "select(test, x, mul(y, z))",
    ]
}
"""The formulas that a reduction's loop can compute inline."""


def _without_repeats(steps: list[Step]) -> list[Step]:
    first: dict[Hashable, Step] = {}
    same: dict[Step, Step] = {}
    for step in steps:
        step.args = tuple(same[arg] for arg in step.args)
        same[step] = first.setdefault((step.op, step.lane, step.args, step.data), step)
    return list(first.values())


def fused(steps: list[Step]) -> list[Step]:
    """Fuses the patterns. A step is merged into its only user, unless that would compute it more often."""
    steps = _without_repeats(steps)
    uses = Counter(arg for step in steps for arg in step.args)

    def matches(pattern: Formula, step: Step, operands: dict[int, Step], user: Step | None = None) -> bool:
        if isinstance(pattern, int):
            return operands.setdefault(pattern, step) is step
        if step.op != "compute" or step.data[0] != pattern[0] or (user and (uses[step] > 1 or step.axes != user.axes)):
            return False
        return all(matches(inner, arg, operands, step) for inner, arg in zip(pattern[1:], step.args, strict=True))

    for step in reversed(steps):
        for pattern in _PATTERNS_BY_LAST_STEP.get(step.data[0], ()) if step.op == "compute" else ():
            operands: dict[int, Step] = {}
            if matches(pattern, step, operands):
                step.args, step.data = tuple(operands.values()), pattern
                break
    return ordered(step for step in steps if step.op == "store")
