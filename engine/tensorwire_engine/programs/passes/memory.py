"""Lets a program's intermediates share the scratchpad: two may overlap if they are never alive together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .nodes import Node, Value, aligned


class Arena(NamedTuple):
    offsets: dict[Value, int]
    tops: list[int]
    """For each node, the end of the last value that is alive: from there on, the scratchpad is the node's own."""
    live_bytes: int
    """The most that is alive at once, which no arrangement can beat."""


def arrange(nodes: Sequence[Node], unstored: set[Value]) -> Arena:
    """Largest first, each in the lowest gap that is free all through its life."""
    lives: dict[Value, list[int]] = {}
    for index, node in enumerate(nodes):
        for value in (*node.reads.values(), *node.writes.values()):
            if not value.root.home and value.root not in unstored:
                lives.setdefault(value.root, [index, index])[1] = index
    values = sorted(lives, key=lambda value: -value.desc.size_bytes)
    # As floats, which cannot overflow: they are exact for every arena that a device could hold.
    sizes = np.array([aligned(value.desc.size_bytes) for value in values], np.float64)
    firsts, lasts = np.array([lives[value] for value in values], np.int64).reshape(-1, 2).T
    starts = np.zeros_like(sizes)
    tops, live = np.zeros((2, len(nodes)))
    for count, (size, first, last) in enumerate(zip(sizes, firsts, lasts, strict=True)):
        rivals = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= first))
        rivals = rivals[np.argsort(starts[rivals])]
        gaps = np.maximum.accumulate(np.append(0, starts[rivals] + sizes[rivals]))
        starts[count] = gaps[np.argmax(np.append(starts[rivals], np.inf) - gaps >= size)]
        life = slice(first, last + 1)
        tops[life] = np.maximum(tops[life], starts[count] + size)
        live[life] += size
    return Arena(dict(zip(values, map(int, starts), strict=True)), list(map(int, tops)), int(live.max(initial=0)))
