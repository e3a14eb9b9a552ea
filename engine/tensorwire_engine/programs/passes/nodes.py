"""The graph that the passes work on: nodes in execution order, over values that are each written once (SSA)."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc, MemorySpec
from ...primitives import Descriptor, Reorder
from ...primitives.contract.attribute_rules import has_attributes
from ...primitives.contract.collective import Collective
from ...primitives.contract.operation import WORKSPACE, Operation, resolve
from ...primitives.contract.tensor_lists import OverTensorLists

ALIGNMENT = 256

_POST_OP_OPERAND = re.compile(r"post_op_(\d+)_(src_[12])")


class ArgumentSlot(NamedTuple):
    """Where a value lives if it is not in the scratchpad: `offset` bytes into one of the program's arguments."""

    argument: str
    is_result: bool = False
    offset: int = 0


@dataclass(eq=False, slots=True)
class Value:
    desc: MemoryDesc
    slot: ArgumentSlot | None = None
    base: Value | None = None
    """Set on a view: the value in whose memory it lies, `offset` bytes in."""
    offset: int = 0

    @property
    def root(self) -> Value:
        return self.base or self


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One op. An `inout` argument is in both `reads` and `writes`. Nodes are immutable, since builds share them."""

    operation: Operation
    reads: dict[str, Value]
    writes: dict[str, Value]
    origins: tuple[str, ...]
    """The ops of the program that it came from: `ops[3]`, `gradient of ops[0].ops[2]`."""
    is_detached: bool = False
    rounds: bool = False
    """An explicit cast: its result must be rounded, so no later op may fuse with it and read the unrounded value."""
    region: str = ""
    """The region that backward recomputes it with, if any. Equal ops of different regions are never merged."""

    @property
    def op(self) -> Any:
        return self.operation.descriptor

    @property
    def is_forward(self) -> bool:
        return self.operation.descriptor.prop.startswith("forward")

    @property
    def is_collective(self) -> bool:
        """Whether it exchanges tensors with other sessions."""
        return isinstance(op := self.operation.descriptor, Collective) and op.members > 1

    @property
    def always_runs(self) -> bool:
        """An op without results is a check, and other sessions wait for a collective. No pass may drop either."""
        return not self.writes or self.is_collective

    def is_plain(self, *kinds: str) -> bool:
        """Whether it is a forward op of one of these kinds, without attributes."""
        return self.op.kind in kinds and self.is_forward and not has_attributes(self.op)

    def operands_of(self, post_op: int) -> dict[str, Value]:
        prefix = f"post_op_{post_op}_"
        return {name.removeprefix(prefix): value for name, value in self.reads.items() if name.startswith(prefix)}

    def can_change(self, argument: str) -> bool:
        """Whether a pass may change the argument's layout and dtype. A workspace depends on its op's `src`."""
        is_inout = argument in self.reads and argument in self.writes
        return not is_inout and not (argument == "src" and WORKSPACE in self.operation.arguments)


class Graph(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Value]
    results: dict[str, Value]
    """The outputs, and the new values of the updated inputs."""


class Training(NamedTuple):
    """A differentiated program."""

    forward: Graph
    backward: Graph
    """Its inputs are the outputs' gradients. Its nodes also read the forward's values."""
    recomputed: list[Node]
    """The views and fills that a separate backward program runs again, which is cheaper than saving them."""
    saved: dict[Value, ArgumentSlot]
    """The place in the workspace of each forward value that backward reads."""
    workspace_bytes: int
    inputs_read: tuple[str, ...]
    """The inputs that backward reads, which must not change after forward."""


class Writer:
    """Builds a list of nodes. Inserts a reorder wherever a value lacks the layout or dtype that its op needs."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins: tuple[str, ...] = ()
        self.is_detached = False
        self.region = ""
        self._conversions: dict[tuple[Value, MemoryDesc, bool, str], Value] = {}

    def attribute_to(self, node: Node) -> None:
        """The nodes that are added next take over this node's origins and region, and whether it is detached."""
        self.origins, self.is_detached, self.region = node.origins, node.is_detached, node.region

    def add(
        self, operation: Operation, reads: Mapping[str, Value], writes: Mapping[str, Value] = {}, rounds: bool = False
    ) -> dict[str, Value]:
        """Adds an op and returns its results: the values in `writes`, and new ones for the other arguments."""
        sources, targets = {}, {}
        for name, (desc, role) in operation.arguments.items():
            if role != "output":
                sources[name] = self.converted(reads[name], desc)
            if role != "input":
                targets[name] = writes[name] if name in writes and writes[name].desc == desc else Value(desc)
        self.nodes.append(Node(operation, sources, targets, self.origins, self.is_detached, rounds, self.region))
        for name, value in writes.items():
            if value is not targets[name]:
                self.copy(targets[name], value)
        return targets | dict(writes)

    def rebind(self, node: Node, reads: Mapping[str, Value], writes: Mapping[str, Value]) -> None:
        """Adds the node with other operands and results, adapting its op to their layouts where it can."""
        self.attribute_to(node)
        descs = {name: value.desc for name, value in (*reads.items(), *writes.items()) if node.can_change(name)}
        self.add(revised(node.operation, descs) or node.operation, reads, writes, node.rounds)

    def apply(self, descriptor: Descriptor, into: Value | None = None, **reads: Value) -> Value:
        """Adds an op that takes the memory descriptors of its inputs from them, and returns its `dst`."""
        if into:
            descriptor = descriptor.model_copy(update={"dst": into.desc})
        operation = resolve(descriptor, {name: value.desc for name, value in reads.items()})
        return self.add(operation, reads, {"dst": into} if into else {})["dst"]

    def converted(self, value: Value, desc: MemoryDesc) -> Value:
        if value.desc == desc:
            return value
        key = (value, desc, self.is_detached, self.region)
        if key not in self._conversions:
            self._conversions[key] = self.copy(value, Value(desc))
        return self._conversions[key]

    def copy(self, source: Value, target: Value, rounds: bool = False) -> Value:
        return self.add(_reorder(source.desc, target.desc), {"src": source}, {"dst": target}, rounds)["dst"]


def revised(operation: Operation, tensors: Mapping[str, MemoryDesc | MemorySpec], **fields: object) -> Operation | None:
    """A copy of the operation with other fields and tensor descriptors, or None if its contract refuses them."""
    arguments = operation.arguments
    changed = tuple(
        (name, new) for name, new in tensors.items() if name not in arguments or arguments[name].desc != new
    )
    return _revised(operation, changed, tuple(fields.items())) if changed or fields else operation


# Equal layers share one Operation, so one cache entry serves them all.
@lru_cache(4096)
def _revised(
    operation: Operation, tensors: tuple[tuple[str, object], ...], changes: tuple[tuple[str, Any], ...]
) -> Operation | None:
    descriptor, fields, descs = operation.descriptor, dict(changes), dict(tensors)
    post_ops = list(fields.get("post_ops", descriptor.post_ops))
    for name, desc in tensors:
        if match := _POST_OP_OPERAND.fullmatch(name):
            post_ops[int(match[1])] = post_ops[int(match[1])].model_copy(update={match[2]: desc})
        elif isinstance(getattr(descriptor, name, None), MemoryDesc):
            fields[name] = desc
    for name in descriptor._lists if isinstance(descriptor, OverTensorLists) else ():
        if isinstance(entries := getattr(descriptor, name), tuple):
            pairs = zip(descriptor._suffixes, entries, strict=True)  # type: ignore[attr-defined]
            fields[name] = tuple(descs.get(name + suffix, entry) for suffix, entry in pairs)
    try:
        return resolve(descriptor.model_copy(update=fields | {"post_ops": tuple(post_ops)}))
    except InvalidArguments:
        return None


@lru_cache(1024)
def _reorder(source: MemoryDesc, target: MemoryDesc) -> Operation:
    return resolve(Reorder(src=source, dst=target))


def has_f64(operation: Operation) -> bool:
    """An op computes in f64 if any of its tensors is f64, and otherwise in f32."""
    return any(desc.dtype is DType.F64 for desc, _ in operation.arguments.values())


def substituted(node: Node, values: dict[Value, Value], **changes: Any) -> Node:
    """Copies a node, mapping its operands through `values`. Adds its new results to that mapping."""
    reads = {name: values[value] for name, value in node.reads.items()}
    writes = {name: Value(value.desc) for name, value in node.writes.items()}
    values.update(zip(node.writes.values(), writes.values(), strict=True))
    return replace(node, reads=reads, writes=writes, **changes)


def live_nodes(nodes: Sequence[Node], values: Iterable[Value] = ()) -> list[Node]:
    """The nodes that lead to these values or to a result, and those that always run."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if node.always_runs or any(value in wanted or value.slot for value in node.writes.values()):
            kept.append(node)
            wanted.update(node.reads.values())
    return kept[::-1]


def uses(nodes: Iterable[Node]) -> Counter[Value]:
    return Counter(value for node in nodes for value in node.reads.values())


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.writes.values()}


def ancestors(values: Iterable[Value], producer: Mapping[Value, Node]) -> set[Node]:
    found, pending = set(), list(values)
    while pending:
        if (node := producer.get(pending.pop())) and node not in found:
            found.add(node)
            pending += node.reads.values()
    return found


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
