"""Lowers a program: plans it, and builds each planned op as a stage."""

from __future__ import annotations

from functools import cache

from ..compiler.builder import Plan, Preparation, previous
from ..compiler.device import Address
from ..compiler.stages import Location, Number
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.errors import TensorwireError
from ..core.memory import MemoryDesc
from ..primitives.contract.signature import IndexRule
from ..programs.model import Program
from ..programs.passes.nodes import Node, Value
from ..programs.planning import ProgramPlan, plan_program


def program(op: Program, plan: Plan) -> None:
    planned = plan_program(op)
    arena = planned.arena
    with plan.scope():
        scratchpad = plan.scratch(MemoryDesc([max(arena.used_bytes, default=0)], DType.U8))

    def place(value: Value) -> Location:
        return _place(value, op, planned, scratchpad)

    for node, top in zip(planned.nodes, arena.used_bytes, strict=True):
        places = {previous(name) if name in node.writes else name: place(value) for name, value in node.reads.items()}
        places |= {name: place(value) for name, value in node.writes.items()}
        try:
            with plan.scope(skip=top):
                plan.stage(node.operation, places, node.origins, _index_rule(node, plan))
        except TensorwireError as error:
            raise error._copy(detail=f"{', '.join(node.origins)}: {error.detail}", argument=None) from None

    operations = {own.operation.key: own.operation for own in planned.preparations}
    built = cache(lambda key: plan.build_apart(operations[key]))
    plan.outline.preparations += (
        Preparation(argument, built(operation.key), sources) for argument, operation, sources in planned.preparations
    )
    plan.outline.live_bytes = arena.live_bytes


def _place(value: Value, op: Program, planned: ProgramPlan, scratchpad: View) -> Location:
    root = value.root
    if root in planned.unread:
        return None
    if root in planned.literals:
        number = planned.literals[root]
        return Number(number if isinstance(number, int) else float(number))
    if not root.slot:
        return Address(scratchpad.buffer, scratchpad.offset + planned.arena.offsets[root] + value.offset)
    argument, is_result, offset = root.slot
    is_replaced = not is_result and argument in op.updates and op.prop != "backward"
    return Address(previous(argument) if is_replaced else argument, offset + value.offset)


def _index_rule(node: Node, plan: Plan) -> IndexRule | None:
    """Names the op, and the program's input that holds the indices, if one does."""
    if not (rule := node.operation.index_rule):
        return None
    slot = node.reads[rule.argument].root.slot
    argument = slot.argument if slot and not slot.is_result and plan.has(slot.argument) else ""
    return rule._replace(argument=argument, rule=f"{node.origins[0]}: {rule.rule}")
