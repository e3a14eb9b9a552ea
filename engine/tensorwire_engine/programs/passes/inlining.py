"""Builds the graph of a resolved program: inlines nested programs, and gives each value a dtype and a first layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...core.layout import Tag, channels_last
from ...core.memory import MemoryDesc, MemorySpec, retyped, unblocked
from ...primitives.contract.operation import WORKSPACE, Operation
from ..definition import ProgramDefinition, ProgramOp
from .casts import share_views_and_casts, skip_widening_casts
from .concats import defer_concats
from .nodes import ArgumentSlot, Graph, Node, Training, Value, Writer, revised, substituted
from .precision import MixedPrecision
from .views import canonical, is_view, view_of

CONVOLUTIONS = ("convolution", "deconvolution")


def build_graph(program: ProgramDefinition, training_of: Callable[[ProgramDefinition], Training]) -> Graph:
    """`training_of` differentiates a nested program whose backward is an op of this one."""
    graph = _Inliner(program, training_of).graph()
    return defer_concats(skip_widening_casts(share_views_and_casts(graph))) if program.fuse else graph


def channels_last_weights(op: Any, dtype: DType) -> MemoryDesc:
    """The layout of a convolution's weights that matches a channels-last source: its channels innermost."""
    groups = len(op.weights.dims) - len(op.src.dims)
    order = tuple(axis + groups for axis in channels_last(len(op.src.dims)).order)
    return MemoryDesc(op.weights.dims, dtype, Tag((*order, 0) if is_depthwise(op) else (*range(groups), *order)))


def is_depthwise(op: Any) -> bool:
    return len(op.weights.dims) > len(op.src.dims) and op.weights.dims[1:3] == (1, 1)


def _converts(operation: Operation) -> bool:
    """Whether the op moves elements into another dtype, as an explicit cast does."""
    op: Any = operation.descriptor
    moves = op.kind in ("reorder", "reshape", "slice", "broadcast", "concat")
    return moves and any(desc.dtype != op.dst.dtype for desc, _ in operation.arguments.values())


class _Inliner:
    def __init__(self, program: ProgramDefinition, training_of: Callable[[ProgramDefinition], Training]) -> None:
        self._program = program
        self._training_of = training_of
        self._writer = Writer()
        self._inputs = {name: Value(canonical(desc), ArgumentSlot(name)) for name, desc in program._inputs.items()}
        self._values = dict(self._inputs)
        self._read = {
            name
            for op in program._ops
            for argument, name in op.args.items()
            if op.primitive.arguments[argument].role != "output"
        }.union(program._outputs, program.updates.values())
        self._convolutions = {
            op.args["weights"]: op.primitive.descriptor
            for op in program._ops
            if op.primitive.descriptor.kind in CONVOLUTIONS and "weights" in op.args
        }
        """By the name of their weights."""
        self._precision = MixedPrecision(program._ops, DType(program.compute_dtype)) if program.compute_dtype else None
        self._workspaces: dict[str, tuple[Training, dict[Value, Value], dict[str, Value]]] = {}

    def graph(self) -> Graph:
        program, writer = self._program, self._writer
        for index, op in enumerate(program._ops):
            writer.origins, writer.is_detached = (f"ops[{index}]",), op.detach
            writer.region = f"{op.recompute}" if op.recompute else ""
            operation: Operation = op.primitive
            roles = {argument: operation.arguments[argument].role for argument in op.args}
            given = {argument: self._values.get(name) for argument, name in op.args.items()}
            reads = {argument: value for argument, value in given.items() if value and roles[argument] != "output"}
            dtypes = self._dtypes(op, reads)
            writes = self._inline(op, reads) if operation.descriptor.kind == "program" else self._add(op, reads, dtypes)
            self._values.update((op.args[argument], value) for argument, value in writes.items() if argument in op.args)
        results = {name: self._values[name] for name in program._outputs}
        results |= {name: self._values[value] for name, value in program.updates.items()}
        return Graph(writer.nodes, self._inputs, results)

    def _dtypes(self, op: ProgramOp, reads: Mapping[str, Value]) -> dict[str, DType]:
        """The dtype of each argument: that in which an input arrives, unless mixed precision narrows it."""
        arriving = {name: value.desc.dtype for name, value in reads.items()}
        declared = {name: desc.dtype for name, (desc, role) in op.primitive.arguments.items() if role != "inout"}
        dtypes = {name: arriving.get(name, dtype) for name, dtype in declared.items()}
        if self._precision and (narrowed := self._precision.narrowed(op, arriving)) and not _converts(op.primitive):
            dtypes |= dict.fromkeys(narrowed, self._precision.dtype)
        return dtypes

    def _add(self, op: ProgramOp, reads: dict[str, Value], dtypes: Mapping[str, DType]) -> dict[str, Value]:
        operation: Operation = op.primitive
        # If a backward op reads its workspace, the op must keep the layouts that the backward op was written for.
        if operation.descriptor.prop.startswith("forward") and op.args.get(WORKSPACE) not in self._read:
            operation = self._adapted(op, reads, dtypes) or operation
        return self._writer.add(operation, reads, rounds=_converts(op.primitive))

    def _adapted(self, listed: ProgramOp, reads: Mapping[str, Value], dtypes: Mapping[str, DType]) -> Operation | None:
        """The op with these dtypes, reading its inputs in the layouts that they have. None if its contract refuses."""
        operation: Operation = listed.primitive
        op: Any = operation.descriptor
        if not self._program.fuse:
            return revised(operation, {name: retyped(operation.arguments[name].desc, dtypes[name]) for name in dtypes})

        tensors: dict[str, MemoryDesc | MemorySpec] = {}
        for name, dtype in dtypes.items():
            if name not in reads:
                tensors[name] = MemorySpec.model_construct(dims=operation.arguments[name].desc.dims, dtype=dtype)
            elif reads[name].desc.dtype == dtype:
                tensors[name] = reads[name].desc
            elif op.kind in CONVOLUTIONS and name == "weights":
                tensors[name] = channels_last_weights(op, dtype)
            else:
                tensors[name] = canonical(unblocked(reads[name].desc, dtype))
        if not (following := revised(operation, tensors)):
            return None
        results = {name: unblocked(following.arguments[name].desc) for name in following.outputs}
        followed: Any = following.descriptor
        if op.kind in CONVOLUTIONS and "dst" in results:
            results["dst"] = MemoryDesc(op.dst.dims, dtypes["dst"], channels_last(len(op.dst.dims)))
        elif op.kind == "reorder" and "dst" in results:
            reader = self._convolutions.get(listed.args.get("dst", ""))
            dtype = dtypes["dst"]
            results["dst"] = channels_last_weights(reader, dtype) if reader else unblocked(followed.src, dtype)
        elif op.kind == "binary" and "dst" in results:
            whole = (own for own in (followed.src, followed.src_1, followed.src_2) if own and own.dims == op.dst.dims)
            results["dst"] = unblocked(next(whole, followed.dst), dtypes["dst"])
        elif is_view(followed) and (view := view_of(followed, followed.src)):
            results["dst"] = unblocked(view.desc)
        return revised(following, {name: canonical(desc) for name, desc in results.items()})

    def _inline(self, op: ProgramOp, reads: dict[str, Value]) -> dict[str, Value]:
        nested: ProgramDefinition = op.primitive.descriptor
        if nested.prop == "backward":
            return self._inline_backward(op, reads)
        has_backward = nested.prop == "forward_training" and op.args.get(WORKSPACE) in self._read
        training = self._training_of(nested) if has_backward else None
        graph = training.forward if training else build_graph(nested, self._training_of)
        values = self._bound(graph.inputs, reads)
        self._copy(graph.nodes, values)
        if training:
            self._workspaces[op.args[WORKSPACE]] = training, values, reads
        return self._results(op, {name: values[value] for name, value in graph.results.items()})

    def _inline_backward(self, op: ProgramOp, reads: dict[str, Value]) -> dict[str, Value]:
        """No workspace is allocated: the backward nodes read the forward's values directly."""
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
            region = f"{place}.{node.region}" if node.region else writer.region
            writer.nodes.append(substituted(node, values, origins=origins, is_detached=is_detached, region=region))

    def _results(self, op: ProgramOp, results: Mapping[str, Value]) -> dict[str, Value]:
        """Casts a nested program's results to their declared dtypes. If the op is detached, a copy stops gradients."""
        converted = {}
        for name, value in results.items():
            desc = unblocked(value.desc, op.primitive.arguments[name].desc.dtype)
            rounds = desc.dtype != value.desc.dtype
            converted[name] = self._writer.copy(value, Value(canonical(desc)), rounds) if rounds or op.detach else value
        return converted
