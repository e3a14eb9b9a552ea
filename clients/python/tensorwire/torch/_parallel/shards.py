"""Splits a batch among the members of a group."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tensorwire_engine.core.errors import InvalidArguments

from .._calls import Call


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
