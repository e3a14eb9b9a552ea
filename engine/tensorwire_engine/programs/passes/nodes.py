"""A program as its passes see it: ops in order, over values that are written once."""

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
from ...primitives.contract.operation import WORKSPACE, Operation, resolve
from ...primitives.contract.tensor_lists import OverTensorLists

ALIGNMENT = 256

_POST_OP_OPERAND = re.compile(r"post_op_(\d+)_(src_[12])")


class Home(NamedTuple):
    """A place in one of the program's own arguments."""

    argument: str
    is_result: bool = False
    offset: int = 0


@dataclass(eq=False, slots=True)
class Value:
    desc: MemoryDesc
    home: Home | None = None
    base: Value | None = None
    """Set on a view: the value in whose memory it lies, `offset` bytes in."""
    offset: int = 0

    @property
    def root(self) -> Value:
        return self.base or self


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An `inout` argument is among both the reads and the writes. Builds share nodes, so none is changed."""

    operation: Operation
    reads: dict[str, Value]
    writes: dict[str, Value]
    origins: tuple[str, ...]
    """The ops that it stands for, as the client would find them: `ops[3]`, `gradient of ops[0].ops[2]`."""
    is_detached: bool = False
    rounds: bool = False
    """The program asks for its result to be rounded to that dtype, so nothing after it may use more digits."""

    @property
    def op(self) -> Any:
        return self.operation.descriptor

    @property
    def is_forward(self) -> bool:
        return self.operation.descriptor.prop.startswith("forward")

    def is_plain(self, *kinds: str) -> bool:
        """Whether it is a forward op of one of these kinds, without attributes."""
        return self.op.kind in kinds and self.is_forward and not has_attributes(self.op)

    def operands_of(self, post_op: int) -> dict[str, Value]:
        prefix = f"post_op_{post_op}_"
        return {name.removeprefix(prefix): value for name, value in self.reads.items() if name.startswith(prefix)}

    def is_free(self, argument: str) -> bool:
        """Whether the argument's layout and dtype can change alone. A workspace is laid out after its `src`."""
        is_inout = argument in self.reads and argument in self.writes
        return not is_inout and not (argument == "src" and WORKSPACE in self.operation.arguments)


class Graph(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Value]
    results: dict[str, Value]
    """The outputs, and the new values of the updated inputs."""


class Training(NamedTuple):
    forward: Graph
    backward: Graph
    """Its inputs are the outputs' gradients. Its nodes also read the forward's values."""
    repeated: list[Node]
    """The forward nodes that a backward on its own runs again, since that costs less than keeping their results."""
    saved: dict[Value, Home]
    workspace_bytes: int
    inputs_read: tuple[str, ...]


class Writer:
    """Collects nodes, and puts a reorder wherever a value is not as its op needs it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins: tuple[str, ...] = ()
        self.is_detached = False
        self._conversions: dict[tuple[Value, MemoryDesc, bool], Value] = {}

    def stand_for(self, node: Node) -> None:
        self.origins, self.is_detached = node.origins, node.is_detached

    def add(
        self, operation: Operation, reads: Mapping[str, Value], writes: Mapping[str, Value] = {}, rounds: bool = False
    ) -> dict[str, Value]:
        """Returns what the op writes: the values in `writes`, and new ones for the rest."""
        sources, targets = {}, {}
        for name, (desc, role) in operation.arguments.items():
            if role != "output":
                sources[name] = self.converted(reads[name], desc)
            if role != "input":
                targets[name] = writes[name] if name in writes and writes[name].desc == desc else Value(desc)
        self.nodes.append(Node(operation, sources, targets, self.origins, self.is_detached, rounds))
        for name, value in writes.items():
            if value is not targets[name]:
                self.copy(targets[name], value)
        return targets | dict(writes)

    def redo(self, node: Node, reads: Mapping[str, Value], writes: Mapping[str, Value]) -> None:
        """Adds the node over other values, which its op takes as they are where it can."""
        self.stand_for(node)
        descs = {name: value.desc for name, value in (*reads.items(), *writes.items()) if node.is_free(name)}
        self.add(restated(node.operation, descs) or node.operation, reads, writes, node.rounds)

    def apply(self, descriptor: Descriptor, into: Value | None = None, **reads: Value) -> Value:
        """Adds an op that takes the memory descriptors of its inputs from them, and returns its `dst`."""
        if into:
            descriptor = descriptor.model_copy(update={"dst": into.desc})
        operation = resolve(descriptor, {name: value.desc for name, value in reads.items()})
        return self.add(operation, reads, {"dst": into} if into else {})["dst"]

    def converted(self, value: Value, desc: MemoryDesc) -> Value:
        if value.desc == desc:
            return value
        key = (value, desc, self.is_detached)
        if key not in self._conversions:
            self._conversions[key] = self.copy(value, Value(desc))
        return self._conversions[key]

    def copy(self, source: Value, target: Value, rounds: bool = False) -> Value:
        return self.add(_reorder(source.desc, target.desc), {"src": source}, {"dst": target}, rounds)["dst"]


def restated(
    operation: Operation, tensors: Mapping[str, MemoryDesc | MemorySpec], **fields: object
) -> Operation | None:
    """The operation with other fields, and other tensors as far as it has fields for them. None if that is invalid."""
    arguments = operation.arguments
    changed = tuple(
        (name, new) for name, new in tensors.items() if name not in arguments or arguments[name].desc != new
    )
    return _restated(operation, changed, tuple(fields.items())) if changed or fields else operation


# Equal layers share one Operation, so what is learned about it serves them all.
@lru_cache(4096)
def _restated(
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
    """A copy that reads the stand-ins in `values`, and writes new values, which it adds there."""
    reads = {name: values[value] for name, value in node.reads.items()}
    writes = {name: Value(value.desc) for name, value in node.writes.items()}
    values.update(zip(node.writes.values(), writes.values(), strict=True))
    return replace(node, reads=reads, writes=writes, **changes)


def needed(nodes: Sequence[Node], values: Iterable[Value] = ()) -> list[Node]:
    """The nodes that lead to these values or to a result. An op without results is a check, and always runs."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if not node.writes or any(value in wanted or value.home for value in node.writes.values()):
            kept.append(node)
            wanted.update(node.reads.values())
    return kept[::-1]


def uses(nodes: Iterable[Node]) -> Counter[Value]:
    return Counter(value for node in nodes for value in node.reads.values())


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.writes.values()}


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
