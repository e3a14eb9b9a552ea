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
    split_inputs: tuple[int, ...]
    """The positions of the inputs that have the batch's rows. Empty for a batch of one, or a group of one."""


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
    positions = [position for position, shape in enumerate(call.shapes) if shape[:1] == (rows,)]
    shards, split_inputs = [], tuple(positions) if min(members, rows) > 1 else ()
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        parts = (own[end - size : end] if index in positions else own for index, own in enumerate(call.originals))
        shards.append(Shard(Call(*call.structure.filled(parts)), size, split_inputs))
    return shards + [shards[0]._replace(rows=0)] * (members - active)
