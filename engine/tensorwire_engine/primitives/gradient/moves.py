"""The gradients of the kinds that only move elements."""

from __future__ import annotations

from ..contract.sources import SOURCES
from ..kinds.broadcast import Broadcast
from ..kinds.concat import Concat
from ..kinds.reorder import Reorder
from ..kinds.reshape import Reshape
from ..kinds.slice import Slice
from ..kinds.transpose import Transpose
from .tape import Tape, Value


def reorder(_: Reorder, tape: Tape) -> dict[str, Value]:
    return {"src": tape.converted(tape["diff_dst"], tape["src"].desc)}


def reshape(_: Reshape, tape: Tape) -> dict[str, Value]:
    return {"src": tape.apply(Reshape(dst=tape["src"].desc), src=tape["diff_dst"])}


def transpose(op: Transpose, tape: Tape) -> dict[str, Value]:
    inverse = sorted(range(len(op.permutation)), key=op.permutation.__getitem__)
    return {"src": tape.apply(Transpose(permutation=inverse, dst=tape["src"].desc), src=tape["diff_dst"])}


def broadcast(_: Broadcast, tape: Tape) -> dict[str, Value]:
    return {"src": tape.summed(tape["diff_dst"], tape["src"].desc)}


def concat(op: Concat, tape: Tape) -> dict[str, Value]:
    axis = op.axis % len(tape["dst"].desc.dims)
    results, start, whole = {}, 0, [None] * axis
    for name in filter(tape.has, SOURCES):
        stop = start + tape[name].desc.dims[axis]
        if name in tape.wanted:
            share = Slice(starts=[*whole, start], stops=[*whole, stop], dst=tape[name].desc)
            results[name] = tape.apply(share, src=tape["diff_dst"])
        start = stop
    return results
