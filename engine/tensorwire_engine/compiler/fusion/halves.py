"""Splits each collective into a step that sends and a later one that receives."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...programs.passes.nodes import Value
from .steps import Step


def receive_late(steps: Iterable[Step]) -> Iterator[Step]:
    """A result is received just before the first step that needs it, or needs the result of a later collective."""
    travelling: deque[Step] = deque()
    awaited: set[Value] = set()
    for step in steps:
        while awaited and not awaited.isdisjoint(value.root for value in step.values.values()):
            yield (receiving := travelling.popleft())
            awaited -= {value.root for value in receiving.values.values()}
        if (node := step.node).is_collective:
            yield step._replace(node=replace(node, writes={}), values=node.reads, written=frozenset())
            travelling.append(step._replace(node=replace(node, reads={}), values=node.writes))
            awaited |= {value.root for value in node.writes.values()}
        else:
            yield step
    yield from travelling
