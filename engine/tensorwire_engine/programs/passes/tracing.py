"""Turns a resolved program into nodes: unfolds nested ones, and gives each value its dtype and a first layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...core.layout import Tag, channels_last
from ...core.memory import MemoryDesc, MemorySpec, retyped, unblocked
from ...primitives.contract.operation import WORKSPACE, Operation
from .nodes import Home, Node, Value, Writer, restated, substituted
from .precision import narrowed
from .views import is_view, plainly_spelled, view_of

if TYPE_CHECKING:
    from ..model import Program, ProgramOp
    from .training import Training

CONVOLUTIONS = ("convolution", "deconvolution")


class Graph(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Value]
    results: dict[str, Value]
    """The outputs, and the new values of the updated inputs."""


def trace(program: Program, training_of: Callable[[Program], Training]) -> Graph:
    return _Tracer(program, training_of).graph()


def channels_last_weights(op: Any, dtype: DType) -> MemoryDesc:
    """A convolution's weights with the input channels innermost, as its channels-last source has them."""
    groups = len(op.weights.dims) - len(op.src.dims)
    order = (*range(groups), *(axis + groups for axis in channels_last(len(op.src.dims)).order))
    return MemoryDesc(op.weights.dims, dtype, Tag(order))


class _Tracer:
    def __init__(self, program: Program, training_of: Callable[[Program], Training]) -> None:
        self._program = program
        self._training_of = training_of
        self._writer = Writer()
        self._inputs = {name: Value(plainly_spelled(desc), Home(name)) for name, desc in program._inputs.items()}
        self._values = dict(self._inputs)
        self._read = {
            name
            for op in program._ops
            for argument, name in op.args.items()
            if op.primitive.arguments[argument].role != "output"
        }.union(program._outputs, program.updates.values())
        self._workspaces: dict[str, tuple[Training, dict[Value, Value], dict[str, Value]]] = {}

    def graph(self) -> Graph:
        program, writer = self._program, self._writer
        for index, op in enumerate(program._ops):
            writer.origins, writer.is_detached = (f"ops[{index}]",), op.detach
            operation: Operation = op.primitive
            roles = {argument: operation.arguments[argument].role for argument in op.args}
            given = {argument: self._values.get(name) for argument, name in op.args.items()}
            reads = {argument: value for argument, value in given.items() if value and roles[argument] != "output"}
            writes = self._unfold(op, reads) if operation.descriptor.kind == "program" else self._add(op, reads)
            self._values.update((op.args[argument], value) for argument, value in writes.items() if argument in op.args)
        results = {name: self._values[name] for name in program._outputs}
        results |= {name: self._values[value] for name, value in program.updates.items()}
        return Graph(writer.nodes, self._inputs, results)

    def _add(self, op: ProgramOp, reads: dict[str, Value]) -> dict[str, Value]:
        operation: Operation = op.primitive
        descriptor: Any = operation.descriptor
        rounds = descriptor.kind in ("reorder", "reshape", "slice", "broadcast", "concat") and any(
            value.dtype != descriptor.dst.dtype for value, _ in operation.arguments.values()
        )
        # An op that reads its workspace is written for the layouts as they were.
        if descriptor.prop.startswith("forward") and op.args.get(WORKSPACE) not in self._read:
            operation = self._adapted(operation, reads, rounds) or operation
        return self._writer.add(operation, reads, rounds=rounds)

    def _adapted(self, operation: Operation, reads: Mapping[str, Value], rounds: bool) -> Operation | None:
        """The op over its inputs as they arrive, with results that follow them."""
        op: Any = operation.descriptor
        fuse, narrow = self._program.fuse, self._program.compute_dtype
        dtypes = {name: desc.dtype for name, (desc, role) in operation.arguments.items() if role != "inout"}
        dtypes |= {name: value.desc.dtype for name, value in reads.items() if name in dtypes}
        if narrow and not rounds:
            arriving = {name: value.desc.dtype for name, value in reads.items()}
            dtypes |= dict.fromkeys(narrowed(operation, arriving, DType(narrow)), DType(narrow))
        if not fuse:
            return restated(operation, {name: retyped(operation.arguments[name].desc, dtypes[name]) for name in dtypes})

        tensors: dict[str, MemoryDesc | MemorySpec] = {}
        for name, dtype in dtypes.items():
            if name not in reads:
                tensors[name] = MemorySpec.model_construct(dims=operation.arguments[name].desc.dims, dtype=dtype)
            elif reads[name].desc.dtype == dtype:
                tensors[name] = reads[name].desc
            elif op.kind in CONVOLUTIONS and name == "weights":
                tensors[name] = channels_last_weights(op, dtype)
            else:
                tensors[name] = plainly_spelled(unblocked(reads[name].desc, dtype))
        if not (following := restated(operation, tensors)):
            return None
        results = {name: unblocked(following.arguments[name].desc) for name in following.outputs}
        followed: Any = following.descriptor
        if op.kind in CONVOLUTIONS and "dst" in results:
            results["dst"] = MemoryDesc(op.dst.dims, dtypes["dst"], channels_last(len(op.dst.dims)))
        elif is_view(followed) and (seen := view_of(followed, followed.src)):
            results["dst"] = unblocked(seen.desc)
        return restated(following, {name: plainly_spelled(desc) for name, desc in results.items()})

    def _unfold(self, op: ProgramOp, reads: dict[str, Value]) -> dict[str, Value]:
        nested: Program = op.primitive.descriptor
        if nested.prop == "backward":
            return self._unfold_backward(op, reads)
        has_backward = nested.prop == "forward_training" and op.args.get(WORKSPACE) in self._read
        training = self._training_of(nested) if has_backward else None
        graph = training.forward if training else trace(nested, self._training_of)
        values = self._bound(graph.inputs, reads)
        self._copy(graph.nodes, values)
        if training:
            self._workspaces[op.args[WORKSPACE]] = training, values, reads
        return self._results(op, {name: values[value] for name, value in graph.results.items()})

    def _unfold_backward(self, op: ProgramOp, reads: dict[str, Value]) -> dict[str, Value]:
        """The workspace is not made: the backward's nodes read the forward's values where they are."""
        training, forward_values, forward_reads = self._workspaces[op.args[WORKSPACE]]
        for name in training.inputs_read:
            if reads[name] is not forward_reads[name]:
                place = f"{self._writer.origins[0]}.args.{name}"
                raise InvalidArguments(f"{place}: backward needs the value that its forward had, but this is another")
        graph = training.backward
        values = forward_values | self._bound(graph.inputs, reads)
        self._copy(graph.nodes, values)
        return self._results(op, {name: values[value] for name, value in graph.results.items()})

    def _bound(self, inputs: Mapping[str, Value], reads: Mapping[str, Value]) -> dict[Value, Value]:
        return {value: self._writer.converted(reads[name], value.desc) for name, value in inputs.items()}

    def _copy(self, nodes: Iterable[Node], values: dict[Value, Value]) -> None:
        writer, (place,) = self._writer, self._writer.origins
        for node in nodes:
            origins = tuple(origin.replace("ops[", f"{place}.ops[", 1) for origin in node.origins)
            is_detached = node.is_detached or writer.is_detached
            writer.nodes.append(substituted(node, values, origins=origins, is_detached=is_detached))

    def _results(self, op: ProgramOp, results: Mapping[str, Value]) -> dict[str, Value]:
        """In the dtypes that the nested program promises. One that it only passes on is copied, to be detached."""
        converted = {}
        for name, value in results.items():
            desc = unblocked(value.desc, op.primitive.arguments[name].desc.dtype)
            rounds = desc.dtype != value.desc.dtype
            converted[name] = (
                self._writer.copy(value, Value(plainly_spelled(desc)), rounds) if rounds or op.detach else value
            )
        return converted
