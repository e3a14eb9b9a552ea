"""Removes dead ops, duplicate ops, and reorders that change no number."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.dtypes import INT8S, DType
from .nodes import Node, Value, Writer, live_nodes, revised

_EXACT_IN_F32 = (DType.F32, DType.BF16, DType.F16, *INT8S, DType.BOOL)


def simplify(nodes: Sequence[Node]) -> list[Node]:
    writer = Writer()
    same: dict[Value, Value] = {}
    narrow: dict[Value, Value] = {}
    known: dict[tuple[object, ...], Node] = {}
    for node in live_nodes(nodes):
        reads = {name: same.get(value, value) for name, value in node.reads.items()}
        if node.op.kind in ("eltwise", "binary", "reorder") and node.is_forward:
            reads = _past_widening(node, reads, narrow)
        is_result = any(value.slot for value in node.writes.values())
        if node.is_plain("reorder") and not is_result:
            source, target = reads["src"], node.writes["dst"]
            if source.desc.dtype == target.desc.dtype:
                same[target] = source
                continue
            if target.desc.dtype is DType.F32 and source.desc.dtype in _EXACT_IN_F32:
                narrow[target] = source
        key = node.operation.key, node.rounds, node.region, *reads.values()
        equal = node if is_result or node.is_collective else known.setdefault(key, node)
        if equal is node:
            writer.rebind(node, reads, node.writes)
        else:
            same.update((value, equal.writes[name]) for name, value in node.writes.items())
    return live_nodes(writer.nodes)


def _past_widening(node: Node, reads: dict[str, Value], narrow: dict[Value, Value]) -> dict[str, Value]:
    """Reads the sources of exact casts to f32, since an op with a floating result widens its operands itself."""
    sources = {name: narrow[value] for name, value in reads.items() if value in narrow and "src" in name.split("_")}
    descs = {name: value.desc for name, value in sources.items()}
    is_allowed = sources and node.op.dst.dtype.is_floating and not node.op.scales and revised(node.operation, descs)
    return reads | sources if is_allowed else reads
