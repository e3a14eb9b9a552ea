"""Expresses a primitive's gradient as a list of ops.

A kind with backward props is differentiated through them. The other kinds each have a rule here.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ...core.errors import InvalidArguments
from ..contract.attribute_rules import ATTRIBUTES
from ..contract.descriptor import Descriptor
from ..contract.operation import Operation
from . import elementwise, matmul, moves, reduction
from .tape import GradientOp, Tape, Value

Rule = Callable[[Any, Tape], dict[str, Value]]
"""Takes a resolved `forward_training` descriptor, records ops, and returns the gradient of each wanted input."""

_RULES: dict[str, Rule] = {
    "binary": elementwise.binary,
    "broadcast": moves.broadcast,
    "concat": moves.concat,
    "eltwise": elementwise.eltwise,
    "matmul": matmul.matmul,
    "reduction": reduction.reduction,
    "reorder": moves.reorder,
    "reshape": moves.reshape,
    "sum": elementwise.sum_,
    "transpose": moves.transpose,
}


class Gradient(NamedTuple):
    ops: list[GradientOp]
    results: dict[str, Value]
    """The gradient of each wanted input. It has that input's memory descriptor, and may be `diff_dst` itself."""


def differentiate(forward: Operation, wanted: Collection[str]) -> Gradient:
    """The ops that give the gradients of the inputs `wanted`, from the tensors of a `forward_training` operation."""
    descriptor = forward.descriptor
    for attribute in ATTRIBUTES:
        if getattr(descriptor, attribute) and (descriptor.kind, attribute) != ("eltwise", "dropout"):
            raise InvalidArguments(f"{descriptor.kind} has a gradient once its {attribute} are ops of their own")
    for name, (desc, _) in forward.arguments.items():
        if not desc.dtype.is_floating and (name in wanted or name == "dst"):
            relation = "with respect to" if name in wanted else "of"
            raise InvalidArguments(f"{descriptor.kind} has no gradient {relation} {name}, which is {desc.dtype}")
    tape = Tape(forward, wanted)
    results = _RULES.get(descriptor.kind, _by_backward_props)(descriptor, tape)
    for name in wanted:
        if name not in results:
            raise InvalidArguments(f"{descriptor.kind} has no gradient with respect to {name}")
        assert results[name].desc == tape[name].desc, f"the gradient of {name} is {results[name].desc}"
    return Gradient(tape.ops, {name: results[name] for name in wanted})


def _by_backward_props(op: Descriptor, tape: Tape) -> dict[str, Value]:
    if not op._backward_props:
        raise InvalidArguments(f"{op.kind} has no gradient")
    return tape.through_backward_props()
