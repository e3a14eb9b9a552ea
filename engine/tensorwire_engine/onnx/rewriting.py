"""Rewrites a node, as it is read, into the simpler nodes that run in its place.

A new value's name is that of an old one with a space and a word after it.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .operators import COUNTERS, COUNTING, OPERATORS
from .operators.random import is_random
from .shape_arithmetic import deciding_inputs
from .structure import Graph, Node

_NEWEST_SCAN = 29


def rewritten(node: Node) -> list[Node]:
    if node.op_type in COUNTERS:
        return _in_halves(node)
    if node.op_type == "Loop":
        count = len(node.outputs) - _carried(node)
        return _loop(node, [0] * count, [0] * count)
    if node.op_type == "Scan" and 9 <= node.version <= _NEWEST_SCAN:
        return _scan(node)
    if is_random(node) and "seed" in node.attributes:
        seed = np.random.default_rng(list(struct.pack("<f", node.attributes["seed"])))
        return [replace(node, attributes={**node.attributes, "seed": seed})]
    return [node]


def _in_halves(node: Node) -> list[Node]:
    """The first half counts the result's elements, and the second makes a result of that size."""
    first, second = COUNTERS[node.op_type].parameters, OPERATORS[node.op_type].parameters
    between = [f"{node.outputs[-1]} count", f"{node.outputs[-1]} state"]
    early = {name: value for name, value in node.attributes.items() if name in first}
    late = {name: value for name, value in node.attributes.items() if name in second or name not in first}
    counting = replace(node, op_type=node.op_type + COUNTING, outputs=between, attributes=early)
    return [counting, replace(node, inputs=between, attributes=late)]


def _carried(loop: Node) -> int:
    return len(loop.attributes["body"].inputs) - 2


def _loop(node: Node, axes: Sequence[int], directions: Sequence[int]) -> list[Node]:
    """The host reads the condition after each trip. A scan output is a sequence, until a node of its own stacks it."""
    body, carried = node.attributes["body"], _carried(node)
    condition, *results = body.outputs
    if carried < 0 or len(node.inputs) > carried + 2 or len(results) != len(node.outputs):
        raise ValueError(f"{node} and its body have different numbers of inputs or outputs")
    decide = _added("Decide", node, [condition], f"{condition} decided")
    body = replace(body, nodes=[*body.nodes, decide], outputs=[*decide.outputs, *results])
    stacks = [
        _added("ScanOutput", node, [f"{name} steps"], name, port=port, axis=axis, is_reversed=direction)
        for name, port, axis, direction in zip(
            node.outputs[carried:], body.output_ports[carried + 1 :], axes, directions, strict=True
        )
    ]
    inputs = [*node.inputs, *[""] * (carried + 2 - len(node.inputs))]
    outputs = [*node.outputs[:carried], *(stack.inputs[0] for stack in stacks)]
    deciding = {body.inputs[1], *deciding_inputs(body, body.inputs, body.inputs[:1])}
    attributes = {**node.attributes, "body": body, "deciding": deciding}
    loop = replace(node, inputs=inputs, outputs=outputs, attributes=attributes)
    return [loop, *(stack for stack in stacks if stack.outputs[0])]


def _scan(node: Node) -> list[Node]:
    """A `Loop` whose body first picks its slices by the trip's number."""
    body: Graph = node.attributes["body"]
    states = len(node.inputs) - node.attributes["num_scan_inputs"]
    scanned, stacked = node.inputs[states:], node.outputs[states:]

    def each(attribute: str, names: Sequence[str]) -> Sequence[int]:
        return node.attributes.get(attribute) or [0] * len(names)

    step, condition, length = (f"{node.outputs[-1]} {word}" for word in ("step", "condition", "length"))
    axes = each("scan_input_axes", scanned)
    picks = [
        _added("ScanInput", node, [whole, step], part, axis=axis, is_reversed=direction)
        for whole, part, axis, direction in zip(
            scanned, body.inputs[states:], axes, each("scan_input_directions", scanned), strict=True
        )
    ]
    body = Graph(
        [*picks, *body.nodes],
        body.constants,
        [step, condition, *body.inputs[:states]],
        [condition, *body.outputs],
        [body.output_ports[0], *body.output_ports],
    )
    loop = replace(node, op_type="Loop", inputs=[length, "", *node.inputs[:states]], attributes={"body": body})
    outputs = _loop(loop, each("scan_output_axes", stacked), each("scan_output_directions", stacked))
    return [_added("ScanLength", node, scanned, length, axes=axes), *outputs]


def _added(op_type: str, beside: Node, inputs: Sequence[str], output: str, **attributes: Any) -> Node:
    return Node(f"tensorwire.{op_type}", beside.name, inputs, [output], attributes, 1)
