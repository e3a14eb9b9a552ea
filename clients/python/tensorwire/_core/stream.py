"""`Stream`: a handle to one of a session's in-order queues."""

from __future__ import annotations

from typing import Any

from tensorwire_engine.core.errors import InvalidArguments, brief

from .._requests.batch import StreamState, checked_deadline
from .._transport.effects import Steps
from .modes import Handle, Mode, io
from .session import SessionCore


class Stream(Handle[Mode]):
    """An in-order queue. Work on different streams may overlap, and gives the same results as on one."""

    def __init__(self, session: SessionCore[Mode], name: str) -> None:
        self.name = name
        self._session = session
        self._queue = session._queue
        self._state = self._queue.stream(name)

    @property
    def deadline_seconds(self) -> float | None:
        """How long a request may wait on the server before it starts. A later one raises `DeadlineExceeded`."""
        return self._state.deadline_seconds

    @deadline_seconds.setter
    def deadline_seconds(self, seconds: float | None) -> None:
        self._state.deadline_seconds = checked_deadline(seconds)

    @io
    def flush(self) -> Steps[None]:
        """Sends what is queued here, and returns while the server works on it."""
        yield from self._queue.hand_over([self._state])

    @io
    def wait(self) -> Steps[None]:
        """Returns when all that is queued here has run, or raises its first failure."""
        yield from self._queue.wait([self._state])
        if self._state is self._queue.default_stream:
            self._queue.sender.report_unseen()

    @io
    def cancel(self) -> Steps[None]:
        """Gives up the work queued here that has not started, and returns when the rest has run.

        Its outputs raise until they are written again. Its `inout` tensors keep their values, and uploads are kept.
        """
        yield from self._queue.cancel([self._state])

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"


def state_of(stream: Stream[Any] | None, session: SessionCore[Any]) -> StreamState:
    """Checks that `stream` belongs to the session. None stands for the default stream."""
    if stream is None:
        return session._queue.default_stream
    if not isinstance(stream, Stream) or stream._session is not session:
        hint = "; arguments go by keyword, as in src=x" if not isinstance(stream, Stream) else ""
        raise InvalidArguments(f"{brief(stream)} is no stream of this session{hint}")
    return stream._state
