"""Everything that one server holds, and what happens to its sessions as time passes and when it stops."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from tensorwire_engine.core.errors import SessionNotFound, TensorwireError, Unavailable
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.engine import Engine

from .auth.access import Access
from .generation.catalog import Catalog
from .generation.metrics import GenerationMetrics
from .groups.memberships import Memberships
from .kserve.metrics import ModelMetrics
from .kserve.repository import Repository
from .metrics import Metrics
from .sessions.leases import Lease, Leases
from .sessions.parking import Parking
from .sessions.state import StateDirectory
from .settings import Settings, engine_limits
from .threads import offload

_log = logging.getLogger("tensorwire")

_REVOKED_TTL_SECONDS = 3600  # time enough to undo a wrong edit of the token file
_LAST_LAUNCH_SECONDS = 5
_POLL_SECONDS = 0.01


class Service:
    def __init__(self, settings: Settings, state: StateDirectory | None = None, *, has_leases: bool = True) -> None:
        """Without a `state` directory no session is saved. Without leases, a session lasts until it is closed."""
        self.settings = settings
        self.access = Access(settings)
        self.engines = Engines(engine_limits(settings), settings.cpu_threads, not settings.no_cuda_graphs)
        self.leases = Leases(settings.max_sessions)
        self.parking = Parking(state, settings, self.leases, self.engine) if state else None
        self.memberships = Memberships(settings)
        self.models = Repository(settings, self.engines)
        self.catalog = Catalog(settings, self.engines)
        collectors = ModelMetrics(self.models, self.catalog.states), GenerationMetrics(self.catalog)
        self.metrics = Metrics(self.engines_in_use, self.leases, *collectors)
        self.open_requests = 0
        """Those over HTTP that have not been answered."""
        self.is_draining = False
        self.lost_sessions = 0
        """How many sessions the stop failed to save."""
        self._has_leases = has_leases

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

    def check_ready(self) -> None:
        """One model that fails to load does not take the others out of service."""
        self.check_alive()
        self.check_serving()
        if (states := [*self.models.states(), *self.catalog.states().values()]) and not any(states):
            raise Unavailable("none of the server's models loaded; its log says why")

    def check_serving(self) -> None:
        if self.is_draining:
            raise Unavailable("the server is stopping")

    async def tend_sessions(self) -> None:
        """Parks or ends each session whose lease has run out or whose device is lost. Called a few times a second."""
        if self.is_draining:
            return
        self.leases.tick()
        for lease in self._leases_at_rest():
            self._follow_token_file(lease)
            if lost := lease.session.engine.lost:
                self._give_up(lease, lost)
            elif self._has_leases and lease.seconds_left() <= 0:
                self._expire(lease)
        if self.parking:
            await self.parking.tend()

    async def drain(self, seconds: float, is_hurried: Callable[[], bool]) -> None:
        """Takes no more work, gives accepted work `seconds` to finish, and saves each session once it is idle."""
        self.is_draining = True
        attempted: set[str] = set()
        deadline = time.monotonic() + seconds
        while (self._save_idle(attempted) or self.access.requests) and time.monotonic() < deadline and not is_hurried():
            await asyncio.sleep(_POLL_SECONDS)
        for engine in self.engines_in_use():
            engine.halt.set()
        deadline = time.monotonic() + _LAST_LAUNCH_SECONDS
        while self._save_idle(attempted) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if self.parking:
            await self._save_the_rest(self.parking)
        else:
            for lease in self.leases:
                self.leases.end(lease, SessionNotFound("the server was stopped"))

    def _leases_at_rest(self) -> list[Lease]:
        """The open sessions, except those whose files are being written or deleted."""
        return [lease for lease in self.leases if not (self.parking and self.parking.is_working_on(lease.id))]

    def _follow_token_file(self, lease: Lease) -> None:
        """Shortens the lease of a revoked token. A token file that is merely broken must cost no session."""
        if not self.access.is_revoked(lease.tenant):
            lease.max_seconds = None
        elif self.access.is_file_broken and not self.parking:
            lease.renew()
        elif lease.max_seconds is None:
            lease.max_seconds = _REVOKED_TTL_SECONDS
            lease.renew()

    def _expire(self, lease: Lease) -> None:
        if not self.parking:
            why = f"the session's lease ran out: it was idle for its ttl_seconds, {lease.ttl_seconds:g}"
            if lease.max_seconds:
                why = "the session ended while its token was out of the token file"
            self.leases.end(lease, SessionNotFound(why))
        elif (reason := self.parking.why_unsaved(lease)) and -lease.seconds_left() > self.settings.park_seconds:
            why = f"the session was unused for the server's park_seconds, and could not be saved: {reason}"
            self.parking.give_up(lease, SessionNotFound(why))
        else:
            self.parking.park(lease)

    def _give_up(self, lease: Lease, why: TensorwireError) -> None:
        if self.parking:
            self.parking.give_up(lease, why)
        else:
            self.leases.end(lease, why)

    def _save_idle(self, attempted: set[str]) -> bool:
        """Seals every session, starts to save each idle one once, and returns whether any has work left."""
        for lease in self._leases_at_rest():
            lease.session.seal()
            if self.parking and not lease.session.pending and lease.id not in attempted:
                attempted.add(lease.id)
                self.parking.save_for_stop(lease)
        return any(lease.session.pending for lease in self.leases)

    async def _save_the_rest(self, parking: Parking) -> None:
        """Tries the unsaved sessions again, singly and smallest first, so that a nearly full disk takes the most."""
        await parking.wait_until_idle()
        for lease in sorted(self.leases, key=lambda lease: lease.session.used_bytes):
            lease.session.seal()
            reason: str | None = "its work did not end in time"
            if not lease.session.pending:
                parking.save_for_stop(lease)
                await parking.wait_until_idle()
                reason = parking.why_unsaved(lease)
            why = SessionNotFound(f"the session could not be saved when the server was stopped: {reason}")
            if lease.id in self.leases and not parking.give_up(lease, why):
                _log.error("a session of %a could not be saved, and is lost: %s", lease.tenant.name, reason)
                self.lost_sessions += 1
        await parking.wait_until_idle()
