"""Splits a batch among the members of a group."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .._calls import Call
from .._export import Export

_INDEPENDENT: WeakSet[Export] = WeakSet()


class Shard(NamedTuple):
    call: Call
    rows: int
    """0 for a member that a short batch leaves idle. Its call then repeats the first shard, and counts for nothing."""


def rows_of(call: Call) -> int:
    """The batch size: the first dim of every input, except scalars and inputs whose first dim is 1."""
    if call.is_remote:
        raise InvalidArguments("a tensor of one session cannot be split among several: give the trainer local tensors")
    sizes: set[int] = {shape[0] for shape in call.shapes if shape}
    if len(sizes - {1}) > 1 or not sizes or 0 in sizes:
        rule = "to split a batch, the first dim of each input must be the batch size or 1"
        raise InvalidArguments(f"{rule}; got {', '.join(str(list(shape)) for shape in call.shapes)}")
    return max(sizes)


def split(call: Call, members: int, least_rows: int) -> list[Shard]:
    """Consecutive rows, as evenly as can be. The first members get the larger shards."""
    rows = rows_of(call)
    active = max(min(members, rows // least_rows), 1)
    sizes = [rows // active + (index < rows % active) for index in range(active)]
    shards = []
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        parts = (own[end - size : end] if own.ndim and len(own) == rows else own for own in call.originals)
        shards.append(Shard(Call(*call.structure.filled(parts)), size))
    return shards + [Shard(shards[0].call, 0)] * (members - active)


def check_rows_are_independent(export: Export) -> None:
    """Refuses a model whose shards would compute something else, where the export's symbolic shapes show that."""
    if export in _INDEPENDENT:
        return
    batch = {symbol for node in export.inputs for symbol in free_symbols(_shape(node)[:1])}

    def axes_of_rows(node: Any) -> list[bool]:
        return [not batch.isdisjoint(free_symbols([size])) for size in _shape(node)]

    for node in export.inputs[0].graph.nodes:
        if node.target is torch.ops.tensorwire.recurrent.default and axes_of_rows(node.args[1])[0]:
            fault = "a recurrent layer steps along it: put the batch first in the inputs, as with batch_first=True"
        elif "scaled_dot_product" in str(node.target) and axes_of_rows(node.args[1])[-2]:
            fault = "an attention layer attends along it: put the batch first in the inputs, as with batch_first=True"
        elif sum(axes_of_rows(node)) > 1:
            remedy = "put the batch first, or use DistributedDataParallel to compare rows within each shard"
            fault = f"{node.target} pairs each row with every other, as a contrastive loss does: {remedy}"
        else:
            continue
        raise Unimplemented(f"the inputs cannot be split along their first dim, since {fault}")
    _INDEPENDENT.add(export)


def _shape(node: Node) -> list[Any]:
    value = node.meta.get("val")
    return list(value.shape) if isinstance(value, torch.Tensor) else []
