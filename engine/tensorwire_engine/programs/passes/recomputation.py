"""Gradient checkpointing: backward computes the values inside a region again, so that forward need not keep them."""

from __future__ import annotations

from dataclasses import replace

from .nodes import Graph, Node, Value, substituted


def recompute_regions(forward: Graph, backward: Graph) -> Graph:
    """Copies a region's ops into backward, each just before the first op that needs its result.

    The copies start from the values that forward keeps: those made outside all regions, and those that leave theirs.
    """
    inside = _inside_regions(forward)
    if not inside:
        return backward
    position = {node: index for index, node in enumerate(forward.nodes)}
    copies: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in backward.nodes:
        missing, pending = set(), list(node.reads.values())
        while pending:
            if (producer := inside.get(value := pending.pop())) and value not in copies and producer not in missing:
                missing.add(producer)
                pending += producer.reads.values()
        for original in sorted(missing, key=position.__getitem__):
            values = {value: copies.get(value, value) for value in original.reads.values()}
            origins = tuple(f"recomputation of {origin}" for origin in original.origins)
            nodes.append(substituted(original, values, origins=origins, region=f"{original.region} again"))
            copies.update((value, values[value]) for value in original.writes.values() if value in inside)
        nodes.append(replace(node, reads={name: copies.get(value, value) for name, value in node.reads.items()}))
    return backward._replace(nodes=nodes)


def _inside_regions(forward: Graph) -> dict[Value, Node]:
    """The values that are made and read within one region, each with its producer."""
    inside = {value: node for node in forward.nodes if node.region for value in node.writes.values()}
    for node in forward.nodes:
        for value in node.reads.values():
            if value in inside and inside[value].region != node.region:
                del inside[value]
    for value in forward.results.values():
        inside.pop(value, None)
    return inside
