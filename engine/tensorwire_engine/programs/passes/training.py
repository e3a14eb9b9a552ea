"""Differentiates a program by the gradient rules of its ops, and decides what forward saves for backward."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import get_args

from ...core.errors import InvalidArguments
from ...primitives import Fill
from ...primitives.contract.algorithms import USE_DST, EltwiseAlgorithm
from ...primitives.contract.operation import WORKSPACE, workspace_key
from ...primitives.gradient import differentiate
from ..definition import ProgramDefinition
from .accumulation import SPARSE_KINDS, GradientSum
from .batch_norm import absorb_relus
from .expansion import expand, has_expandable_attributes
from .inlining import build_graph
from .nodes import ArgumentSlot, Graph, Node, Training, Value, Writer, aligned, live_nodes, producers, revised, uses
from .recomputation import recompute_regions
from .views import is_view

_gradient_of = lru_cache(1024)(differentiate)


@dataclass(frozen=True)
class _Keyed:
    """A program that hashes by its workspace key, for the cache."""

    key: str
    program: ProgramDefinition = field(compare=False)


def training_of(program: ProgramDefinition) -> Training:
    """Differentiates the program. Forward and backward get the same workspace layout from it, in every process."""
    return _training_of(_Keyed(workspace_key(program), program))


@lru_cache(16)
def _training_of(keyed: _Keyed) -> Training:
    program = keyed.program
    forward = _differentiable(build_graph(program, training_of), program)
    backward = recompute_regions(forward, _backward(forward, program))
    made = {value for node in backward.nodes for value in node.writes.values()} | set(backward.inputs.values())
    read = [value for value in (*uses(backward.nodes), *backward.results.values()) if value not in made]

    producer, recomputed, inputs_read = producers(forward.nodes), set(), set()
    to_save: dict[Value, None] = {}
    while read:
        value = read.pop()
        node = producer.get(value)
        if value.slot and value.slot.argument not in program.updates:
            inputs_read.add(value.slot.argument)
        elif node and (is_view(node.op) or not node.reads):
            recomputed.add(node)
            read += node.reads.values()
        else:
            to_save[value] = None
    saved, size = {}, 0
    for value in to_save:
        saved[value] = ArgumentSlot(WORKSPACE, offset=size)
        size += aligned(value.desc.size_bytes)
    in_order = [node for node in forward.nodes if node in recomputed]
    return Training(forward, backward, in_order, saved, size, tuple(sorted(inputs_read)))


def _differentiable(graph: Graph, program: ProgramDefinition) -> Graph:
    """Rewrites the ops that a gradient flows through as `forward_training` ops without attributes."""
    on_path = _gradient_path(graph, program)
    writer = Writer()
    for node in live_nodes(graph.nodes, graph.results.values()):
        with _naming_the_op(node):
            if node in on_path and node.is_forward and has_expandable_attributes(node):
                expand(node, writer)
            else:
                writer.nodes.append(node)
    graph = graph._replace(nodes=absorb_relus(writer.nodes, graph.results.values()) if program.fuse else writer.nodes)

    on_path = _gradient_path(graph, program)
    writer = Writer()
    for node in graph.nodes:
        if node in on_path and node.is_forward:
            writer.attribute_to(node)
            cheaper = _gradient_from_dst(node) if program.fuse else {}
            training = revised(node.operation, {}, prop="forward_training", **cheaper)
            training = training or revised(node.operation, {}, prop="forward_training")
            assert training
            writer.add(training, node.reads, node.writes, node.rounds)
        else:
            writer.nodes.append(node)
    return graph._replace(nodes=writer.nodes)


def _gradient_from_dst(node: Node) -> dict[str, str]:
    """If an eltwise op's derivative follows from its result, its source is not saved and the op can still fuse."""
    algorithm = f"{node.op.algorithm}{USE_DST}" if node.is_plain("eltwise") else None
    return {"algorithm": algorithm} if algorithm and algorithm in get_args(EltwiseAlgorithm) else {}


def _active(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The floating values that depend on `sources`."""
    active = set(sources)
    for node in nodes:
        if not node.is_detached and not active.isdisjoint(node.reads.values()):
            active.update(value for value in node.writes.values() if value.desc.dtype.is_floating)
    return active


def _gradient_path(graph: Graph, program: ProgramDefinition) -> set[Node]:
    """The nodes between the `wrt` inputs and the differentiated outputs."""
    active = _active(graph.nodes, (graph.inputs[name] for name in program.wrt))
    reached, passed = active.intersection(graph.results[name] for name in program._differentiated), set()
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.writes.values()):
            passed.add(node)
            reached.update(active.intersection(node.reads.values()))
    return passed


def _backward(forward: Graph, program: ProgramDefinition) -> Graph:
    writer = Writer()
    active = _active(forward.nodes, (forward.inputs[name] for name in program.wrt))
    seeds = {f"diff_{name}": Value(program._outputs[name]) for name in program._differentiated}
    sums: dict[Value, GradientSum] = {}

    def sum_for(value: Value) -> GradientSum:
        return sums.get(value) or sums.setdefault(value, GradientSum(value.desc, writer))

    for name in program._differentiated:
        if (output := forward.results[name]) in active:
            sum_for(output).add(writer.converted(seeds[f"diff_{name}"], output.desc))
    for node in reversed(forward.nodes):
        writer.origins = tuple(f"gradient of {origin}" for origin in node.origins)
        incoming = {name: sums.pop(value).total() for name, value in node.writes.items() if value in sums}
        if incoming and node.is_plain(*SPARSE_KINDS):
            sum_for(node.reads.get("src") or node.reads["weights"]).add_sparse(node, incoming["dst"])
        elif incoming:
            with _naming_the_op(node):
                for name, term in _input_gradients(node, incoming, active, writer):
                    sum_for(node.reads[name]).add(term)
    writer.origins = ()
    gradients = {f"diff_{name}": sum_for(forward.inputs[name]).total() for name in program.wrt}
    return Graph(live_nodes(writer.nodes, gradients.values()), seeds, gradients)


def _input_gradients(
    node: Node, gradients: dict[str, Value], active: Collection[Value], writer: Writer
) -> Iterator[tuple[str, Value]]:
    """Writes the node's gradient ops, given the gradients of its results. Yields a term for each active input."""
    if not node.is_forward:
        raise InvalidArguments(f"{node.op.kind} has no gradient under prop {node.op.prop}")
    for name in gradients:
        if not name.startswith("dst"):
            raise InvalidArguments(f"{node.op.kind} has no gradient of its {name}")
    gradient = _gradient_of(node.operation, tuple(name for name, value in node.reads.items() if value in active))
    values = node.writes | node.reads | {f"diff_{name}": value for name, value in gradients.items()}

    def find(name: str) -> Value:
        if name not in values:  # the gradient of a result that nothing uses
            values[name] = writer.apply(Fill(dst=node.writes[name.removeprefix("diff_")].desc))
        return values[name]

    for operation, args in gradient.ops:
        reads = {name: find(args[name]) for name, (_, role) in operation.arguments.items() if role != "output"}
        values.update((args[name], value) for name, value in writer.add(operation, reads).items())
    for name, result in gradient.results.items():
        yield name, find(result.name)


@contextmanager
def _naming_the_op(node: Node) -> Iterator[None]:
    try:
        yield
    except InvalidArguments as error:
        hint = "leave what it depends on out of wrt, or detach it"
        raise InvalidArguments(f"{', '.join(node.origins)}: {error.detail}; {hint}") from None
