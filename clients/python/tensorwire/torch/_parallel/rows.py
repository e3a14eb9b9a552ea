"""Follows the batch's rows through an export: the axes that have them, and their order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from sympy import sympify  # type: ignore[import-untyped]
from torch.fx import Node

from .._nodes import example_size, name_of


class Rows:
    """Tells the axes of an export that run over the batch."""

    def __init__(self, inputs: Sequence[Node], prime: int | None = None) -> None:
        """`inputs` are those that are split. If their size is fixed, `prime` divides it, and no unrelated size."""
        self._sizes = {shape_of(node)[0] for node in inputs}
        self._symbols = {symbol for size in self._sizes for symbol in size.free_symbols}
        self._prime = prime
        self.are_symbolic = all(size.free_symbols for size in self._sizes)

    def are_exactly(self, node: Node, axis: int) -> bool:
        return bool(shape := shape_of(node)) and shape[axis] in self._sizes

    def are_whole(self, node: Node, axis: int) -> bool:
        """Whether the axis has equally many elements for each row, as after `flatten` or `cat`."""
        if not (shape := shape_of(node)) or not self.grows(size := shape[axis]):
            return False
        return not self.are_symbolic or any(not self.grows(size / own) for own in self._sizes)

    def axes(self, node: Node) -> list[bool]:
        """Whether each axis grows with the batch, as one of all its tokens does too."""
        return list(map(self.grows, shape_of(node)))

    def grows(self, size: Any) -> bool:
        is_multiple = self._prime and size and size.as_content_primitive()[0] % self._prime == 0
        return bool(is_multiple) or not self._symbols.isdisjoint(size.free_symbols)


class Orders:
    """Tells how an axis that has the rows is ordered, by the number of times that it runs through them.

    That is 1 for the rows themselves and for `x.flatten(0, 1)`, and the length for `x.transpose(0, 1).flatten(0, 1)`.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._passes: dict[Node, Fraction] = {}

    def add(self, node: Node, moves_rows: bool) -> str | None:
        """Takes each node in the graph's order. Gives a fault if the node puts different rows in one place."""
        if (axis := self._axis(node)) is None:
            return None
        known = [own for own in node.all_input_nodes if own in self._passes]
        is_exact = self._rows.are_exactly(node, axis)
        if name_of(node) == "view" and known:
            outer = _count_before(known[0], self._axis(known[0])) * self._passes[known[0]]
            self._passes[node] = passes = outer / _count_before(node, axis)
            return "cuts it into parts" if passes.denominator != 1 or (is_exact and passes != 1) else None
        size = shape_of(node)[axis]
        if is_exact:
            self._passes[node] = Fraction(1)
        elif not moves_rows and (alike := {self._passes[own] for own in known if size in shape_of(own)}):
            self._passes[node] = alike.pop()
        return None

    def is_batch_major(self, node: Node) -> bool:
        return self._passes.get(node) == 1

    def pairs_different_rows(self, node: Node) -> bool:
        """For an operator that takes its operands element by element."""
        known = [own for own in node.all_input_nodes if own in self._passes]
        return len({self._passes[own] for own in known}) > 1

    def _axis(self, node: Node) -> int | None:
        axes = self._rows.axes(node)
        return axes.index(True) if sum(axes) == 1 else None


def _count_before(node: Node, axis: int | None) -> int:
    """In the example's sizes, since two inputs may have different symbols for one length."""
    return math.prod(map(example_size, value_of(node).shape[:axis])) or 1


def value_of(node: Any) -> Any:
    """The node's fake tensor, or the first of several. None for a number."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, torch.Tensor) else None


def shape_of(node: Any) -> list[Any]:
    return [] if (value := value_of(node)) is None else list(map(sympify, value.shape))
