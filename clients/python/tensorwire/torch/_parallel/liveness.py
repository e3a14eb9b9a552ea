"""Ends a wait for a server that has hung. A lone session waits for as long as its work might take."""

from __future__ import annotations

import time
from concurrent.futures import Future, wait
from typing import Any

from tensorwire_engine.core.workers import Workers

from ..._session.session import Session
from ..._transport.drivers import SyncDriver
from ..._transport.effects import Call, Finish

ANSWER_SECONDS = 5
"""How long a server that is alive may take over a request that needs no work."""
_POLL_SECONDS = 1
_THREADS = Workers(1024, "tensorwire request")


def watch(session: Session, seconds: float) -> None:
    """From now on, the session's calls raise `Unavailable` once its server has been dead or hung for that long."""
    queue = session._queue
    queue.endpoint.retry_seconds = min(queue.endpoint.retry_seconds, seconds)
    if type(queue.driver) is SyncDriver:
        queue.driver = _WatchfulDriver(queue.driver, queue.path)


class _WatchfulDriver(SyncDriver):
    """Probes the server during a long wait. If that goes unanswered too, the call is retried like one that was cut."""

    def __init__(self, driver: SyncDriver, path: str) -> None:
        vars(self).update(vars(driver))
        self._probe_call = Call("GET", path, {})
        self._probe: Future[Any] | None = None
        self._probed_at = 0.0

    def _perform(self, effect: object) -> Any:
        if not (isinstance(effect, Call) or (isinstance(effect, Finish) and not effect.flight.has_landed())):
            return super()._perform(effect)
        reply = _THREADS.submit(super()._perform, effect)
        while wait([reply], _POLL_SECONDS).not_done:
            if not self._probe or self._probe.done():
                self._probe, self._probed_at = _THREADS.submit(self._httpx.exchange, self._probe_call), time.monotonic()
            elif time.monotonic() > self._probed_at + ANSWER_SECONDS:
                raise self.address.lost(TimeoutError("the server has stopped answering"))
        return reply.result()
