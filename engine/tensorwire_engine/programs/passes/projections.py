"""Joins the inner products of one source, such as attention's query, key and value, by stacking constant weights.

At a small batch a product takes little longer than its launch, and three narrow ones fill a GPU worse than one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import groupby

from ...core.memory import MemoryDesc
from ...primitives import Slice
from ...primitives.contract.operation import resolve
from .concats import concatenated
from .nodes import Node, Value, Writer, ancestors, producers
from .views import is_view

_PRODUCTS = ("inner_product", "matmul", "attention", "convolution")
_EPILOGUES = ("eltwise", "binary", "reorder")
_ALIGNED_CHANNELS = 16  # so that each product's share of the result starts on a whole vector


def join_projections(nodes: Sequence[Node], constant: Collection[Value]) -> list[Node]:
    producer = producers(nodes)
    groups = {group[0]: group for group in _siblings(nodes, constant, producer) if len(group) > 1}
    joined = {node for group in groups.values() for node in group}
    early = ancestors((value for node in joined for name, value in node.reads.items() if name != "src"), producer)
    writer = Writer()
    for node in sorted(nodes, key=lambda node: node not in early):
        if node in groups:
            _join(groups[node], writer)
        elif node not in joined:
            writer.nodes.append(node)
    return writer.nodes


def _siblings(nodes: Sequence[Node], constant: Collection[Value], producer: dict[Value, Node]) -> Iterable[list[Node]]:
    """Joining these costs no memory: their weights are prepared anyway, and no other product runs between them."""
    readers = defaultdict[Value, list[Node]](list)
    for node in nodes:
        for value in node.reads.values():
            readers[value].append(node)

    def is_prepared(weights: Value) -> bool:
        return len(readers[weights]) == 1 and weights in producer and not is_view(producer[weights].op)

    def has_epilogue(result: Value) -> bool:
        """Such a product stays apart, since an epilogue cannot fuse with a part of a result."""
        if len(readers[result]) != 1:
            return False
        (reader,) = readers[result]
        return has_epilogue(reader.writes["dst"]) if is_view(reader.op) else reader.op.kind in _EPILOGUES

    def key(node: Node) -> Hashable:
        if (
            _is_projection(node, constant)
            and is_prepared(node.reads["weights"])
            and not has_epilogue(node.writes["dst"])
        ):
            dtypes = [(name, desc.dtype) for name, (desc, _) in node.operation.arguments.items()]
            return node.reads["src"], node.op.math_mode, *dtypes
        return node

    return (list(group) for _, group in groupby((node for node in nodes if node.op.kind in _PRODUCTS), key))


def _is_projection(node: Node, constant: Collection[Value]) -> bool:
    if not node.is_plain("inner_product") or node.writes["dst"].slot:
        return False
    channels, *inner = node.op.weights.dims
    has_constant_weights = all((value in constant) == (name != "src") for name, value in node.reads.items())
    return has_constant_weights and len(inner) == 1 and channels > 0 and not channels % _ALIGNED_CHANNELS


def _join(products: Sequence[Node], writer: Writer) -> None:
    first = products[0]
    writer.attribute_to(first)
    writer.origins = tuple(origin for node in products for origin in node.origins)
    names = [name for name in first.reads if name != "src"]
    stacks = {name: concatenated([node.reads[name] for node in products], 0, writer) for name in names}
    dst = MemoryDesc([first.op.dst.dims[0], stacks["weights"].desc.dims[0]], first.op.dst.dtype)
    fields = {name: stack.desc for name, stack in stacks.items()} | {"dst": dst}
    whole, start = writer.add(resolve(first.op.model_copy(update=fields)), first.reads | stacks)["dst"], 0
    for node in products:
        stop = start + node.op.dst.dims[1]
        writer.apply(Slice(starts=[None, start], stops=[None, stop]), node.writes["dst"], src=whole)
        start = stop
