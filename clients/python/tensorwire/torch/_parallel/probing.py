"""Works out how a shard's loss adds up to that of the whole batch, and refuses a model that cannot be split."""

from __future__ import annotations

from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

from torch.fx import Node

from tensorwire_engine.core.errors import InvalidArguments

from .._calls import Call
from .._export import Export
from .._loss_terms import LossTerms
from .._probing import enlarged, paired_scalings, terms_beside, unused_prime
from .independence import WITHIN_SHARDS, check_rows_are_independent, refusal
from .rows import Rows
from .shards import Shard

_CHECKED: WeakKeyDictionary[Export, LossTerms] = WeakKeyDictionary()
_UNCHECKED: WeakKeyDictionary[Export, LossTerms] = WeakKeyDictionary()


def terms_of(export: Export, shard: Shard, exported: Callable[[Call], Export]) -> LossTerms:
    """`exported` gives the model's export for another call."""
    known = _CHECKED if shard.split_inputs or export in _CHECKED else _UNCHECKED
    if export not in known:
        known[export] = _checked(export, shard, exported) if shard.split_inputs else LossTerms(export)
    return known[export]


def _checked(export: Export, shard: Shard, exported: Callable[[Call], Export]) -> LossTerms:
    inputs = [export.inputs[position] for position in shard.split_inputs]
    if (rows := Rows(inputs)).are_symbolic:
        return _independent_terms(export, rows)
    prime = unused_prime(export)
    try:
        probe = exported(enlarged(shard.call, shard.split_inputs, prime))
    except InvalidArguments as error:
        raise refusal(f"the model takes only some batch sizes: {error.detail}") from None
    rows = Rows([probe.inputs[position] for position in shard.split_inputs], prime)
    _independent_terms(
        probe, rows, [other for _, other, is_constant in paired_scalings(export, probe) if not is_constant]
    )
    return terms_beside(export, probe)


def _independent_terms(export: Export, rows: Rows, by_batch_size: Collection[Node] = ()) -> LossTerms:
    check_rows_are_independent(export, rows, by_batch_size)
    if inexact := (terms := LossTerms(export)).inexact:
        raise refusal(f"the loss has a term, from {inexact.target}, that is no sum or mean over rows: {WITHIN_SHARDS}")
    return terms
