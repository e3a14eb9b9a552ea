"""Everything that one server holds."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from tensorwire_engine.core.errors import SessionNotFound, Unavailable
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.engine import Engine

from .auth.access import Access
from .kserve.repository import Repository
from .metrics import Metrics
from .sessions.leases import Lease, Leases
from .sessions.parking import Parking
from .settings import Settings, engine_limits
from .threads import offload

_log = logging.getLogger("tensorwire")

_REVOKED_TTL_SECONDS = 3600  # time enough to undo a wrong edit of the token file
_LAST_LAUNCH_SECONDS = 5
_POLL_SECONDS = 0.01
_UNFINISHED = SessionNotFound("the server was stopped, and the session's work did not end in time for it to be saved")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.access = Access(settings)
        self.engines = Engines(engine_limits(settings), settings.cpu_threads)
        self.leases = Leases(settings.max_sessions, self._expire)
        self.parking = Parking(settings.state_dir, settings, self.leases, self.engine) if settings.state_dir else None
        self.metrics = Metrics(self.engines_in_use, self.leases)
        self.models = Repository(settings, self.engines)
        self.is_draining = False

    async def engine(self, name: str) -> Engine:
        engine = self.engines.opened().get(name) or await offload(partial(self.engines.get, name))
        engine.is_verbose = self.settings.verbose
        return engine

    def engines_in_use(self) -> list[Engine]:
        return list(dict.fromkeys(self.engines.opened().values()))

    def check_alive(self) -> None:
        for engine in self.engines_in_use():
            if engine.lost:
                raise Unavailable(f"{engine.id} is lost, and only a restart brings it back")

    def check_serving(self) -> None:
        if self.is_draining:
            raise Unavailable("the server is stopping")

    async def tend(self) -> None:
        """Called a few times a second."""
        for lease in self.leases:
            if lost := lease.session.engine.lost:
                self.leases.end(lease, lost)
                if self.parking:
                    self.parking.abandon(lease.id, lost)
            else:
                self.leases.cap(lease, _REVOKED_TTL_SECONDS if self.access.is_revoked(lease.tenant) else math.inf)
        if self.settings.token_file:
            await self.access.reload(self.settings.token_file)
        if self.parking:
            await self.parking.tend()

    async def drain(self, seconds: float, is_hurried: Callable[[], bool]) -> None:
        """Takes no more work, gives what was accepted these seconds, and saves each session once it is idle."""
        self.is_draining = True
        deadline = time.monotonic() + seconds
        while (self._put_away() or self.access.requests) and time.monotonic() < deadline and not is_hurried():
            await asyncio.sleep(_POLL_SECONDS)
        for engine in self.engines_in_use():
            engine.is_stopped = True
        deadline = time.monotonic() + _LAST_LAUNCH_SECONDS
        while self._put_away() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        while self.parking and self.parking.is_moving:  # one that was on its way back goes out again
            await asyncio.sleep(_POLL_SECONDS)
            self._put_away()
        for lease in self.leases:
            if self.parking:
                _log.error("a session of %a was still running, and is lost", lease.tenant.name)
                self.parking.abandon(lease.id, _UNFINISHED)
            self.leases.end(lease, _UNFINISHED)
        while self.parking and self.parking.is_moving:
            await asyncio.sleep(_POLL_SECONDS)

    def _put_away(self) -> bool:
        """Saves the sessions that are idle, and says whether any has work left."""
        for lease in self.leases:
            lease.session.seal()
            if self.parking and not lease.session.pending:
                self.parking.park(lease, within_quota=False)
        return any(lease.session.pending for lease in self.leases)

    def _expire(self, lease: Lease) -> None:
        if self.parking:
            self.parking.park(lease)
        elif lease.most_seconds < lease.ttl_seconds:
            self.leases.end(lease, SessionNotFound("the session ended while its token was out of the token file"))
        else:
            why = f"the session's lease ran out: it was idle for its ttl_seconds, {lease.ttl_seconds:g}"
            self.leases.end(lease, SessionNotFound(why))
