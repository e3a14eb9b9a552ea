"""Runs one call of a model as a series of stages. It does no I/O, so the SDK and the KServe server share it."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import TypeVar

import numpy as np

from ..core.errors import LimitExceeded
from .decoding import Decoder
from .stages import Held, Stage
from .structure import Graph, Node
from .values import Value, known

T = TypeVar("T")
Stages = Generator[Stage, None, T]

MOST_TRIPS = 2**16
"""Of all the loops of one call together."""


class Call:
    """Iterate over it, and finish each `Stage` before taking the next. Then `outputs` has the results."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Held], decoder: Decoder | None = None) -> None:
        self._graph, self._inputs, self._decoder = graph, inputs, decoder
        self._trips = 0
        self.outputs: dict[str, Held]

    def __iter__(self) -> Iterator[Stage]:
        results = (yield from self._decoder.step(self._inputs)) if self._decoder else None
        results = results or (yield from self._run(self._graph, self._inputs, is_outermost=True))
        self.outputs = dict(zip(self._graph.outputs, results, strict=True))

    def _run(self, graph: Graph, held: Mapping[str, Held], is_outermost: bool = False) -> Stages[list[Held]]:
        pending = b""
        while True:
            yield (stage := Stage(graph, held, pending, is_outermost=is_outermost))
            held, rest = stage.outcome
            for node in rest.control:
                results = yield from (self._branch if node.op_type == "If" else self._loop)(node, held)
                held.update(zip(node.outputs, results, strict=False))
            if not (pending := rest.pending):
                return [held[name] for name in graph.outputs]

    def _branch(self, node: Node, held: Mapping[str, Held]) -> Stages[list[Held]]:
        branch = node.attributes["then_branch" if held[node.inputs[0]].number else "else_branch"]
        return self._run(branch, {name: held[name] for name in branch.captured})

    def _loop(self, node: Node, held: Mapping[str, Held]) -> Stages[list[Held]]:
        """As in ONNX Runtime, the body's condition ends the loop even if the node has no condition among its inputs."""
        body = node.attributes["body"]
        trips, condition, *carried = (held[name] if name else None for name in node.inputs)
        captured = {name: held[name] for name in body.captured}
        condition = condition or known(True)
        scanned: list[list[Held]] = [[] for _ in node.outputs[len(carried) :]]
        for trip in range(trips.number) if trips else itertools.count():
            if not condition.number:
                break
            self._count_trip(node)
            given = zip(body.inputs, (known(np.int64(trip)), condition, *carried), strict=True)
            inputs = {name: own if name in node.attributes["deciding"] else _as_input(own) for name, own in given}
            condition, *results = yield from self._run(body, inputs | captured)
            carried = results[: len(carried)]
            for steps, step in zip(scanned, results[len(carried) :], strict=True):
                steps.append(_as_input(step))
        return [*carried, *scanned]

    def _count_trip(self, node: Node) -> None:
        self._trips += 1
        if self._trips > MOST_TRIPS:
            raise LimitExceeded(f"{node}: a call's loops may make {MOST_TRIPS:,} trips in all", limit=MOST_TRIPS)


def _as_input(held: Held) -> Held:
    """A known value becomes an array, so that one program serves every trip."""
    if isinstance(held, list):
        return list(map(_as_input, held))
    return held.known if isinstance(held, Value) and not held.name else held
