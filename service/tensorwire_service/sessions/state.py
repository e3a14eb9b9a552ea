"""The state directory, which has a file for each saved session. Every method blocks on the disk.

A session's file is a zip archive, whose checksums reveal damage. `summary.json` has the format's version and the
session's owner; `session.json` and `values` are its snapshot. The file's name is a hash of the session's id, so a log
may show it.
"""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZipFile

from tensorwire_engine.core.errors import SessionNotFound, TensorwireError, Unavailable
from tensorwire_engine.core.file_lock import try_lock
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.snapshot import Snapshot, restore

_log = logging.getLogger("tensorwire")

_VERSION = 1
_MEMBERS = ("summary.json", "session.json", "values")
SAVED, _ENDED, _DAMAGED, _UNFINISHED = ".session", ".ended", ".damaged", ".unfinished"
_UNFINISHED_SECONDS = 600  # a younger file may be one that another server is writing
_ABSENT = (FileNotFoundError, NotADirectoryError)
_A_DAY = 24 * 3600
_SPARE_BYTES, _SPARE_SHARE = 2**30, 20


class Summary(NamedTuple):
    """What the server knows of a saved session without restoring it."""

    id: str
    owner: str
    engine: str
    ttl_seconds: float
    tensors: int
    streams: list[str]
    size_bytes: int
    saved_at: float


class LockedFile:
    """A session's file, locked so that no other server on the directory restores or deletes it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as unless_locked:
            self._file = unless_locked.enter_context(path.open("r+b"))
            # The second test fails if the lock's last holder has replaced the file since it was opened here.
            if not (try_lock(self._file) and os.path.samestat(os.fstat(self._file.fileno()), path.stat())):
                raise Unavailable("another server on the same state_dir has the session open")
            if sys.platform != "win32":  # Windows cannot replace or delete an open file
                unless_locked.pop_all()

    def unlock(self) -> None:
        self._file.close()

    def delete(self) -> None:
        """Once this returns, no restart can restore the file."""
        try:
            self._path.unlink()
        except OSError:  # the directory was moved or made read-only, but an open file can still be emptied
            if self._file.closed:
                raise
            self._file.truncate(0)
            os.fsync(self._file.fileno())
        else:
            _sync(self._path.parent)
        self.unlock()


class StateDirectory:
    def __init__(self, path: Path, park_seconds: float) -> None:
        self.path = path
        self._park_seconds = park_seconds

    def check_writable(self) -> None:
        try:
            self._create()
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise Unavailable(f"cannot write to the state_dir {self.path}: {error.strerror}") from None

    def check_space(self, size: int) -> None:
        """Raises unless `size` more bytes leave the disk's other users 1 GiB, or 5% of a small disk."""
        self._create()
        disk = shutil.disk_usage(self.path)
        # Some file systems report no size.
        if disk.total and disk.free - size < min(_SPARE_BYTES, disk.total // _SPARE_SHARE):
            raise Unavailable("the disk of the state_dir is nearly full")

    def survey(self) -> list[Summary]:
        """Lists the saved sessions. A file that cannot be read is logged and left out."""
        found = []
        for file in self._files(SAVED):
            with suppress(TensorwireError, *_ABSENT), _reading(file) as archive:
                found.append(_summary(archive, file))
        return found

    def find(self, id: str) -> Summary | None:
        """Returns None for an unknown session, and raises where the directory records why the session is gone."""
        file = self._file(id)
        with suppress(*_ABSENT), _reading(file) as archive:
            return _summary(archive, file)
        if file.with_suffix(_DAMAGED).exists():
            raise _damaged(file)
        if file.with_suffix(_ENDED).exists():
            raise SessionNotFound(file.with_suffix(_ENDED).read_text())
        return None

    def save(self, summary: Summary, snapshot: Snapshot) -> None:
        with self._writing(self._file(summary.id)) as file, ZipFile(file, "w") as archive:
            archive.writestr("summary.json", json.dumps({"version": _VERSION, **summary._asdict()}))
            archive.writestr("session.json", json.dumps(snapshot.fields))
            with archive.open("values", "w", force_zip64=True) as values:
                values.writelines(snapshot.pieces())

    def load(self, id: str, session: Session) -> LockedFile:
        """Fills a new session from its file, which stays on disk for the caller to unlock or delete."""
        locked = LockedFile(self._file(id))
        try:
            with _reading(self._file(id)) as archive, archive.open("values") as values:
                restore(session, json.loads(archive.read("session.json")), values)
                if values.read(1):
                    raise ValueError("the file has more values than tensors")
        except BaseException:
            locked.unlock()
            raise
        return locked

    def delete(self, id: str) -> None:
        LockedFile(self._file(id)).delete()

    def note_end(self, id: str, why: str) -> None:
        """Records why a session is gone, so that its client can be told after a restart too."""
        with suppress(OSError), self._writing(self._file(id).with_suffix(_ENDED)) as file:
            file.write(why.encode())

    def tidy(self) -> None:
        """Deletes old notes, old damaged files, and partial files that a crash left."""
        for suffix in (_ENDED, _DAMAGED):
            self.delete_older(suffix, max(self._park_seconds, _A_DAY))
        self.delete_older(_UNFINISHED, _UNFINISHED_SECONDS)

    def delete_older(self, suffix: str, seconds: float) -> None:
        for file in self._files(suffix):
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > seconds:
                    file.unlink()

    def _create(self) -> None:
        """Makes each missing level private, which `mkdir(parents=True)` does only for the last."""
        for level in (*reversed(self.path.parents), self.path):
            if not level.exists():
                level.mkdir(0o700, exist_ok=True)

    def _file(self, id: str) -> Path:
        return self.path / _file_name(id)

    def _files(self, suffix: str) -> list[Path]:
        with suppress(OSError):
            return list(self.path.glob(f"*{suffix}"))
        return []

    @contextmanager
    def _writing(self, target: Path) -> Iterator[IO[bytes]]:
        """The file appears whole or not at all, and only the server's user can read it."""
        self._create()
        descriptor, name = tempfile.mkstemp(_UNFINISHED, dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            os.replace(name, target)
        finally:
            Path(name).unlink(missing_ok=True)
        _sync(self.path)


@contextmanager
def _reading(file: Path) -> Iterator[ZipFile]:
    """Sets a damaged file aside. Any other failure leaves it in place, and raises an error that clients retry."""
    try:
        with file.open("rb") as opened, ZipFile(opened) as archive:
            yield archive
    except (TensorwireError, MemoryError, *_ABSENT):
        raise
    except Exception as error:
        if (fault := _disk_fault(error)) or not _is_damaged(file):
            reason = fault.strerror if fault else type(error).__name__
            _log.error("%s cannot be read for now: %s", file, reason)
            raise Unavailable(f"the server cannot read the saved session for now: {reason}") from None
        file.replace(file.with_suffix(_DAMAGED))
        file.with_suffix(_DAMAGED).touch()  # `tidy` counts from here
        _log.error("%s is damaged (%s), and was kept", file.with_suffix(_DAMAGED), type(error).__name__)
        raise _damaged(file) from None


def _is_damaged(file: Path) -> bool:
    """Reads the file again. It is damaged only if the disk delivers it and the archive's own checks fail."""
    try:
        with file.open("rb") as opened, ZipFile(opened) as archive:
            return archive.testzip() is not None or not set(_MEMBERS) <= set(archive.namelist())
    except Exception as error:  # a flipped bit in the archive's own fields can raise nearly anything
        return not (_disk_fault(error) or isinstance(error, MemoryError))


def _disk_fault(error: BaseException | None) -> OSError | None:
    """The system call that failed, which `zipfile` may have wrapped. EINVAL is a seek to a damaged offset."""
    while error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            return error
        error = error.__context__
    return None


def _sync(directory: Path) -> None:
    """Syncs a directory. A failure is only logged, since the rename or deletion has happened and the caller must
    go on.
    """
    if os.name != "posix":
        return
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        _log.warning("%s cannot be synced (%s): a power cut may undo its last change", directory, error.strerror)


def _file_name(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()[:24] + SAVED


def _summary(archive: ZipFile, file: Path) -> Summary:
    fields = json.loads(archive.read("summary.json"))
    if (version := fields.pop("version")) > _VERSION:
        _log.error("%s has the format %d of a later release, and was kept", file, version)
        raise SessionNotFound(f"a later release saved the session, in format {version}; this one reads {_VERSION}")
    summary = Summary(**fields)
    if _file_name(summary.id) != file.name:  # someone's copy of a file must not be restored beside the original
        _log.error("%s is not under its own name, and was left alone", file)
        raise SessionNotFound("the session's file in the server's state_dir holds another session")
    return summary


def _damaged(file: Path) -> SessionNotFound:
    return SessionNotFound(
        f"the session was saved, but its file is damaged: the server kept it as {file.stem}{_DAMAGED}"
    )
