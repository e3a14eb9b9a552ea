"""Finds everything in a graph that is not supported, before any dims are known."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from ..core.errors import Unimplemented, brief
from .operators import COUNTING, operator_for
from .structure import Graph, Node

NEWEST_OPSET = 29


def check_support(graph: Graph, foreign: Mapping[str, str], widened: Collection[str]) -> None:
    """`foreign` gives the type of each value that has no dtype here. The `widened` ones can still be dequantized."""
    missing: Counter[str] = Counter()
    for node in graph.all_nodes():
        op_type = node.op_type.removesuffix(COUNTING)
        missing.update(f"{op_type} {why}".strip() for why in set(_unsupported_features(node, foreign, widened)))
    ports = (*graph.inputs, *graph.outputs)
    missing.update(f"{brief(name)}, which is {foreign[name]}" for name in ports if name in foreign)
    if missing:
        listed = (what if count == 1 else f"{what} ({count} nodes)" for what, count in sorted(missing.items()))
        raise Unimplemented(f"the model needs what is not supported: {'; '.join(listed)}")


def _unsupported_features(node: Node, foreign: Mapping[str, str], widened: Collection[str]) -> Iterator[str]:
    if node.version > NEWEST_OPSET or (node.version and node.op_type == "Scan"):
        yield f"of opset {node.version}"
    elif not node.version or not (operator := operator_for(node.op_type, node.version)):
        yield ""
    else:
        yield from operator.unsupported_features(node)
        exempt = widened if node.op_type.endswith("DequantizeLinear") else ()
        names = (name for name in (*node.inputs, *node.outputs) if name in foreign and name not in exempt)
        yield from (f"on {foreign[name]}" for name in names)
