"""Tells the batch size from a constant, in a loss whose export has fixed that size.

One row or a `len(x)` in the model fixes it, and then a `/ 4` could be either. An export of a larger batch shows which.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection

import torch
from sympy import nextprime, sympify  # type: ignore[import-untyped]
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from ._calls import Call
from ._export import Export
from ._loss_terms import LossTerms

_SCALINGS = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)


def unused_prime(export: Export) -> int:
    """One that divides none of the export's sizes."""
    values = [node.meta.get("val") for node in export.inputs[0].graph.nodes]
    sizes = {sympify(size) for value in tree_leaves(values) if isinstance(value, torch.Tensor) for size in value.shape}
    prime, factors = 11, [size.as_content_primitive()[0] for size in sizes if size]
    while any(own % prime == 0 for own in factors):
        prime = nextprime(prime)
    return prime


def enlarged(call: Call, positions: Collection[int], factor: int) -> Call:
    """The call with more rows in these inputs. Only its shapes are larger, which is all that an export reads."""
    call = copy.copy(call)
    call.shapes = [
        (shape[0] * factor, *shape[1:]) if position in positions else shape
        for position, shape in enumerate(call.shapes)
    ]
    return call


def terms_beside(export: Export, probe: Export) -> LossTerms:
    """The terms of the export's loss. `probe` is the export of a larger batch."""
    constant = {own for own, _, is_constant in paired_scalings(export, probe) if is_constant}
    if len((terms := LossTerms(export, constant)).sums) != len(LossTerms(probe).sums):
        remedy = "write x.shape[0] in place of len(x), and give each part of the batch at least two rows"
        raise Unimplemented(f"it is unclear whether the loss is a sum or a mean over the rows: {remedy}")
    return terms


def paired_scalings(export: Export, probe: Export) -> list[tuple[Node, Node, bool]]:
    """Each node that scales by a number or a size, its twin in the probe, and whether their factors are equal."""
    ours, theirs = _scalings(export), _scalings(probe)
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return [(own, other, _factor(own) == _factor(other)) for own, other in pairs if _factor(own)]


def _scalings(export: Export) -> list[Node]:
    return [node for node in export.inputs[0].graph.nodes if node.target in _SCALINGS]


def _factor(scaling: Node) -> str | None:
    """The number or the size by which it scales, as text. None for a tensor."""
    factor = scaling.args[1]
    value = factor.meta["val"] if isinstance(factor, Node) else factor
    return None if isinstance(value, torch.Tensor) else str(value)


def terms_of(export: Export, call: Call, exported: Callable[[Call], Export]) -> LossTerms:
    """The terms of a micro-batch's loss. `exported` gives the model's export for another call."""
    if not (terms := LossTerms(export)).has_guessed:
        return terms
    rows = next(shape[0] for shape in call.shapes if shape)
    positions = [position for position, shape in enumerate(call.shapes) if shape[:1] == (rows,)]
    try:
        return terms_beside(export, exported(enlarged(call, positions, unused_prime(export))))
    except InvalidArguments:  # the model takes no other batch size, so the number is as good as that size
        return terms
