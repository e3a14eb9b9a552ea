"""Finds everything in a graph that is not supported, before any dims are known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from ..core.errors import Unimplemented, brief
from .operators import operator_for
from .structure import Graph, Node, Port

NEWEST_OPSET = 29
_READ_FOR_THEIR_DIMS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


def check_support(graph: Graph, inputs: Mapping[str, Port], foreign: Mapping[str, str]) -> list[str]:
    """Refuses an unsupported graph. Otherwise returns the inputs whose elements decide dims.

    `foreign` gives the type of each value that has no dtype here.
    """
    large = {name for name, port in inputs.items() if len(port.dims or ()) > 1}
    sources = {name: {name} for name in inputs}
    deciding: set[str] = set()
    obstacles: Counter[str] = Counter()
    for node in graph.all_nodes():
        obstacles.update(f"{node.op_type} {why}".strip() for why in set(_obstacles(node, foreign)))
        if operator := operator_for(node.op_type, node.version):
            needed = {source for name in operator.deciding_inputs(node) for source in sources.get(name, ())}
            deciding |= needed
            if data := sorted(needed & large):
                obstacles[f"{node.op_type} whose result's dims depend on the elements of {brief(data[0])}"] += 1
        read = set().union(*(sources.get(name, ()) for name in _read_for_their_elements(node)))
        sources.update(dict.fromkeys(node.outputs, read))
    obstacles.update(
        f"{brief(name)}, which is {foreign[name]}" for name in (*inputs, *graph.outputs) if name in foreign
    )
    if obstacles:
        listed = (what if count == 1 else f"{what} ({count} nodes)" for what, count in sorted(obstacles.items()))
        raise Unimplemented(f"the model needs what is not supported: {'; '.join(listed)}")
    return [name for name in inputs if name in deciding]


def _obstacles(node: Node, foreign: Mapping[str, str]) -> Iterator[str]:
    if not node.version or not (operator := operator_for(node.op_type, node.version)):
        yield ""
    elif node.version > NEWEST_OPSET:
        yield f"of opset {node.version}"
    else:
        yield from operator.obstacles(node)
        yield from (f"on {foreign[name]}" for name in (*node.inputs, *node.outputs) if name in foreign)


def _read_for_their_elements(node: Node) -> list[str]:
    skipped = _READ_FOR_THEIR_DIMS.get(node.op_type)
    own = [name for place, name in enumerate(node.inputs) if place != skipped]
    return own + [name for branch in node.branches for name in branch.outputs]
