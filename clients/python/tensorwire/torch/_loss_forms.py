"""What the losses of two exports must have in common for their means to be added up."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch.fx import Node


class Head(NamedTuple):
    """Tells one mean of a loss from the others, in any export."""

    weights: frozenset[str]
    """Those that it depends on."""
    last: str | None
    """The one of them that is used last."""

    @classmethod
    def of(cls, mean: Node, names: Mapping[Node, str]) -> Head:
        reached, weights = {mean}, []
        for node in reversed(mean.graph.nodes):
            if node in reached:
                reached.update(node.all_input_nodes)
                weights += [names[own] for own in node.all_input_nodes if own in names]
        return cls(frozenset(weights), next(iter(weights), None))

    def matches(self, other: Head) -> bool:
        """An optional input may add layers to a head, so one needs only to contain the other."""
        return self.last == other.last or self.last in other.weights or other.last in self.weights


class Form(NamedTuple):
    heads: tuple[Head, ...]
    """One for each mean."""
    groups: tuple[tuple[int, ...], ...]
    """The means that share a count, and so a backward pass."""

    def matches(self, other: Form) -> bool:
        return self.groups == other.groups and all(map(Head.matches, self.heads, other.heads))
