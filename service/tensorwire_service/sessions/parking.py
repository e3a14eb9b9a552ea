"""Parks sessions: saves them to the state directory, frees their memory, and restores them when they are asked for.

Only the event loop's thread uses this module. Two rules keep work from being lost or silently rolled back:

- A session leaves memory only once its file is complete. If saving fails, the session stays open.
- A restored session's file stays on disk until the session changes, and is deleted before any client hears of the
  change. After a crash, a session is therefore either as its client last saw it, or reported as gone.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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
from .state import LockedFile, StateDirectory, Summary

_log = logging.getLogger("tensorwire")

_TASKS_AT_ONCE = 8
_MIN_BYTES = 2**20  # what a session counts as at least, so that a quota bounds the number of files too
_TIDY_SECONDS = 600
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 600.0

_DiskWork = Coroutine[Any, Any, None]
_Task = asyncio.Task[TensorwireError | None]
"""Returns its failure. A raised one would have a traceback, which keeps tensors alive."""


class _SavedCopy(NamedTuple):
    """The file from which an open session was restored, and the session's fingerprint at that time."""

    file: LockedFile
    session: Session
    fingerprint: object

    @property
    def is_stale(self) -> bool:
        return _fingerprint(self.session) != self.fingerprint


class _FailedSave(NamedTuple):
    reason: str
    pause_seconds: float
    retry_at: float


class Parking:
    """Each session's disk work runs as one task at a time, and requests for the session wait for that task."""

    def __init__(
        self, directory: StateDirectory, settings: Settings, leases: Leases, engine: Callable[[str], Awaitable[Engine]]
    ) -> None:
        self._directory = directory
        self._settings = settings
        self._leases = leases
        self._engine = engine
        self._parked = {summary.id: summary for summary in directory.survey()}
        self._copies: dict[str, _SavedCopy] = {}
        self._failures = WeakKeyDictionary[Lease, _FailedSave]()
        self._tasks: dict[str, _Task] = {}
        self._turns = asyncio.Semaphore(_TASKS_AT_ONCE)
        self._tidy_at = 0.0

    def of(self, tenant: Tenant) -> list[Summary]:
        return [each for each in self._parked.values() if each.owner == tenant.name and each.id not in self._leases]

    def is_working_on(self, id: str) -> bool:
        return id in self._tasks

    async def wait_until_idle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    def why_unsaved(self, lease: Lease) -> str | None:
        """The reason why the last attempt to save this session failed, if there was one."""
        return self._failures[lease].reason if lease in self._failures else None

    def park(self, lease: Lease) -> None:
        """Starts to save a session whose lease has run out, unless a failed attempt is too recent."""
        if lease not in self._failures or time.monotonic() >= self._failures[lease].retry_at:
            self._start(lease.id, self._save(lease, is_stopping=False))

    def save_for_stop(self, lease: Lease) -> None:
        """Starts to save an idle, sealed session. No quota applies, since the session cannot stay open instead."""
        self._start(lease.id, self._save(lease, is_stopping=True))

    def give_up(self, lease: Lease, why: TensorwireError) -> bool:
        """Ends a session that cannot be saved. Returns whether it survives anyway, in the file it was restored from."""
        copy = self._copies.get(lease.id)
        survives = copy is not None and not copy.is_stale
        if survives:
            self._copies.pop(lease.id).file.unlock()
        else:
            self._start(lease.id, self._record_loss(lease.id, why.detail))
        self._leases.end(lease, why)
        return survives

    async def restore(self, id: str, tenant: Tenant) -> None:
        """Opens the session again, if it is parked. Called before each request on a session."""
        await self.delete_stale_copy(id)  # if that failed after the last request, this one must not run
        await self._if_parked(id, partial(self._restore, id, tenant))

    async def delete_stale_copy(self, id: str) -> None:
        """Called before each answer about a session is sent."""
        if (copy := self._copies.get(id)) and copy.is_stale:
            await _result(self._start(id, self._delete_copy(id)))

    async def discard(self, id: str, tenant: Tenant) -> bool:
        """Closes a parked session without restoring it. Returns False if it was not parked."""
        return await self._if_parked(id, partial(self._discard, id, tenant)) and self._leases.has_ended(id)

    async def tend(self) -> None:
        """Deletes the sessions that have been parked for `park_seconds`, and now and then tidies the directory."""
        for id, summary in list(self._parked.items()):
            if time.time() - summary.saved_at > self._settings.park_seconds and id not in self._tasks:
                self._start(id, self._expire(id))
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_SECONDS
            await offload(self._directory.tidy)
            for summary in await offload(self._directory.survey):  # some may have been unreadable at the last survey
                if not (summary.id in self._leases or summary.id in self._tasks or self._leases.has_ended(summary.id)):
                    self._parked.setdefault(summary.id, summary)

    async def _if_parked(self, id: str, work: Callable[[], _DiskWork]) -> bool:
        """Waits for the session's tasks, then does the work unless the session is open or has ended."""
        while earlier := self._tasks.get(id):
            await asyncio.shield(earlier)
        if id in self._leases or self._leases.has_ended(id):
            return False
        await _result(self._start(id, work()))
        return True

    def _start(self, id: str, work: _DiskWork) -> _Task:
        earlier = self._tasks.get(id)

        async def run() -> TensorwireError | None:
            try:
                if earlier:
                    await earlier
                async with self._turns:
                    await work
            except TensorwireError as error:
                return error._copy()
            except Exception as error:
                _log.error("the state_dir cannot be used\n%s", for_the_log(error))
                return Unavailable(f"the server cannot use its state_dir: {_reason(error)}")
            finally:
                if self._tasks[id] is asyncio.current_task():
                    del self._tasks[id]
            return None

        self._tasks[id] = asyncio.create_task(run())
        return self._tasks[id]

    async def _save(self, lease: Lease, is_stopping: bool) -> None:
        session = lease.session
        try:
            snapshot = await offload(partial(Snapshot, session))
            size = max(snapshot.size_bytes, _MIN_BYTES)
            if not is_stopping:
                await offload(partial(self._directory.check_space, snapshot.size_bytes))
                self._check_quota(lease.tenant, size)
            contents = len(session.tensors()), list(session.streams()), size
            summary = Summary(lease.id, lease.tenant.name, session.engine.id, lease.ttl_seconds, *contents, time.time())
            self._parked[lease.id] = summary  # now, so that saves beside this one count it against the quota
            await offload(partial(self._directory.save, summary, snapshot))
        except Exception as error:
            self._parked.pop(lease.id, None)
            self._note_failure(lease, reason := _reason(error))
            if not is_stopping:  # a stop tries again, and reports what it loses
                _log.warning("a session of %a could not be saved, and stays open: %s", lease.tenant.name, reason)
            return
        if copy := self._copies.pop(lease.id, None):
            copy.file.unlock()
        self._leases.remove(lease)

    def _check_quota(self, tenant: Tenant, size: int) -> None:
        limit = tenant.grant.max_parked_bytes or self._settings.max_parked_bytes
        if sum(each.size_bytes for each in self._parked.values() if each.owner == tenant.name) + size > limit:
            raise LimitExceeded(f"its token's parked sessions would pass max_parked_bytes, {limit:,}")

    def _note_failure(self, lease: Lease, reason: str) -> None:
        last = self._failures.get(lease)
        pause = min(2 * last.pause_seconds, _LONGEST_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
        self._failures[lease] = _FailedSave(reason, pause, time.monotonic() + pause)

    async def _restore(self, id: str, tenant: Tenant) -> None:
        try:
            if summary := await self._find(id, tenant):
                await self._load(summary, tenant)
        except SessionNotFound:
            self._parked.pop(id, None)
            raise

    async def _load(self, summary: Summary, tenant: Tenant) -> None:
        try:
            with self._leases.reserving(tenant):
                engine = await self._engine(summary.engine)
                session = Session(engine, tenant.budget(engine))
                try:
                    file = await offload(partial(self._directory.load, summary.id, session))
                except BaseException:
                    session.close()
                    raise
        except SessionNotFound:
            raise
        except TensorwireError as error:  # clients retry both of these kinds, and so keep their queued work
            kind = Busy if isinstance(error, OutOfMemory | LimitExceeded | Busy) else Unavailable
            raise kind(f"the session is safe on disk, but cannot come back yet: {error.detail}") from None
        self._parked.pop(summary.id, None)
        self._copies[summary.id] = _SavedCopy(file, session, _fingerprint(session))
        self._leases.add_restored(Lease(summary.id, session, tenant, summary.ttl_seconds))

    async def _delete_copy(self, id: str) -> None:
        if copy := self._copies.get(id):  # an earlier task may have deleted it, or saved the session over it
            await offload(copy.file.delete)
            del self._copies[id]

    async def _discard(self, id: str, tenant: Tenant) -> None:
        if await self._find(id, tenant):
            await offload(partial(self._directory.delete, id))
            self._parked.pop(id, None)
            self._leases.note_end(id)

    async def _find(self, id: str, tenant: Tenant) -> Summary | None:
        if summary := await offload(partial(self._directory.find, id)):
            check_owner(summary.owner, tenant)
        return summary

    async def _expire(self, id: str) -> None:
        expired = self._parked.pop(id)
        if await offload(partial(self._directory.find, id)) == expired:  # else another server has used it since
            await offload(partial(self._directory.delete, id))
            seconds = self._settings.park_seconds
            why = f"the session was parked, and then unused for the server's park_seconds, {seconds:g}"
            self._leases.note_end(id, SessionNotFound(why))
            await self._record_loss(id, why)

    async def _record_loss(self, id: str, why: str) -> None:
        await self._delete_copy(id)
        await offload(partial(self._directory.note_end, id, why))


def _fingerprint(session: Session) -> object:
    """Equal while the session holds the same things. Each write to a tensor gives it a new serial.

    Sequence numbers are left out: a request that changed nothing else can safely run again after a crash.
    """
    serials = {name: tensor.serial for name, tensor in session.values().items()}
    failures = {name: stream.has_failure for name, stream in session.streams().items()}
    return serials, failures, set(session.pinned()), session.calls()


async def _result(task: _Task) -> None:
    """A request that is cancelled while it waits does not cancel the task."""
    if error := await asyncio.shield(task):
        raise error._copy()


def _reason(error: Exception) -> str:
    if isinstance(error, TensorwireError):
        return error.detail
    return (isinstance(error, OSError) and error.strerror) or type(error).__name__
