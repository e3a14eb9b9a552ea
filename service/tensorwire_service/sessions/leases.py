"""The server's open sessions by id, each with a lease that ends when it has been idle too long.

Only the event loop's thread uses this module.
"""

from __future__ import annotations

import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import Busy, Forbidden, LimitExceeded, SessionNotFound, TensorwireError, brief
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.session import Session

from ..auth.access import IN_THE_TOKEN_FILE, Tenant

_ENDS_REMEMBERED = 10_000
_SUSPENDED_SECONDS = 1  # a longer gap between two ticks means that the server was not running
_CLOSED = SessionNotFound("the session was closed")


@dataclass(eq=False)
class Lease:
    """Counts how long a session has been idle. A request holds it, as a context manager, until it is answered."""

    id: str
    session: Session
    tenant: Tenant
    ttl_seconds: float
    idle_seconds: float = 0
    max_seconds: float | None = None
    """Shortens `ttl_seconds` while the tenant's token is revoked."""
    _holders: int = 0
    _used_at: float = field(default_factory=time.monotonic)

    def __enter__(self) -> Lease:
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        self.renew()

    def renew(self) -> None:
        self._used_at = time.monotonic()
        self.idle_seconds = 0

    def age(self, seconds: float) -> None:
        """Adds `seconds` to the idle time, less any part of them in which the session was in use."""
        if self._holders or self.session.pending:
            self.renew()
        else:
            since_use = time.monotonic() - max(self._used_at, self.session.finished_at)
            self.idle_seconds = min(self.idle_seconds + seconds, since_use)

    def seconds_left(self) -> float:
        return min(self.ttl_seconds, self.max_seconds or self.ttl_seconds) - self.idle_seconds


def check_owner(owner: str, tenant: Tenant) -> None:
    if owner != tenant.name:
        raise Forbidden("the session belongs to another token")


def host_name() -> str:
    """The start of each session id. Under Kubernetes it is the pod's name, by which the proxy routes requests."""
    return re.sub(r"[^a-z0-9-]", "-", socket.gethostname().partition(".")[0].lower()) or "server"


class Leases:
    def __init__(self, max_sessions: int) -> None:
        self._host = host_name()
        self._max_sessions = max_sessions
        self._open: dict[str, Lease] = {}
        self._finishing: list[Lease] = []
        """Closed sessions with work left. They still count, or closing and opening would evade every limit on work."""
        self._restoring: list[Tenant] = []
        """The owner of each session that is being read from disk."""
        self._ended = LRU[str, TensorwireError](_ENDS_REMEMBERED)
        self._ticked_at = time.monotonic()

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, id: str) -> bool:
        return id in self._open

    def of(self, tenant: Tenant) -> list[Lease]:
        return [lease for lease in self if lease.tenant is tenant and not lease.session.engine.lost]

    def tick(self) -> None:
        """Ages every lease. Time that the server spent suspended does not count, since no client could renew then."""
        last, self._ticked_at = self._ticked_at, time.monotonic()
        seconds = self._ticked_at - last
        for lease in self:
            lease.age(seconds if seconds < _SUSPENDED_SECONDS else 0)

    def check_room(self, tenant: Tenant) -> None:
        check_limit("the number of sessions", len(self._open) + 1, self._max_sessions, "max_sessions")
        if (quota := tenant.grant.max_sessions) and len(self.of(tenant)) >= quota:
            remedy = IN_THE_TOKEN_FILE.format("max_sessions")
            raise LimitExceeded(f"this token has its {quota:,} sessions open; {remedy} raises that", limit=quota)
        self._finishing = [lease for lease in self._finishing if lease.session.pending]
        unlisted = [*(lease.tenant for lease in self._finishing), *self._restoring]
        owners = [*(lease.tenant for lease in self), *unlisted] if unlisted else []
        if len(owners) >= self._max_sessions or (quota and owners.count(tenant) >= quota):
            raise Busy("there is no room for a session: closed ones still have work, or saved ones are coming back")

    @contextmanager
    def reserving(self, tenant: Tenant) -> Iterator[None]:
        """Holds a place under `max_sessions` while a saved session is read."""
        self.check_room(tenant)
        self._restoring.append(tenant)
        try:
            yield
        finally:
            self._restoring.remove(tenant)

    def open(self, engine: Engine, tenant: Tenant, ttl_seconds: float) -> Lease:
        engine.check_running()
        self.check_room(tenant)
        id = f"{self._host}.{secrets.token_hex(16)}"
        lease = self._open[id] = Lease(id, Session(engine, tenant.budget(engine)), tenant, ttl_seconds)
        return lease

    def add_restored(self, lease: Lease) -> None:
        """Gives the lease an extra second, so that even a tiny one lasts until the waiting request takes it."""
        lease.idle_seconds = -1
        self._open[lease.id] = lease

    def find(self, id: str, tenant: Tenant) -> Lease:
        if lease := self._open.get(id):
            check_owner(lease.tenant.name, tenant)
            if lost := lease.session.engine.lost:
                raise lost._copy()
            return lease
        why = self._ended.get(id)
        raise why._copy() if why else SessionNotFound(self._why_missing(id))

    def remove(self, lease: Lease) -> None:
        """Frees the session's memory without marking it as ended: it is on disk."""
        del self._open[lease.id]
        lease.session.close()

    def end(self, lease: Lease, why: TensorwireError = _CLOSED) -> None:
        self.remove(lease)
        if lease.session.pending:
            self._finishing.append(lease)
        self.note_end(lease.id, why)

    def note_end(self, id: str, why: TensorwireError = _CLOSED) -> None:
        """Sets the error that later requests for this session get."""
        self._ended[id] = why

    def has_ended(self, id: str) -> bool:
        return id in self._ended

    def _why_missing(self, id: str) -> str:
        host, dot, _ = id.partition(".")
        if not dot:
            return "this is no session id: POST /v1/sessions makes one"
        if host != self._host:
            return f"the session belongs to the server {brief(host)}, but this is {brief(self._host)}"
        return (
            "this server has no such session: it was restarted without saving it, as after a crash, or the id is "
            "from a server on this host with another port or state_dir"
        )
