"""After a failure: finds the members that still answer, and makes the local tensors follow one of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, wait
from contextlib import suppress
from typing import NamedTuple

from tensorwire_engine.core.errors import GroupFailed, TensorwireError, Unavailable

from ..._transport.effects import disconnect
from ..._transport.retry import Endpoint
from .._mirrors import Clock, WriteSet
from .liveness import ANSWER_SECONDS
from .member import Member
from .rounds import Round

RETRY_SECONDS = 1


class Recovery(NamedTuple):
    survivors: list[Member]
    """The new leader comes first."""
    error: TensorwireError | None
    """What to tell the user. None if every call has succeeded, and nobody is lost."""


def recover(members: Sequence[Member], group: object, rounds: Sequence[Round], threads: Executor) -> Recovery:
    """Ends the group, settles each round, and closes the sessions that are lost. The first member has led so far."""

    def leave(member: Member) -> None:
        """A session that has joined another trainer's group since then stays in it."""
        session = member.session
        is_elsewhere = session._group not in (group, None)
        probe = Endpoint(RETRY_SECONDS).ask("GET", session._queue.path)
        session._queue.driver.run(probe if is_elsewhere else session._leave(RETRY_SECONDS))

    def drain(member: Member) -> None:
        for own in rounds:
            if member in own.calls:
                own.calls[member].has_succeeded()
        with suppress(TensorwireError):  # one error speaks for all the members
            member.session._queue.sender.report_unseen()

    def completing(action: Callable[[Member], None], among: Sequence[Member], seconds: float | None) -> list[Member]:
        ends = [threads.submit(action, member) for member in among]
        wait(ends, seconds)
        return [member for member, end in zip(among, ends, strict=True) if end.done() and not end.exception()]

    if not (survivors := completing(drain, completing(leave, members, ANSWER_SECONDS), None)):
        raise Unavailable("none of the trainer's sessions answers; its next call will try them again")
    histories = {member: [own.has_succeeded_on(member) for own in rounds] for member in survivors}
    leader = members[0] if members[0] in survivors else max(survivors, key=histories.__getitem__)
    survivors.sort(key=lambda member: member is not leader)
    _lead(leader, members[0], survivors, [own for own in survivors if histories[own] == histories[leader]])
    lost = [member for member in members if member not in survivors]
    for member in lost:
        _abandon(member)
    return Recovery(survivors, _conclude(rounds, leader, lost, len(survivors)))


def _lead(leader: Member, former: Member, survivors: Sequence[Member], agreeing: Sequence[Member]) -> None:
    """The other survivors get the leader's values before their next step, unless they have them."""
    for member in survivors:
        for replica in () if member in agreeing else member.replicas():
            replica.revision = -1
    Clock.now += 1
    stale = [own for own in leader.replicas() if own.mirror.newest is not None and own.is_current]
    of_former = [own for own in stale if own.mirror.newest is not None and own.mirror.newest._session is former.session]
    WriteSet(of_former, frozenset(own.session.id for own in agreeing if own is not leader)).mark()


def _abandon(member: Member) -> None:
    """Closes the session without waiting for its server, which `close` and the exit handlers would do."""
    member.session._queue.driver.run(disconnect())
    member.session._heartbeat.dismiss()


def _conclude(rounds: Sequence[Round], leader: Member, lost: Sequence[Member], count: int) -> TensorwireError | None:
    """Gives each round its outcome, and returns the first failure, with the later ones as notes."""
    losses = f"lost {', '.join(repr(own.session) for own in lost)}; the trainer goes on with the other {count}"
    errors: list[TensorwireError] = []
    for own in rounds:
        own.leader = leader
        if own.has_succeeded_on(leader):
            own.on_success()
            continue
        if errors:
            own.error = GroupFailed(f"{own.label} did not run, because {errors[0].detail}")
        elif lost:
            own.error = GroupFailed(f"{own.label} failed: {losses}")
        else:
            own.error = next(iter(own.failures()), GroupFailed(f"{own.label} was interrupted"))
        errors.append(own.error)
    if not errors:
        return GroupFailed(losses) if lost else None
    first = errors[0]._copy()
    if later := [own.label for own in rounds if own.error][1:]:
        first.add_note(f"These later calls did not run either: {', '.join(later)}.")
    return first
