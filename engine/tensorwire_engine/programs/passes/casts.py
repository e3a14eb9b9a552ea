"""Removes the casts and views that need not exist. It runs before differentiation, so backward is spared them too."""

from __future__ import annotations

from dataclasses import replace

from ...core.dtypes import DType
from ...core.memory import unblocked
from .nodes import Graph, Node, Value, Writer, producers, revised, uses
from .views import is_view

_COMPUTE_IN_F32 = frozenset(
    {"binary", "eltwise", "reorder", "reduction", "softmax", "cross_entropy", "mse"}
    | {"group_normalization", "layer_normalization"}
)
"""The kinds that give the same result for a bf16 or f16 operand as for its f32 copy."""


def share_views_and_casts(graph: Graph) -> Graph:
    """Keeps one of each set of equal views or casts, and drops plain copies.

    `x.T[t]` in a loop then slices one transpose, and so has one gradient of the size of `x` instead of one a step.
    """
    same: dict[Value, Value] = {}
    known: dict[tuple[object, ...], Value] = {}
    nodes = []
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.reads.values()):
            node = replace(node, reads={name: same.get(value, value) for name, value in node.reads.items()})
        if is_view(node.op) or node.is_plain("reorder"):
            source, target = node.reads["src"], node.writes["dst"]
            is_copy = node.op.kind == "reorder" and source.desc == target.desc and not node.is_detached
            key = (source, node.operation.key, node.rounds, node.is_detached, node.region)
            if (first := source if is_copy else known.setdefault(key, target)) is not target:
                same[target] = first
                continue
        nodes.append(node)
    return Graph(nodes, graph.inputs, {name: same.get(value, value) for name, value in graph.results.items()})


def skip_widening_casts(graph: Graph) -> Graph:
    """Lets the only reader of `x.float()` read `x`, also through views: a loss then reads its logits as bf16.

    A cast with several readers stays, so that their gradients are summed in f32 before they are rounded.
    """
    producer, count = producers(graph.nodes), uses(graph.nodes)
    count.update(graph.results.values())

    def cast_and_views(value: Value) -> list[Node]:
        """The nodes from a widening cast to this value, if nothing else reads their results."""
        chain: list[Node] = []
        while (node := producer.get(value)) and count[value] == 1 and not node.is_detached:
            chain.insert(0, node)
            if not is_view(node.op):
                return chain if _is_widening(node) else []
            value = node.reads["src"]
        return []

    writer, skipped = Writer(), set[Node]()
    for node in graph.nodes:
        chains = {name: chain for name in _float_operands(node) if (chain := cast_and_views(node.reads[name]))}
        narrow = {name: unblocked(node.reads[name].desc, chain[0].op.src.dtype) for name, chain in chains.items()}
        if not chains or not revised(node.operation, narrow):
            writer.nodes.append(node)
            continue
        reads = dict(node.reads)
        for name, (cast, *views) in chains.items():
            reads[name] = cast.reads["src"]
            for view in views:
                result = Value(unblocked(view.op.dst, cast.op.src.dtype))
                writer.rebind(view, {"src": reads[name]}, {"dst": result})
                reads[name] = result
            skipped.update((cast, *views))
        writer.rebind(node, reads, node.writes)
        producer.update(dict.fromkeys(node.writes.values(), writer.nodes[-1]))
    return graph._replace(nodes=[node for node in writer.nodes if node not in skipped])


def _is_widening(node: Node) -> bool:
    return node.is_plain("reorder") and node.op.src.dtype in (DType.BF16, DType.F16) and node.op.dst.dtype is DType.F32


def _float_operands(node: Node) -> list[str]:
    if node.op.kind not in _COMPUTE_IN_F32 or not node.is_plain(node.op.kind) or not node.op.dst.dtype.is_floating:
        return []
    return [name for name in ("src", "src_1") if name in node.reads and node.can_change(name)]
