"""Plans a resolved program: the ops to run, and where each value lives. The plan is the same on every engine."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..core.memory import MemoryDesc
from ..primitives.contract.operation import Operation, resolve
from ..primitives.contract.scalars import Spelled
from .definition import ProgramOp
from .model import Program
from .passes import constants, layouts
from .passes.batch_norm import absorb_relus, fold_into_weights
from .passes.inlining import build_graph
from .passes.nodes import ArgumentSlot, Node, Value, Writer, live_nodes, substituted
from .passes.overlap import start_collectives_early
from .passes.projections import join_projections
from .passes.simplify import simplify
from .passes.training import training_of

_TAKES_LITERAL = re.compile(r"post_op_\d+_src_1|dropout_probability")


class Preparation(NamedTuple):
    """A program that computes one value from the constants. The main program reads its `dst` as `argument`."""

    argument: str
    operation: Operation
    sources: dict[str, str]
    """For each of its inputs, the main program's input that is bound to it."""


class ProgramPlan(NamedTuple):
    nodes: list[Node]
    literals: dict[Value, Spelled]
    """Results of fills that are never stored: their readers take the number itself."""
    unread: set[Value]
    """Dropout masks that nothing reads, which need not be written."""
    preparations: list[Preparation]


def plan_program(program: Program) -> ProgramPlan:
    nodes, inputs = _backward(program) if program.prop == "backward" else _forward(program)
    fixed = {inputs[name] for name in program.constants}
    if program.fuse:
        nodes = simplify(nodes)
        nodes = simplify(fold_into_weights(nodes, constants.constant_values(nodes, fixed)))
        nodes = join_projections(nodes, constants.constant_values(nodes, fixed))
        nodes = constants.lay_out_weights(absorb_relus(nodes), fixed)
    nodes, prepared = constants.split(nodes, fixed)
    nodes = layouts.choose_layouts(nodes) if program.fuse else layouts.as_written(nodes)
    literals = _literals(nodes) if program.fuse else {}
    nodes = start_collectives_early([node for node in nodes if node.writes.get("dst") not in literals])
    read = {value.root for node in nodes for value in node.reads.values()}
    masks = (node.writes["dropout_mask"] for node in nodes if node.op.dropout)
    unread = {mask for mask in masks if mask not in read and not mask.slot}
    return ProgramPlan(nodes, literals, unread, [_preparation(program, own) for own in prepared])


def _forward(program: Program) -> tuple[list[Node], dict[str, Value]]:
    training = training_of(program) if program.prop == "forward_training" else None
    graph = training.forward if training else build_graph(program, training_of)
    writer = Writer()
    writer.nodes += graph.nodes
    _copy_to_results(graph.results, program._inputs | program._outputs, writer)
    for value, slot in training.saved.items() if training else ():
        writer.copy(value, Value(value.desc, slot._replace(is_result=True)))
    return live_nodes(writer.nodes), graph.inputs


def _backward(program: Program) -> tuple[list[Node], dict[str, Value]]:
    training = training_of(program)
    inputs = training.forward.inputs
    values = {value: value for value in inputs.values()}
    values |= {value: Value(value.desc, slot) for value, slot in training.saved.items()}
    writer = Writer()
    for name, gradient in training.backward.inputs.items():
        values[gradient] = writer.converted(
            Value(program._output_gradient(name.removeprefix("diff_")), ArgumentSlot(name)), gradient.desc
        )
    writer.nodes += (substituted(node, values) for node in (*training.recomputed, *training.backward.nodes))
    gradients = {name: values[value] for name, value in training.backward.results.items()}
    _copy_to_results(gradients, {f"diff_{name}": desc for name, desc in program._inputs.items()}, writer)
    return live_nodes(writer.nodes), inputs


def _copy_to_results(results: Mapping[str, Value], descs: Mapping[str, MemoryDesc], writer: Writer) -> None:
    for name, value in results.items():
        writer.copy(value, Value(descs[name], ArgumentSlot(name, is_result=True)))


def _literals(nodes: Sequence[Node]) -> dict[Value, Spelled]:
    fills = {node.writes["dst"]: node.op.value for node in nodes if node.op.kind == "fill"}
    for node in nodes:
        for name, value in node.reads.items():
            is_operand = node.op.kind == "binary" and name in ("src", "src_1")
            if not (is_operand or _TAKES_LITERAL.fullmatch(name)):
                fills.pop(value.root, None)
    return {value: number for value, number in fills.items() if not value.slot}


def _preparation(program: Program, prepared: constants.Prepared) -> Preparation:
    """Renames the values, so that equal layers, and one layer at any batch size, give the same cache key."""
    names, inputs, sources, ops = {prepared.value: "dst"}, {}, {}, []
    for node in prepared.nodes:
        args = {}
        for argument, value in (node.writes | node.reads).items():
            args[argument] = name = names.setdefault(value, f"v{len(names)}")
            if value.slot:
                inputs[name], sources[name] = value.desc, value.slot.argument
        ops.append(ProgramOp(primitive=node.operation, args=args))
    fields = Program(inputs=inputs, ops=ops, outputs={"dst": prepared.value.desc}, fuse=program.fuse)
    return Preparation(prepared.argument, resolve(fields), sources)
