"""Keeps a local tensor and its replicas on servers coherent.

Each local tensor has one `Mirror`, and one `Replica` in each session that uses it. A mirror is in one of two states:

- Checked in: the tensor and its aliases are watched. If a program has written a replica, the local values are stale.
- Checked out: local code has used the tensor, which first downloaded any newer values. The tensor is ordinary again.

Every call to a server begins with `check_in`, which hashes the checked-out tensors to see which were written. A loop
that uses no local tensor therefore checks nothing out, hashes nothing and transfers nothing.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import TensorwireError

from .._core.scope import AnyTensor
from .._io.arrays import as_array
from .._session.session import Session
from ._aliases import Layout, Span, find_aliases
from ._dtypes import stored_as, to_torch
from ._progress import progress
from ._stale import block_reads
from ._watching import access, observers_of, paused, plain_torch, unwatch, watch

LOCK = threading.RLock()
"""Held while mirrors change state, and so from a call's `check_in` until its program is queued."""

_FETCHED_AT_ONCE = 64
_QUIET_BYTES = 2**22
"""A smaller transfer shows no progress, whose display would take longer than the transfer."""
_UNREACHABLE = (
    "This tensor's newest values are on the server, and downloading them failed. If they are lost, the model's "
    "load_state_dict can still overwrite them."
)

_MIRRORS: WeakSet[Mirror] = WeakSet()
_BY_TENSOR: WeakValueDictionary[int, Mirror] = WeakValueDictionary()
_CHECKED_OUT: WeakSet[Mirror] = WeakSet()
SHOWS_PROGRESS: WeakKeyDictionary[Session, bool] = WeakKeyDictionary()
"""Of each attached session."""


class Clock:
    """Advances whenever any mirror changes, so that one comparison tells a caller that it has nothing to do."""

    now = 0


class Mirror:
    """The state of one local tensor. It outlives the tensor while an alias or a replica needs it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self.layout = Layout.of(tensor)
        self.revision = 0
        """Counts the writes, local and remote."""
        self.copies: WeakSet[Copy] = WeakSet()
        self.newest: AnyTensor | None = None
        """The server's tensor, while the local values are stale."""
        self.followers: frozenset[str] = frozenset()
        """The ids of the other sessions in which the last program wrote the same values as in that one."""
        self.writer: Callable[[], WriteSet | None] = lambda: None
        self._digest: bytes | None = None
        """Of the local values at this revision, if it has been computed."""
        self._watched: list[weakref.ref[torch.Tensor]] = []
        self._unblock: Callable[[], None] | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Mirror:
        mirror = _BY_TENSOR.get(id(tensor))
        if mirror is None or mirror.tensor() is not tensor:
            access([tensor])  # it may be an alias of a stale tensor
            mirror = _BY_TENSOR[id(tensor)] = cls(tensor)
            _MIRRORS.add(mirror)
        return mirror

    def values(self) -> torch.Tensor:
        """An unwatched view of the local values, which must not be stale."""
        storage, dtype, offset, shape, strides, _ = self.layout
        return torch.empty(0, dtype=dtype, device=storage.untyped.device).set_(storage.untyped, offset, shape, strides)

    def on_access(self, tensors: Sequence[torch.Tensor]) -> None:
        with LOCK:
            try:
                _check_out({mirror: None for tensor in tensors for mirror in observers_of(tensor)})
            except TensorwireError as error:
                error.add_note(_UNREACHABLE)
                raise

    def on_copy(self, target: torch.Tensor, copy: Callable[[], Any]) -> None:
        with LOCK:
            if target is not self.tensor() or len(observers_of(target)) != 1:
                access([target])
                copy()
                return
            with paused([target]), self._unguarded():
                copy()
            self._set_newest(None)
            self._digest = None
            self._unwatch()

    def on_requires_grad(self) -> None:
        Clock.now += 1

    def store(self, array: Array) -> None:
        """Takes the downloaded values of `newest`."""
        with plain_torch():
            with self._unguarded():
                self.values().copy_(to_torch(array, self.layout.dtype))
            if (tensor := self.tensor()) is not None:
                torch.autograd.graph.increment_version(tensor)
        self._set_newest(None)
        self._digest = None

    def _hashed(self) -> bytes:
        with plain_torch():
            dense = self.values().cpu().contiguous().reshape(-1)
            return hashlib.sha256(as_array(dense.view(torch.uint8)).data).digest() if dense.numel() else b""

    def _notice_local_writes(self) -> None:
        """By hash, since a write through `.data` or NumPy leaves PyTorch's version counter alone."""
        before = self.layout, self._digest
        if (tensor := self.tensor()) is not None:
            self.layout = Layout.of(tensor)
        self._digest = None if self._digest is None else self._hashed()
        if self._digest is None or (self.layout, self._digest) != before:
            self.revision += 1

    def _watch(self, aliases: Iterable[tuple[torch.Tensor, Span]]) -> None:
        storage, own = self.layout.storage, self.tensor()
        tensors = [tensor for tensor, span in aliases if tensor is own or span.overlaps(self.layout.span)]
        if any(map(storage.is_under_array, tensors)):  # it stays checked out, and so is hashed before every call
            self._digest = self._digest or self._hashed()
            return
        for tensor in tensors:
            watch(tensor, self)
        self._watched = list(map(weakref.ref, tensors))
        _CHECKED_OUT.discard(self)

    def _watched_tensors(self) -> list[torch.Tensor]:
        return [tensor for reference in self._watched if (tensor := reference()) is not None]

    def _unwatch(self) -> None:
        for tensor in self._watched_tensors():
            unwatch(tensor, self)
        self._watched = []
        _CHECKED_OUT.add(self)

    def _set_newest(self, newest: AnyTensor | None) -> None:
        self.newest = newest
        self._guard(newest is not None)
        Clock.now += 1

    def _guard(self, is_stale: bool) -> None:
        """Blocks or unblocks the reads that no watch sees."""
        if is_stale and not self._unblock:
            with plain_torch():
                self._unblock = block_reads(self.layout.storage.untyped, self.layout.span, self._watched_tensors())
        elif self._unblock and not is_stale:
            with plain_torch():
                self._unblock()
            self._unblock = None

    @contextmanager
    def _unguarded(self) -> Iterator[None]:
        try:
            self._guard(False)
            yield
        finally:
            self._guard(self.newest is not None)


class Copy:
    """Something in a session that was made from one revision of a local tensor, such as a folded constant.

    The tensor is watched for as long as it has a copy.
    """

    def __init__(self, mirror: Mirror, session: Session) -> None:
        self.mirror, self.session = mirror, session
        self.revision = -1
        mirror.copies.add(self)
        if not mirror._watched:
            _CHECKED_OUT.add(mirror)

    @property
    def is_current(self) -> bool:
        return self.revision == self.mirror.revision


class Copies:
    """Several copies, with a check that costs one comparison while no mirror changes."""

    def __init__(self, copies: list[Copy]) -> None:
        self.copies = copies
        self._checked_at = -1

    def are_current(self) -> bool:
        if self._checked_at != Clock.now and all(own.is_current for own in self.copies):
            self._checked_at = Clock.now
        return self._checked_at == Clock.now


class Replica(Copy):
    """A local tensor's counterpart in one session. All models and optimizers of that session share it."""

    def __init__(self, mirror: Mirror, session: Session, dtype: DType | None, format: str | None) -> None:
        super().__init__(mirror, session)
        self.remote: AnyTensor
        """Exists after the first `upload`. Later ones keep it, unless the shape or the dtype has changed."""
        self._dtype, self._format = dtype, format
        if mirror.newest is not None and mirror.newest._session is session:  # left by a trainer that is gone
            self.assume(mirror.newest)

    @classmethod
    def of(
        cls, tensor: torch.Tensor, session: Session, dtype: DType | None = None, format: str | None = None
    ) -> Replica:
        """Transfers nothing. `dtype` and `format` are how the server is to store it, if it is new there."""
        mirror = Mirror.of(tensor)
        existing = (own for own in mirror.copies if isinstance(own, Replica) and own.session is session)
        return next(existing, None) or cls(mirror, session, dtype, format)

    def assume(self, remote: AnyTensor) -> None:
        """Takes a tensor of the server as the current values, in place of an upload."""
        self.remote, self.revision = remote, self.mirror.revision

    def _send(self) -> None:
        with plain_torch():
            array = as_array(self.mirror.values())
        dtype, queue = self._dtype or stored_as(self.mirror.layout.dtype), self.session._queue
        if hasattr(self, "remote") and (self.remote.shape, self.remote.dtype) == (array.shape, dtype):
            queue.driver.run(queue.send_full_batches())
            queue.driver.run(queue.upload(queue.default_stream, self.remote._slot, self.remote.desc, array))
        else:
            format = self._format if not hasattr(self, "remote") or self.remote.ndim == array.ndim else None
            self.remote = self.session.upload(array, dtype=dtype, format=format)


class WriteSet:
    """The replicas that one program writes. In a group, the sessions with the ids `followers` write theirs alike."""

    def __init__(self, replicas: Iterable[Replica], followers: frozenset[str] = frozenset()) -> None:
        self._followers = followers
        self._replicas = list(dict.fromkeys(replicas))
        self._marked_at = -1
        self._read_bytes = 0
        """How much local code has downloaded since the program last ran."""

    def mark(self) -> None:
        """Notes that the program has been queued. In a steady loop the tensors are stale already, and this is O(1)."""
        self._read_bytes = 0
        if self._marked_at == Clock.now:
            return
        unwatchable: dict[Mirror, None] = {}
        for replica in self._replicas:
            mirror = replica.mirror
            mirror.writer = weakref.ref(self)
            if mirror.newest is not replica.remote or mirror.followers != self._followers:
                mirror.revision = replica.revision = mirror.revision + 1
                mirror.followers = self._followers
                for copy in mirror.copies if self._followers else ():
                    if isinstance(copy, Replica) and copy.session.id in self._followers:
                        copy.revision = mirror.revision
                mirror._set_newest(replica.remote)
                sharing = observers_of(mirror.tensor())
                if len(sharing) > 1 or mirror in _CHECKED_OUT:  # under an array, or in another mirror's memory
                    mirror._guard(False)
                    unwatchable |= dict.fromkeys([mirror, *sharing])
        self._marked_at = Clock.now
        _check_out(unwatchable)

    def read_ahead(self, wanted: Mirror) -> list[Mirror]:
        """The stale mirrors after `wanted`, up to as many bytes as were read before it.

        So reading one weight downloads that one alone, and reading them all takes few round trips.
        """
        room, ahead = self._read_bytes, []
        if room:
            mirrors = [replica.mirror for replica in self._replicas]
            for mirror in mirrors[mirrors.index(wanted) + 1 :]:
                if mirror.newest is not None and mirror.writer() is self and _size(mirror) <= room:
                    room -= _size(mirror)
                    ahead.append(mirror)
        self._read_bytes += sum(map(_size, [wanted, *ahead]))
        return ahead


def check_in() -> None:
    """Finds out which checked-out tensors were written, and watches them and their aliases again."""
    if not _CHECKED_OUT:
        return
    Clock.now += 1
    download(_CHECKED_OUT)  # only if an earlier download failed
    mirrors = [mirror for mirror in _CHECKED_OUT if mirror.copies]
    for mirror in set(_CHECKED_OUT).difference(mirrors):
        mirror._digest = None
        _CHECKED_OUT.discard(mirror)
    with plain_torch():
        for mirror in mirrors:
            mirror._notice_local_writes()
        storages = {mirror.layout.storage for mirror in mirrors}
        find_aliases(storages)
        aliases = {storage: [(own, Span.of(own)) for own in storage.tensors()] for storage in storages}
        for mirror in mirrors:
            mirror._watch(aliases[mirror.layout.storage])


def upload(session: Session, replicas: Iterable[Replica]) -> None:
    """Brings checked-in replicas up to date. Values that are newer in another session pass through this process."""
    if not (outdated := [replica for replica in dict.fromkeys(replicas) if not replica.is_current]):
        return
    download(replica.mirror for replica in outdated)
    with _progress("uploading weights", session, [replica.mirror for replica in outdated]) as advance:
        for replica in outdated:
            replica._send()
            advance(_size(replica.mirror))
        wait_for(session)
    for replica in outdated:
        replica.revision = replica.mirror.revision


def wait_for(session: Session) -> None:
    """`session.wait`, except that the failure of an earlier step stays for the trainer to raise."""
    queue = session._queue
    queue.driver.run(queue.wait([queue.default_stream]))


def download(mirrors: Iterable[Mirror]) -> None:
    """Updates the local values of those that are stale."""
    by_session: dict[Any, dict[Mirror, AnyTensor]] = {}
    for mirror in mirrors:
        if mirror.newest is not None:
            by_session.setdefault(mirror.newest._session, {})[mirror] = mirror.newest
    for session, newest in by_session.items():
        stale = list(newest)
        with _progress("downloading weights", session, stale) as advance:
            for start in range(0, len(stale), _FETCHED_AT_ONCE):
                some = stale[start : start + _FETCHED_AT_ONCE]
                for mirror, array in zip(some, session.fetch(*map(newest.__getitem__, some)), strict=True):
                    mirror.store(array)
                    advance(_size(mirror))


def _check_out(mirrors: Collection[Mirror]) -> None:
    stale = [mirror for mirror in mirrors if mirror.newest is not None]
    for mirror in mirrors:  # before the download, which may write into memory that these share
        if mirror.newest is None and mirror._digest is None and any(own.is_current for own in mirror.copies):
            mirror._digest = mirror._hashed()
    if len(stale) == 1 and (writer := stale[0].writer()):
        download([*stale, *writer.read_ahead(stale[0])])
    download(stale)
    for mirror in stale:
        mirror._digest = mirror._hashed() if mirror.copies else None
    for mirror in mirrors:
        mirror._unwatch()


def is_stale(tensor: torch.Tensor) -> bool:
    return any(mirror.newest is not None for mirror in observers_of(tensor))


@contextmanager
def unwatched() -> Iterator[None]:
    """For `torch.export`, which needs ordinary tensors but none of their values."""
    mirrors = list(_MIRRORS)
    try:
        for mirror in mirrors:
            mirror._guard(False)
        with paused(tensor for mirror in mirrors for tensor in mirror._watched_tensors()):
            yield
    finally:
        for mirror in mirrors:
            if mirror.newest is not None:
                mirror._guard(True)


def forget(session: Session) -> None:
    """Drops the session's copies. A tensor that has no other becomes ordinary again."""
    for mirror in list(_MIRRORS):
        mirror.copies -= {copy for copy in mirror.copies if copy.session is session}
        if not mirror.copies and mirror.newest is None:
            mirror._unwatch()
    check_in()


def newer_in(session: Session) -> list[Mirror]:
    return [mirror for mirror in _MIRRORS if mirror.newest is not None and mirror.newest._session is session]


def _size(mirror: Mirror) -> int:
    return mirror.layout.span.stop - mirror.layout.span.start


def _progress(what: str, session: Session, mirrors: Iterable[Mirror]) -> AbstractContextManager[Callable[[int], None]]:
    total = sum(map(_size, mirrors))
    return progress(what, SHOWS_PROGRESS[session] and total >= _QUIET_BYTES, total)
