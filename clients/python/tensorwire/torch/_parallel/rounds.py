"""Sends one call to every member, and waits for it, without ever blocking on a member that may have hung."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Executor, Future, wait
from typing import Any

from tensorwire_engine.core.errors import GroupFailed, TensorwireError

from .._queued import Queued
from .member import Member

_POLL_SECONDS = 0.1


class Round:
    """One step or micro-batch. The members vote before they update anything, so it succeeds on all or on none.

    The exception is a vote that a failure cuts short, after which recovery makes the members equal again.
    """

    def __init__(self, label: str, is_step: bool, leader: Member, threads: Executor) -> None:
        self.label, self.is_step = label, is_step
        self.leader = leader
        """Its outcome is the round's."""
        self.calls: dict[Member, Queued] = {}
        self.error: TensorwireError | None = None
        """Set by recovery, if the round has failed."""
        self.on_success: Callable[[], None] = lambda: None
        self._threads = threads
        self._sends: dict[Future[None], Queued] = {}

    def send(self, member: Member, queued: Queued) -> None:
        self.calls[member] = queued
        self._sends[self._threads.submit(queued.send)] = queued

    def is_sent(self) -> bool:
        """Waits until every member has the call. False as soon as one is known to have failed."""
        try:
            while True:
                sent, unsent = wait(self._sends, _POLL_SECONDS, FIRST_EXCEPTION)
                if any(own.exception() for own in sent):
                    return False
                if not unsent:
                    return True
                if any(_is_answered(self._sends[own]) and not _succeeds(self._sends[own]) for own in sent):
                    return False
        finally:
            for queued in self.calls.values():
                queued.batch.copy_borrowed()

    def succeeds(self) -> bool:
        """Waits until the leader has succeeded, or any member has failed."""
        if self.has_succeeded_on(self.leader):
            return True
        outcomes = {member: self._threads.submit(_succeeds, queued) for member, queued in self.calls.items()}
        waiting = set(outcomes.values())
        while outcomes[self.leader] in waiting:
            ended, waiting = wait(waiting, return_when=FIRST_COMPLETED)
            if not all(own.result() for own in ended):
                return False
        return True

    def has_succeeded_on(self, member: Member) -> bool:
        return member in self.calls and (batch := self.calls[member].batch).is_done and not batch.failure

    def failures(self) -> list[TensorwireError]:
        """Those known so far, with the likeliest cause first: a refusal, and then a member's own fault."""
        failures = filter(None, (queued.batch.failure for queued in self.calls.values()))
        return sorted(failures, key=lambda error: (isinstance(error, GroupFailed), error.accepted))

    def arrays(self) -> Any:
        """What the program returned on the leader."""
        return self.calls[self.leader].arrays()


def _is_answered(queued: Queued) -> bool:
    flight = queued.batch.flight
    return queued.batch.is_done or (flight is not None and flight.has_landed())


def _succeeds(queued: Queued) -> bool:
    try:
        return queued.has_succeeded()
    except TensorwireError:
        return False
