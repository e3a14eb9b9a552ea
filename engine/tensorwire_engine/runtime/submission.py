"""A request from its arrival until a session accepts it, which may take several attempts."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..wire.request import Request
from .admission import Adapter
from .cache import Build
from .job import Answer, Job, JobOptions, too_late
from .stream import DEFAULT_STREAM, Stream, cancelled
from .transfers import Upload


@dataclass
class Submission:
    """A request on its way to being accepted."""

    request: Request
    uploads: list[Upload] = field(default_factory=list)
    """One for each of the request's inputs, filled. Emptied on acceptance."""
    stream: str | None = DEFAULT_STREAM
    """None runs it beside the session's streams, as a tensor's own routes do."""
    sequence: int | None = None
    adapt: Adapter | None = None
    deadline: float = math.inf
    """The time by which it must start, on the monotonic clock."""
    after: int | None = None
    """The sequence number of the request that the stream must have accepted last."""
    unanswered: int | None = None
    """The client may still retry the requests from this sequence number on."""
    arrived_at: float = field(default_factory=time.monotonic)
    job: Job | None = None
    answer: Future[Answer] | None = None
    """Set on acceptance. With `"wait": false` it is done at once."""
    builds: dict[str, Build] = field(default_factory=dict)
    """Holds the request's primitives between attempts, whatever the cache evicts."""
    has_missed: bool = False
    runs_here: bool = False
    is_quick: bool = False
    """The caller cannot spare the time to check a large bound call. Cleared if that turns out to be needed."""
    is_only_request: bool = False
    """The caller has no other request to serve, so it can afford to run a longer one itself."""
    is_state_expendable: bool = False
    """The caller can recompute what its bound calls update, so no update waits for a check. A failure spoils it all."""
    launched: threading.Event | None = None
    """Set once the request's launches are all queued, unless it fails before that."""

    def job_options(self, turns: threading.Semaphore) -> JobOptions:
        times = self.arrived_at, self.deadline
        return JobOptions(self.request.wait, turns, self.sequence, *times, self.is_state_expendable, self.launched)

    def unfinished_build(self) -> Build | None:
        """Returns the one that was queued last, so that a request with thousands is checked again only a few times."""
        return next((build for build in reversed(self.builds.values()) if not build.done()), None)

    def check_wanted(self, stream: Stream) -> None:
        if self.arrived_at <= stream.cancelled_at:
            raise cancelled()
        if time.monotonic() >= self.deadline:
            raise too_late()
