"""Constant folding: values that depend only on a program's `constants` are computed once, by programs of their own."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .inlining import CONVOLUTIONS, channels_last_weights, is_depthwise
from .nodes import ArgumentSlot, Node, Value, Writer, ancestors, producers
from .views import is_view


class Prepared(NamedTuple):
    """How to compute the value that the rest of the program reads as `argument`."""

    argument: str
    nodes: list[Node]
    value: Value


def constant_values(nodes: Iterable[Node], constants: Collection[Value]) -> set[Value]:
    """The values to fold. Leaves out ops that expand their operands, and ops that must report a bad index each time."""
    constant = set(constants)
    for node in nodes:
        if (
            constant.issuperset(node.reads.values())
            and not (node.operation.index_rule or node.always_runs)
            and not node.reads.keys() & node.writes
        ):
            grows = node.reads and _elements(node.writes.values()) > _elements(node.reads.values())
            if not grows and not any(value.slot for value in node.writes.values()):
                constant.update(node.writes.values())
    return constant


def lay_out_weights(nodes: Sequence[Node], constants: Collection[Value]) -> list[Node]:
    """Reorders a convolution's weights to channels-last if they are constant, or depthwise and so very small."""
    constant, writer = constant_values(nodes, constants), Writer()
    for node in nodes:
        weights = node.reads.get("weights") if node.op.kind in CONVOLUTIONS else None
        if weights and (weights in constant or is_depthwise(node.op)):
            writer.attribute_to(node)
            laid_out = writer.converted(weights, channels_last_weights(node.op, weights.desc.dtype))
            writer.rebind(node, node.reads | {"weights": laid_out}, node.writes)
        else:
            writer.nodes.append(node)
    return writer.nodes


def split(nodes: Sequence[Node], constants: Collection[Value]) -> tuple[list[Node], list[Prepared]]:
    """Returns the nodes that run at every execution, and the constant values that must be prepared for them."""
    constant, producer = constant_values(nodes, constants), producers(nodes)
    derived = set(constants)  # a prepared value is cached with its source tensors, and a fill has none
    for node in nodes:
        if not derived.isdisjoint(node.reads.values()):
            derived.update(constant.intersection(node.writes.values()))
    position = {node: index for index, node in enumerate(nodes)}

    stand_ins: dict[Value, Value] = {}
    prepared: list[Prepared] = []

    def prepared_input(value: Value) -> Value:
        if value not in derived or value not in producer or is_view(producer[value].op):
            return value
        if value not in stand_ins:
            argument = f"(prepared {len(prepared)})"
            prepared.append(Prepared(argument, sorted(ancestors([value], producer), key=position.__getitem__), value))
            stand_ins[value] = Value(value.desc, ArgumentSlot(argument))
        return stand_ins[value]

    wanted: set[Value] = set()
    rest = []
    for node in reversed(nodes):
        if node.always_runs or any(value in wanted or value.slot for value in node.writes.values()):
            reads = {name: prepared_input(value) for name, value in node.reads.items()}
            wanted.update(reads.values())
            rest.append(replace(node, reads=reads))
    return rest[::-1], prepared


def _elements(values: Iterable[Value]) -> int:
    return sum(math.prod(value.desc.dims) for value in values)
