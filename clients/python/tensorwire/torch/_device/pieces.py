"""Cuts a tape that has new shapes in only a few nodes, so that the programs for its other nodes can be reused.

Each token of `generate()` has a longer cache than the one before. That changes the nodes around each attention, in the
same way for every layer. So a token builds one small program, where the whole tape would build the whole model again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import ne
from typing import NamedTuple

from tensorwire_engine.core.lru import LRU

from .graph import Gradient, Graph, Kernel, Step, needed_nodes
from .memory import Layout

_FEWEST_NODES = 64
_FEWEST_REUSED = 8
"""A shorter run of unchanged nodes is cheaper to build again than to call."""
_MOST_OUTLINES = 32
_TAPES_FOR_AN_OUTLINE = 4


class Piece(NamedTuple):
    """A run of a tape's nodes, numbered as a tape of its own."""

    step: Step
    numbers: list[float]
    lines: dict[int, str]
    inputs: list[int]
    """The number that each defined input has on the whole tape."""
    outputs: list[int]


class _Placed(NamedTuple):
    """A node, with what it takes and gives on the whole tape."""

    kernel: Kernel
    operands: tuple[int, ...]
    results: range
    numbers: slice
    position: int


class Cutter:
    """Remembers the shapes of recent tapes by their outline, which is their operators and how those are connected."""

    def __init__(self) -> None:
        self._recent: LRU[object, deque[list[object]]] = LRU(_MOST_OUTLINES)

    def pieces(self, step: Step, numbers: Sequence[float], lines: Mapping[int, str]) -> list[Piece]:
        """Empty if the tape is to be built whole. Updates in place need that, to fail or succeed together."""
        graph = step.graph
        if len(graph.nodes) < _FEWEST_NODES or any(step.updates):
            return []
        nodes, layouts = _placed(graph)
        if any(isinstance(own.kernel, Gradient) for own in nodes):
            return []
        shapes: list[object] = [(own.kernel, *[layouts[index] for index in own.operands]) for own in nodes]
        outline = tuple([(own.kernel.name, own.operands) for own in nodes])
        recent = self._recent.get_or_make(outline, lambda: deque(maxlen=_TAPES_FOR_AN_OUTLINE))
        changes = min((list(map(ne, shapes, earlier)) for earlier in recent), key=sum, default=[])
        recent.append(shapes)
        is_built = _with_short_gaps_filled(changes)
        if not any(changes) or 2 * sum(is_built) > len(nodes):
            return []
        remaining = iter(nodes)
        runs = [[next(remaining) for _ in run] for _, run in groupby(is_built)]
        return list(_cut(step, runs, layouts, numbers, lines))[::-1]


def _placed(graph: Graph) -> tuple[list[_Placed], list[Layout]]:
    """The nodes that the outputs need, and the layout of all contents by their number, which is negative for inputs."""
    nodes, layouts, start = [], list[Layout](), 0
    for position, ((kernel, operands, _), is_needed) in enumerate(zip(graph.nodes, needed_nodes(graph), strict=True)):
        first, stop = len(layouts), start + len(operands) + kernel.number_count + kernel.seed_count
        layouts += kernel.results
        for index in (operands[place] for place in kernel.written):
            layouts.append(layouts[index] if index >= 0 else graph.inputs[~index])
        if is_needed:
            nodes.append(_Placed(kernel, operands, range(first, len(layouts)), slice(start, stop), position))
        start = stop
    return nodes, layouts + list(reversed(graph.inputs))


def _with_short_gaps_filled(flags: list[bool]) -> list[bool]:
    runs = [list(run) for _, run in groupby(flags)]
    return [flag or len(run) < _FEWEST_REUSED for run in runs for flag in run]


def _cut(
    step: Step, runs: list[list[_Placed]], layouts: list[Layout], numbers: Sequence[float], lines: Mapping[int, str]
) -> Iterator[Piece]:
    """From the last run to the first, since a piece gives out what the later ones read."""
    wanted = set(step.graph.outputs)
    for run in reversed(runs):
        made = [index for node in run for index in node.results]
        local = dict(zip(made, range(len(made)), strict=True))
        inputs = list(dict.fromkeys([index for node in run for index in node.operands if index not in local]))
        local.update(zip(inputs, range(-1, ~len(inputs), -1), strict=True))
        outputs = [index for index in made if index in wanted]
        wanted.update(inputs)
        graph = Graph(
            tuple([layouts[index] for index in inputs]),
            tuple([(node.kernel, tuple([local[index] for index in node.operands]), None) for node in run]),
            tuple([local[index] for index in outputs]),
        )
        yield Piece(
            Step(graph, tuple([local[index] for index in inputs if index in step.undefined]), (0,) * len(outputs)),
            [number for node in run for number in numbers[node.numbers]],
            {place: lines[node.position] for place, node in enumerate(run) if node.position in lines},
            [index for index in inputs if index not in step.undefined],
            outputs,
        )
