"""On the host, lays a program's values out within its `all_reduce` messages, so that they need no copy in or out.

The op that makes a source writes it into the message, the library adds up in place, and later ops read the sums there.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...core.dtypes import DType
from ...core.memory import MemoryDesc
from ...programs.passes.memory import allocate
from ...programs.passes.nodes import Node, Value
from .steps import Step

_ALIGNMENT = 64


class Messages(NamedTuple):
    """Offsets in the buffer `MESSAGES`."""

    values: dict[Value, int]
    """Of the values that lie in a message, and not in the scratchpad."""
    steps: dict[int, int]
    """Of the message that each of these steps sends or receives."""
    in_place: dict[int, list[str]]
    """For each of those steps, the arguments that lie in its message."""
    size_bytes: int


def lay_out_messages(steps: Sequence[Step]) -> Messages:
    if not (halves := _halves(steps)):
        return Messages({}, {}, {}, 0)
    last_use = {value.root: index for index, step in enumerate(steps) for value in step.values.values()}
    places: dict[Value, tuple[Value, int]] = {}
    messages: dict[int, Value] = {}
    in_place: defaultdict[int, list[str]] = defaultdict(list)
    received: dict[tuple[Value, ...], Value] = {}
    for send, receive in halves:
        node = steps[send].node
        sources, results = _listed(node, "src", node.reads), _listed(node, "dst", steps[receive].node.writes)
        dtype = DType(node.op.wire_dtype or sources[0].desc.dtype)
        parts = [MemoryDesc(own.desc.dims, dtype) for own in sources]
        *offsets, size = itertools.accumulate((own.size_bytes for own in parts), initial=0)
        if not size:
            continue
        dying = {own for own in sources if last_use[own.root] == send}
        message = Value(MemoryDesc([size // dtype.itemsize], dtype))
        if (earlier := received.get(sources)) and earlier.desc == message.desc and dying.issuperset(sources):
            message = earlier
        messages[send] = messages[receive] = received[results] = message
        for index, name, values in (send, "src", sources), (receive, "dst", results):
            for suffix, value, part, offset in zip(node.op._suffixes, values, parts, offsets, strict=True):
                fits = (index == receive or value in dying) and _can_move(value, part) and not offset % _ALIGNMENT
                if fits and places.setdefault(value.root, (message, offset)) == (message, offset):
                    in_place[index].append(name + suffix)

    touched = [[places[own.root][0] for own in step.values.values() if own.root in places] for step in steps]
    for index, message in messages.items():
        touched[index].append(message)
    arena = allocate(touched)
    return Messages(
        {value: arena.offsets[message] + offset for value, (message, offset) in places.items()},
        {index: arena.offsets[message] for index, message in messages.items()},
        in_place,
        max(arena.used_bytes),
    )


def _halves(steps: Sequence[Step]) -> list[tuple[int, int]]:
    """The steps that send and receive each `all_reduce`."""
    halves = [(index, step.node) for index, step in enumerate(steps) if step.node.is_collective]
    sends = [index for index, node in halves if node.op.kind == "all_reduce" and node.reads]
    receives = [index for index, node in halves if node.op.kind == "all_reduce" and node.writes]
    return list(zip(sends, receives, strict=True))


def _listed(node: Node, name: str, values: dict[str, Value]) -> tuple[Value, ...]:
    return tuple(values[name + suffix] for suffix in node.op._suffixes)


def _can_move(value: Value, part: MemoryDesc) -> bool:
    """Whether it is all of an intermediate's memory, and has the bytes that travel."""
    root = value.root
    return not root.slot and value.desc == part and not value.offset and root.desc.size_bytes == part.size_bytes
