"""The server's sessions by id, each under a lease. Only the event loop touches them."""

from __future__ import annotations

import asyncio
import math
import re
import secrets
import socket
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import Busy, Forbidden, LimitExceeded, SessionNotFound, TensorwireError, brief
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.session import Session

from ..auth.access import IN_THE_TOKEN_FILE, Tenant

_ENDS_REMEMBERED = 10_000
_SHORTEST_WATCH = 0.05  # or a busy session with a tiny lease would spin the event loop
_CLOSED = SessionNotFound("the session was closed")


@dataclass(eq=False)
class Lease:
    """Runs only while its session is idle. A request holds it, as a context manager, until its answer is sent."""

    id: str
    session: Session
    tenant: Tenant
    ttl_seconds: float
    most_seconds: float = math.inf
    """Overrides a longer `ttl_seconds` for a while."""
    timer: asyncio.TimerHandle = field(init=False)
    _holders: int = 0
    _released_at: float = field(default_factory=time.monotonic)

    def __enter__(self) -> Lease:
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        self._released_at = time.monotonic()

    def seconds_left(self) -> float:
        seconds = min(self.ttl_seconds, self.most_seconds)
        if self._holders or self.session.pending:
            return seconds
        return max(self._released_at, self.session.finished_at) + seconds - time.monotonic()


def check_owner(owner: str, tenant: Tenant) -> None:
    if owner != tenant.name:
        raise Forbidden("the session belongs to another token")


class Leases:
    def __init__(self, max_sessions: int, on_expiry: Callable[[Lease], None]) -> None:
        # Under Kubernetes this is the pod's name, by which a proxy routes a session's requests.
        self._replica = re.sub(r"[^a-z0-9-]", "-", socket.gethostname().partition(".")[0].lower()) or "server"
        self._max_sessions = max_sessions
        self._on_expiry = on_expiry
        self._open: dict[str, Lease] = {}
        self._finishing: list[Lease] = []
        """Closed with work left. They keep their places, or to close and open would get round every limit on work."""
        self._returning: list[Tenant] = []
        self._ended: OrderedDict[str, TensorwireError] = OrderedDict()

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, id: str) -> bool:
        return id in self._open

    def of(self, tenant: Tenant) -> list[Lease]:
        return [lease for lease in self if lease.tenant is tenant and not lease.session.engine.lost]

    def check_room(self, tenant: Tenant) -> None:
        check_limit("the number of sessions", len(self._open) + 1, self._max_sessions, "max_sessions")
        if (quota := tenant.grant.max_sessions) and len(self.of(tenant)) >= quota:
            remedy = IN_THE_TOKEN_FILE.format("max_sessions")
            raise LimitExceeded(f"this token has its {quota:,} sessions open; {remedy} raises that", limit=quota)
        self._finishing = [lease for lease in self._finishing if lease.session.pending]
        unlisted = [*(lease.tenant for lease in self._finishing), *self._returning]
        holders = [*(lease.tenant for lease in self), *unlisted] if unlisted else []
        if len(holders) >= self._max_sessions or (quota and holders.count(tenant) >= quota):
            raise Busy("there is no room for a session: closed ones still have work, or saved ones are coming back")

    @contextmanager
    def keeping_room(self, tenant: Tenant) -> Iterator[None]:
        """For a saved session, while it is read."""
        self.check_room(tenant)
        self._returning.append(tenant)
        try:
            yield
        finally:
            self._returning.remove(tenant)

    def open(self, engine: Engine, tenant: Tenant, ttl_seconds: float) -> Lease:
        engine.check_running()
        self.check_room(tenant)
        id = f"{self._replica}.{secrets.token_hex(16)}"
        lease = self._open[id] = Lease(id, Session(engine, tenant.budget(engine)), tenant, ttl_seconds)
        self._watch(lease, ttl_seconds)
        return lease

    def add(self, lease: Lease) -> None:
        """However short its lease, it stays for the request that brought it back."""
        self._open[lease.id] = lease
        self._watch(lease, max(lease.ttl_seconds, 1))

    def find(self, id: str, tenant: Tenant) -> Lease:
        if lease := self._open.get(id):
            check_owner(lease.tenant.name, tenant)
            if lost := lease.session.engine.lost:
                raise lost._copy()
            return lease
        raise self._ended[id]._copy() if id in self._ended else SessionNotFound(self._why_missing(id))

    def cap(self, lease: Lease, seconds: float) -> None:
        """Counts from now. A later, longer cap undoes it."""
        if seconds < min(lease.most_seconds, lease.ttl_seconds):
            lease.timer.cancel()
            self._watch(lease, seconds)
        lease.most_seconds = seconds

    def remove(self, lease: Lease) -> None:
        lease.timer.cancel()
        del self._open[lease.id]

    def end(self, lease: Lease, why: TensorwireError = _CLOSED) -> None:
        self.remove(lease)
        lease.session.close()
        if lease.session.pending:
            self._finishing.append(lease)
        self.note_end(lease.id, why)

    def note_end(self, id: str, why: TensorwireError = _CLOSED) -> None:
        self._ended[id] = why
        if len(self._ended) > _ENDS_REMEMBERED:
            self._ended.popitem(last=False)

    def has_ended(self, id: str) -> bool:
        return id in self._ended

    def _watch(self, lease: Lease, seconds: float) -> None:
        """In an empty context, since the end of a lease is no request's doing."""
        lease.timer = asyncio.get_running_loop().call_later(seconds, self._check, lease, context=Context())

    def _check(self, lease: Lease) -> None:
        if (seconds := lease.seconds_left()) > 0:
            self._watch(lease, max(seconds, _SHORTEST_WATCH))
        else:
            self._on_expiry(lease)

    def _why_missing(self, id: str) -> str:
        replica, dot, _ = id.partition(".")
        if not dot:
            return "this is no session id: POST /v1/sessions makes one"
        if replica != self._replica:
            return f"the session belongs to the server {brief(replica)}, but this is {brief(self._replica)}"
        return (
            "this server has no such session: it was restarted without saving it, as after a crash or with no "
            "--state-dir, or the id is from another server on its host"
        )
