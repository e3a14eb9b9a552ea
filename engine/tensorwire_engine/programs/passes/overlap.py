"""Starts each collective as soon as its sources can exist, so that it travels while the later ops run.

A training step is written as a backward pass followed by its `all_reduce` ops. Here each of those moves up into the
backward pass. Collectives keep their order, which is what pairs them with those of the other members.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from .nodes import Node, Value

_LIGHT_KINDS = frozenset({"binary", "broadcast", "eltwise", "fill", "reorder", "reshape", "sum"})
"""Ops such as a gradient's scaling, which move up with the collective that needs them."""


def start_collectives_early(nodes: list[Node]) -> list[Node]:
    if not any(node.is_collective for node in nodes):
        return nodes
    needs = _dependencies(nodes)
    ready: list[int] = []
    """For each node, the last of the nodes that stay in place and must run before it."""
    due: defaultdict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        can_move = node.is_collective or (node.op.kind in _LIGHT_KINDS and not node.region)
        ready.append(max((ready[own] for own in needs[index]), default=-1) if can_move else index)
        if node.is_collective:
            due[ready[index]].append(index)

    order: dict[int, None] = {}
    for index in range(-1, len(nodes)):
        for wanted in ([index] if index >= 0 else []) + due[index]:
            missing, pending = set(), [wanted]
            while pending:
                if (own := pending.pop()) not in order and own not in missing:
                    missing.add(own)
                    pending += needs[own]
            order |= dict.fromkeys(sorted(missing))
    return [nodes[index] for index in order]


def _dependencies(nodes: Sequence[Node]) -> list[list[int]]:
    """For each node: the writers of the memory that it reads, and for a collective, the collective before it."""
    writers: defaultdict[Value, list[int]] = defaultdict(list)
    needs: list[list[int]] = []
    last_collective: list[int] = []
    for index, node in enumerate(nodes):
        needs.append([own for value in node.reads.values() for own in writers[value.root]])
        if node.is_collective:
            needs[index] += last_collective
            last_collective = [index]
        for value in node.writes.values():
            writers[value.root].append(index)
    return needs
