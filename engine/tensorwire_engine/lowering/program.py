"""Lowers a program: plans it, fuses it, allocates its memory, and builds each step as a stage."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache

from ..compiler.builder import Plan
from ..compiler.collective import RECEIVED, SENT
from ..compiler.device import Address
from ..compiler.fusion import (
    CPU,
    GPU,
    Step,
    fused_steps,
    lay_out_messages,
    locations,
    receive_late,
    side_steps,
    unfused_steps,
)
from ..compiler.primitive import MESSAGES, Preparation, previous
from ..compiler.stages import Identity, Placed
from ..core.errors import TensorwireError
from ..core.shape_cache import ShapeCache
from ..primitives.contract.signature import IndexRule
from ..programs.model import Program
from ..programs.passes.memory import allocate
from ..programs.passes.nodes import Node, Value
from ..programs.planning import ProgramPlan, plan_program

_PLANS = ShapeCache[Program, tuple[ProgramPlan, list[Step], list[bool]]]()
"""Planning and fusion run a few times for a model, however many input shapes it meets."""


def program(op: Program, plan: Plan) -> None:
    costs = CPU if plan.is_on_host else GPU._replace(has_cores=plan.has_cores)
    implementations, is_strict = plan.implementations, plan.is_strict

    def planned_and_fused(program: Program) -> tuple[ProgramPlan, list[Step], list[bool]]:
        planned = plan_program(program)
        steps = fused_steps(planned, implementations, costs, is_strict) if program.fuse else unfused_steps(planned)
        steps = list(receive_late(steps))
        return planned._replace(nodes=[]), steps, side_steps(steps)

    planned, steps, are_aside = _PLANS.get((costs, Identity(implementations), is_strict), planned_and_fused, op)
    messages = lay_out_messages(steps if plan.is_on_host else [])
    roots = ([value.root for value in step.values.values() if value.root not in messages.values] for step in steps)
    arena = allocate(list(roots), plan.segment_bytes, are_aside if plan.overlaps_launches else ())

    @cache
    def address(value: Value) -> Address:
        root = value.root
        if root in messages.values:
            return Address(MESSAGES, messages.values[root] + value.offset)
        if not root.slot:
            buffer, start = plan.scratch_address(arena.offsets[root], root.desc.size_bytes)
            return Address(buffer, start + value.offset)
        argument, is_result, offset = root.slot
        is_replaced = not is_result and argument in op.updates and op.prop != "backward"
        return Address(previous(argument) if is_replaced else argument, offset + value.offset)

    def build(index: int, step: Step) -> Placed:
        node = step.node
        if index in messages.steps:
            places = locations(node, planned, address) | dict.fromkeys(messages.in_place[index])
            places[SENT if node.reads else RECEIVED] = Address(MESSAGES, messages.steps[index])
            return plan.stage(node.operation, places, step.origins, None)
        if step.sweeps:
            addresses = {buffer: address(value) for buffer, value in step.values.items()}
            return plan.stage_sweeps(step.sweeps, addresses, node.operation, step.implementation, step.origins)
        return plan.stage(node.operation, locations(node, planned, address), step.origins, _index_rule(node, plan))

    def footprint(step: Step, placed: Placed) -> Iterator[tuple[str, int, int, bool]]:
        """An update's old and new values may be the same memory, so both go by the argument's name."""
        yield *placed.scratch, placed.scratch_bytes, True
        for root in {value.root for value in step.values.values()}:
            buffer, offset = address(root)
            yield root.slot.argument if root.slot else buffer, offset, root.desc.size_bytes, root in step.written

    checks: set[Hashable] = {None}
    for index, (step, top) in enumerate(zip(steps, arena.used_bytes, strict=True)):
        try:
            with plan.scope(skip=top):
                placed = build(index, step)
        except TensorwireError as error:
            raise error._copy(detail=f"{', '.join(step.origins)}: {error.detail}", argument=None) from None
        if (check := _input_check(step.node)) not in checks:
            checks.add(check)
            plan.outline.checking_launches = placed.launches.stop
        if plan.overlaps_launches:
            plan.outline.footprints.add(placed.launches, footprint(step, placed))

    operations = {own.operation.key: own.operation for own in planned.preparations}
    built = cache(lambda key: plan.build_apart(operations[key]))
    plan.outline.preparations += (
        Preparation(argument, built(operation.key), sources) for argument, operation, sources in planned.preparations
    )
    plan.outline.live_bytes, plan.outline.message_bytes = arena.live_bytes, messages.size_bytes


def _input_check(node: Node) -> Hashable:
    """Equal for ops that hold the same indices to the same rule."""
    if not (rule := node.operation.index_rule) or node.operation.updates:
        return None
    return rule, *((own.root, own.offset, own.desc) for name, own in node.reads.items() if rule.argument in name)


def _index_rule(node: Node, plan: Plan) -> IndexRule | None:
    """Names the op, and the program's input that holds the indices, if one does."""
    if not (rule := node.operation.index_rule):
        return None
    slot = node.reads[rule.argument].root.slot
    argument = slot.argument if slot and not slot.is_result and plan.has(slot.argument) else ""
    return rule._replace(argument=argument, rule=f"{node.origins[0]}: {rule.rule}")
