"""Makes a group of sessions, among which collectives run from server to server."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorwire_engine.core.errors import GroupFailed, InvalidArguments, TensorwireError, brief
from tensorwire_engine.core.workers import Workers
from tensorwire_engine.primitives.contract.collective import MAX_MEMBERS

from .._core.modes import Sync
from .session import Session


class Formed(NamedTuple):
    name: str
    session_ids: tuple[str, ...]
    timeout_seconds: float


def form_group(sessions: Sequence[Session[Sync]], *, timeout_seconds: float = 60) -> None:
    """Makes the sessions a new group, ranked in this order, and returns when they are connected.

    Each leaves the group that it was in. In a collective, a member waits `timeout_seconds` for the others.
    """
    check_members(sessions)
    name = secrets.token_hex(16)

    def join(rank: int) -> None:
        steps = sessions[rank]._join(name=name, rank=rank, size=len(sessions), timeout_seconds=timeout_seconds)
        sessions[rank]._queue.driver.run(steps)

    def connect(session: Session[Sync]) -> None:
        try:
            session._queue.driver.run(session._await_group(is_complete=True))
        except GroupFailed as error:
            raise error._copy(detail=f"{session}: {error.detail}") from None

    with Workers(len(sessions), "tensorwire joining") as threads:
        try:
            list(threads.map(join, range(len(sessions))))
            list(threads.map(connect, sessions))
        except TensorwireError:
            threads.shutdown()
            for session in sessions:
                with suppress(TensorwireError):
                    session._queue.driver.run(session._leave(retry_seconds=0))
            raise
    formed = Formed(name, tuple(own.id for own in sessions), timeout_seconds)
    for session in sessions:
        session._group = formed


def ensure_group(sessions: Sequence[Session[Sync]], timeout_seconds: float) -> object:
    """Forms the group unless the sessions are in just such a one, as for another trainer. Gives their `_group`."""
    group, wanted = sessions[0]._group, (tuple(own.id for own in sessions), timeout_seconds)
    if not (isinstance(group, Formed) and group[1:] == wanted and all(own._group is group for own in sessions)):
        form_group(sessions, timeout_seconds=timeout_seconds)
    return sessions[0]._group


def check_members(sessions: Any) -> None:
    is_list = isinstance(sessions, Sequence) and 1 <= len(sessions) <= MAX_MEMBERS
    if not (is_list and all(isinstance(own, Session) and own._queue.driver.blocks for own in sessions)):
        rule = f"a group needs a list of 1 to {MAX_MEMBERS} sessions from tensorwire.connect"
        raise InvalidArguments(f"{rule}, got {brief(sessions)}")
    if len({own.id for own in sessions}) < len(sessions):
        raise InvalidArguments("a session is in the list twice: connect once for each member")
