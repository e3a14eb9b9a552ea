"""Moves sessions to the state directory and back. Only the event loop calls this."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from tensorwire_engine.core.errors import (
    Busy,
    LimitExceeded,
    OutOfMemory,
    SessionNotFound,
    TensorwireError,
    Unavailable,
    for_the_log,
)
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.snapshot import Snapshot

from ..auth.access import Tenant
from ..settings import Settings
from ..threads import offload
from .leases import Lease, Leases, check_owner
from .state import StateDirectory, Summary

_log = logging.getLogger("tensorwire")

_MOVES_AT_ONCE = 8
_LEAST_BYTES = 2**20  # so that a quota bounds the number of files too
_TIDY_SECONDS = 600

_Move = Coroutine[Any, Any, TensorwireError | None]
"""A failure is its result, whose traceback would keep tensors alive."""


class Parking:
    """A session makes one move at a time, and a request for it waits until that has ended."""

    def __init__(
        self, path: Path, settings: Settings, leases: Leases, engine: Callable[[str], Awaitable[Engine]]
    ) -> None:
        self._settings = settings
        self._leases = leases
        self._engine = engine
        self._directory = StateDirectory(path, settings.park_seconds)
        self._parked = {summary.id: summary for summary in self._directory.survey()}
        self._moves: dict[str, asyncio.Task[TensorwireError | None]] = {}
        self._room = asyncio.Semaphore(_MOVES_AT_ONCE)
        self._next_tidying = 0.0

    @property
    def is_moving(self) -> bool:
        return bool(self._moves)

    def of(self, tenant: Tenant) -> list[Summary]:
        return [each for each in self._parked.values() if each.owner == tenant.name and each.id not in self._leases]

    def park(self, lease: Lease, *, within_quota: bool = True) -> None:
        """The session must be idle."""
        lease.session.seal()
        self._leases.remove(lease)
        self._start(lease.id, self._save(lease, within_quota))

    def abandon(self, id: str, why: TensorwireError) -> None:
        """Leaves word of a session that has ended, for after the restart."""
        self._start(id, offload(partial(self._directory.note_end, id, why.detail)))

    async def revive(self, id: str, tenant: Tenant) -> None:
        """Brings the session back, if it is parked."""
        await self._once_still(id, lambda: self._restore(id, tenant))

    async def discard(self, id: str, tenant: Tenant) -> bool:
        """Closes the session without bringing it back, and says whether it was parked."""
        return await self._once_still(id, lambda: self._close(id, tenant)) and self._leases.has_ended(id)

    async def tend(self) -> None:
        seconds = self._settings.park_seconds
        for id, summary in list(self._parked.items()):
            if time.time() - summary.saved_at > seconds and id not in self._moves:
                why = f"the session was parked, and then unused for the server's park_seconds, {seconds:g}"
                self._start(id, self._expire(id, why))
        if time.monotonic() >= self._next_tidying:
            self._next_tidying = time.monotonic() + _TIDY_SECONDS
            await offload(self._directory.tidy)

    async def _once_still(self, id: str, move: Callable[[], _Move]) -> bool:
        while earlier := self._moves.get(id):
            await asyncio.shield(earlier)
        if id in self._leases or self._leases.has_ended(id):
            return False
        if error := await asyncio.shield(self._start(id, move())):
            raise error._copy()
        return True

    def _start(self, id: str, move: _Move) -> asyncio.Task[TensorwireError | None]:
        async def run() -> TensorwireError | None:
            try:
                async with self._room:
                    return await move
            except TensorwireError as error:
                return error._copy()
            except Exception as error:
                _log.error("a saved session could not be moved\n%s", for_the_log(error))
                return Unavailable(f"the server cannot use its state_dir: {_reason(error)}")
            finally:
                del self._moves[id]

        self._moves[id] = asyncio.create_task(run())
        return self._moves[id]

    async def _save(self, lease: Lease, within_quota: bool) -> None:
        session = lease.session
        try:
            snapshot = await offload(partial(Snapshot, session))
            size = max(snapshot.size_bytes, _LEAST_BYTES)
            if within_quota:
                self._check_quota(lease.tenant, size)
            contents = len(session.tensors()), list(session.streams()), size
            summary = Summary(lease.id, lease.tenant.name, session.engine.id, lease.ttl_seconds, *contents, time.time())
            self._parked[lease.id] = summary
            await offload(partial(self._directory.save, summary, snapshot))
        except Exception as error:
            self._parked.pop(lease.id, None)
            _log.error("a session of %a could not be saved, and is lost: %s", lease.tenant.name, _reason(error))
            occasion = "its lease ran out" if within_quota else "the server was stopped"
            await self._note_end(lease.id, f"the session could not be saved when {occasion}: {_reason(error)}")
        finally:
            session.close()

    def _check_quota(self, tenant: Tenant, size: int) -> None:
        limit = tenant.grant.max_parked_bytes or self._settings.max_parked_bytes
        if sum(summary.size_bytes for summary in self.of(tenant)) + size > limit:
            raise LimitExceeded(f"its token's parked sessions would pass max_parked_bytes, {limit:,}")

    async def _restore(self, id: str, tenant: Tenant) -> None:
        if not (summary := await self._find(id, tenant)):
            return
        try:
            with self._leases.keeping_room(tenant):
                engine = await self._engine(summary.engine)
                session = Session(engine, tenant.budget(engine))
                try:
                    await offload(partial(self._directory.load, id, session))
                except BaseException:
                    session.close()
                    raise
        except SessionNotFound:
            self._parked.pop(id, None)
            raise
        except TensorwireError as error:  # as one that clients retry, so that they give up none of their queued work
            kind = Busy if isinstance(error, OutOfMemory | LimitExceeded | Busy) else Unavailable
            raise kind(f"the session is safe on disk, but cannot come back yet: {error.detail}") from None
        self._parked.pop(id, None)
        self._leases.add(Lease(id, session, tenant, summary.ttl_seconds))

    async def _close(self, id: str, tenant: Tenant) -> None:
        if await self._find(id, tenant):
            await offload(partial(self._directory.retire, id))
            self._parked.pop(id, None)
            self._leases.note_end(id)

    async def _find(self, id: str, tenant: Tenant) -> Summary | None:
        if summary := await offload(partial(self._directory.find, id)):
            check_owner(summary.owner, tenant)
        return summary

    async def _expire(self, id: str, why: str) -> None:
        expired = self._parked.pop(id)
        if await offload(partial(self._directory.find, id)) == expired:  # else another replica has used it since
            await offload(partial(self._directory.retire, id))
            await self._note_end(id, why)

    async def _note_end(self, id: str, why: str) -> None:
        self._leases.note_end(id, SessionNotFound(why))
        await offload(partial(self._directory.note_end, id, why))


def _reason(error: Exception) -> str:
    if isinstance(error, TensorwireError):
        return error.detail
    return (isinstance(error, OSError) and error.strerror) or type(error).__name__
