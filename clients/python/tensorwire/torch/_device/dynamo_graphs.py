"""Inspects and adjusts one of Dynamo's graphs before the back end records it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint


def keep_draws_in_checkpoints(graph: GraphModule) -> None:
    """Dynamo's own operator leaves the random state to the compiler, and would recompute with other dropout masks."""
    for module, node in _nodes(graph):
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target, node.kwargs = _checkpointed, {}
            module.recompile()


def _checkpointed(function: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False)


def take_floats_as_numbers(graph: GraphModule) -> list[int]:
    """Dynamo passes a float that may change as a CPU tensor. The graph now takes the float; gives their positions."""
    places = []
    for place, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        example = node.meta.get("example_value")
        is_on_cpu = isinstance(example, torch.Tensor) and example.device.type == "cpu" and not example.ndim
        if is_on_cpu and all(own.op == "call_method" and own.target == "item" for own in node.users):
            places.append(place)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.graph.erase_node(user)
    graph.recompile()
    return places


def find_outside(graph: GraphModule) -> object | None:
    """Something that makes the graph depend on more than the values of its inputs.

    A module or a tensor that the graph holds may change between calls, a custom operator may run any Python, and
    `as_strided` may read any part of a storage.
    """
    return next((node.target for module, node in _nodes(graph) if _reaches_outside(module, node)), None)


def _reaches_outside(graph: GraphModule, node: Node) -> bool:
    if node.op == "get_attr":
        return not isinstance(getattr(graph, str(node.target), None), GraphModule)
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    is_custom = is_operator and not str(node.target).startswith("aten.")
    return node.op == "call_module" or is_custom or (node.op != "placeholder" and "as_strided" in str(node.target))


def _nodes(graph: GraphModule) -> Iterator[tuple[GraphModule, Node]]:
    """With those of the graphs within it, such as a checkpoint's."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            yield from ((module, node) for node in module.graph.nodes)
