"""Copies weights and optimizer state from the leader to the other members, so that the client uploads them once."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

from tensorwire_engine.primitives import Fill

from ..._core.scope import AnyTensor
from .._mirrors import Replica, wait_for
from .collectives import broadcast_in_place, buckets
from .member import Member


def spread(members: Sequence[Member], threads: Executor) -> None:
    """The first member is the leader, and is up to date. What this leaves out, the others' next call will upload."""
    for member in members[1:]:
        member._model.refresh()
    leader, *followers = ({own.mirror: own for own in member.replicas()} for member in members)
    rows = [[own, *(other[mirror] for other in followers if mirror in other)] for mirror, own in leader.items()]
    rows = [row for row in rows if len(row) == len(members) and _can_spread(*row)]
    if not rows:
        return
    columns = [[_room_for(row[rank], row[0].remote) for row in rows] for rank in range(len(members))]
    for bucket in buckets(dict(enumerate(columns[0]))):
        for member, tensors in zip(members, columns, strict=True):
            some = [tensors[index] for index in bucket]
            member.session._scope.run_as_program(partial(broadcast_in_place, some, len(members)))
        list(threads.map(wait_for, [member.session for member in members]))
    for rank in range(1, len(members)):
        for row, tensor in zip(rows, columns[rank], strict=True):
            row[rank].assume(tensor)


def _can_spread(source: Replica, *targets: Replica) -> bool:
    if not source.is_current or all(own.is_current for own in targets):
        return False
    kind = source.remote.shape, source.remote.dtype
    return all((own.remote.shape, own.remote.dtype) == kind for own in targets if hasattr(own, "remote"))


def _room_for(replica: Replica, like: AnyTensor) -> AnyTensor:
    if hasattr(replica, "remote"):  # which its programs hold
        return replica.remote
    return replica.session._scope.run(Fill(dst=like.desc), {})["dst"]
