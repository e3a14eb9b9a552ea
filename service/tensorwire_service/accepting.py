"""Has a session accept a request, without blocking the event loop."""

from __future__ import annotations

from functools import partial

from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.wire.request import Request

from .threads import in_turn, wait_until

_QUICK_ENTRIES = 128
_ARGUMENTS_AN_ENTRY = 4


async def accept(session: Session, submission: Submission) -> None:
    """Checks the request on the event loop if that is quick, and otherwise on a thread."""
    submission.is_quick = _is_quick(submission.request)
    while blocker := await in_turn(session, partial(session.try_accept, submission), unless=submission.is_quick):
        await wait_until(submission.deadline, blocker)


def is_program(descriptor: object) -> bool:
    """Even a short one may take long to resolve."""
    return isinstance(descriptor, dict) and descriptor.get("kind") == "program"


def _is_quick(request: Request) -> bool:
    """Whether the event loop may check it."""
    entries = len(request.inputs) + len(request.fetch) + len(request.free)
    for op in request.ops:
        entries += 1 + (len(op.args) + len(op.bind or ())) // _ARGUMENTS_AN_ENTRY
        if entries > _QUICK_ENTRIES or is_program(op.primitive):
            return False
    return entries <= _QUICK_ENTRIES
