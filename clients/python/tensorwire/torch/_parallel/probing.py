"""Works out how a shard's loss adds up to that of the whole batch.

An export with a symbolic batch size shows that by itself. One row, or a `len(x)` in the model, fixes the size, and then
a `/ 4` could be the batch size or a constant. A second export, of a larger batch, tells them apart.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from sympy import nextprime  # type: ignore[import-untyped]
from torch.fx import Node

from tensorwire_engine.core.errors import InvalidArguments

from .._calls import Call
from .._export import Export
from .._loss_terms import LossTerms
from .independence import Rows, check_rows_are_independent, refusal, sizes_in
from .shards import Shard

_SCALINGS = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)
_CHECKED: WeakKeyDictionary[Export, LossTerms] = WeakKeyDictionary()
_UNCHECKED: WeakKeyDictionary[Export, LossTerms] = WeakKeyDictionary()


def terms_of(export: Export, shard: Shard, exported: Callable[[Call], Export]) -> LossTerms:
    """Refuses a model that cannot be split. `exported` gives the model's export for another call."""
    known = _CHECKED if shard.split_inputs or export in _CHECKED else _UNCHECKED
    if export not in known:
        known[export] = _checked(export, shard, exported) if shard.split_inputs else LossTerms(export)
    return known[export]


def _checked(export: Export, shard: Shard, exported: Callable[[Call], Export]) -> LossTerms:
    inputs = [export.inputs[position] for position in shard.split_inputs]
    if (rows := Rows(inputs)).are_symbolic:
        check_rows_are_independent(export, rows)
        return LossTerms(export)
    prime, factors = 11, [size.as_content_primitive()[0] for size in sizes_in(export) if size]
    while any(own % prime == 0 for own in factors):
        prime = nextprime(prime)
    try:
        probe = exported(_enlarged(shard, prime))
    except InvalidArguments as error:
        raise refusal(f"the model takes only some batch sizes: {error.detail}") from None
    check_rows_are_independent(probe, Rows([probe.inputs[position] for position in shard.split_inputs], prime))
    ours, theirs = _scalings(export), _scalings(probe)
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    constant = {own for own, other in pairs if isinstance(own.args[1], int | float) and own.args[1] == other.args[1]}
    if len((terms := LossTerms(export, constant)).sums) != len(LossTerms(probe).sums):
        remedy = "write x.shape[0] in place of len(x), and give each session at least two rows"
        raise refusal(f"it is unclear whether the loss is a sum or a mean over the rows: {remedy}")
    return terms


def _enlarged(shard: Shard, factor: int) -> Call:
    """Only its shapes are larger, which is all that an export reads."""
    call = copy.copy(shard.call)
    call.shapes = [
        (shape[0] * factor, *shape[1:]) if position in shard.split_inputs else shape
        for position, shape in enumerate(call.shapes)
    ]
    return call


def _scalings(export: Export) -> list[Node]:
    return [node for node in export.inputs[0].graph.nodes if node.target in _SCALINGS]
