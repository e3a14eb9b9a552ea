"""Finds or builds the primitives of a session's requests, in the session's turn and at its token's expense."""

from __future__ import annotations

from ..compiler.primitive import Primitive
from ..primitives.contract.operation import Operation
from .cache import Build
from .engine import Engine
from .pins import Pin, PinTable
from .pool import Account, Budget
from .submission import Submission


class SessionBuilds:
    def __init__(self, engine: Engine, account: Account, token: Budget) -> None:
        self._engine, self._account, self._token = engine, account, token
        self.pins = PinTable(engine.limits.max_primitives, engine.launch_budget.share_of(token))

    def build_pinned(self, pin: Pin, operation: Operation | None = None) -> tuple[Build, bool]:
        return self._engine.build_pinned(pin, self._account, self._token, operation)

    def find_pinned(self, submission: Submission) -> None:
        """Starts to rebuild those of the request's pinned primitives that were evicted."""
        for op in submission.request.ops:
            if isinstance(id := op.primitive, str) and id not in submission.builds and (pin := self.pins.get(id)):
                submission.builds[id] = pin.build() or self.build_pinned(pin)[0]

    def start(self, submission: Submission, wanted: Operation | str) -> Build:
        """Finds a primitive of the request by its operation or its id, or starts to build it."""
        key = wanted if isinstance(wanted, str) else wanted.key
        if key not in submission.builds:
            if isinstance(wanted, str):
                submission.builds[key] = self._engine.find(wanted)
            else:
                if not submission.has_missed:  # once it has begun to queue builds, it may queue all that it needs
                    self._engine.check_room_to_build(wanted, self._account)
                submission.builds[key], is_hit = self._engine.build(wanted, self._account, self._token)
                submission.has_missed |= not is_hit
        return submission.builds[key]

    def drop_failed(self, submission: Submission) -> None:
        """Lets the next attempt start them again, unless the request could never fit."""
        budget, launches = self._engine.launch_budget, 0
        for key, build in list(submission.builds.items()):
            if not build.done():
                continue
            if isinstance(outcome := build.result(), Primitive):
                launches += budget.launches_of(outcome)
            else:
                del submission.builds[key]
        budget.check_fits("the request's primitives together have", launches)
