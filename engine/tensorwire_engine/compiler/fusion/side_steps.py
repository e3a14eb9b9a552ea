"""Finds the steps that nothing soon waits for, such as a weight's gradient, which a GPU can run beside the others."""

from __future__ import annotations

from collections.abc import Sequence

from ...programs.passes.nodes import Value
from .steps import Step

_SHORTER_BY = 4


def side_steps(steps: Sequence[Step]) -> list[bool]:
    """A side step starts a much shorter chain of dependent steps than some later step does."""
    chains: dict[Value, int] = {}
    """For each value, the longest chain that one of its readers starts."""
    longest, found = 0, []
    for step in reversed(steps):
        chain = 1 + max((chains.get(value, 0) for value in step.written), default=0)
        for value in step.values.values():
            if value.root not in step.written:
                chains[value.root] = max(chains.get(value.root, 0), chain)
        found.append(chain + _SHORTER_BY < longest)
        longest = max(longest, chain)
    return found[::-1]
