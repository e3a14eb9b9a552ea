"""The state directory: a file for each saved session. Every method blocks.

A file is a zip archive, whose checksums show damage. `summary.json` has the format's version and whose session it is;
`session.json` and `values` are its snapshot. The name is a hash of the id, so a log may show it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZipFile

from tensorwire_engine.core.errors import SessionNotFound, TensorwireError, Unavailable
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.snapshot import Snapshot, restore

_log = logging.getLogger("tensorwire")

_VERSION = 1
_SAVED, _ENDED, _DAMAGED, _UNFINISHED = ".session", ".ended", ".damaged", ".unfinished"
_UNFINISHED_SECONDS = 600  # another replica on this directory may be writing a newer one


class Summary(NamedTuple):
    id: str
    owner: str
    engine: str
    ttl_seconds: float
    tensors: int
    streams: list[str]
    size_bytes: int
    saved_at: float


class StateDirectory:
    def __init__(self, path: Path, park_seconds: float) -> None:
        self._path = path
        self._park_seconds = park_seconds
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()  # now, and not when there are sessions to lose
        except OSError as error:
            raise Unavailable(f"cannot write to the state_dir {path}: {error.strerror}") from None

    def survey(self) -> list[Summary]:
        """The saved sessions. Reports those that cannot be read."""
        found = []
        for file in self._path.glob(f"*{_SAVED}"):
            with suppress(TensorwireError), self._reading(file) as archive:
                found.append(_summary(archive, file))
        return found

    def find(self, id: str) -> Summary | None:
        """Raises where the directory knows why the session is gone."""
        file = self._file(id)
        if file.exists():
            with self._reading(file) as archive:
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

    def load(self, id: str, session: Session) -> None:
        """Fills the session and retires its file, which a later crash must not bring back."""
        with self._reading(self._file(id)) as archive, archive.open("values") as values:
            restore(session, json.loads(archive.read("session.json")), values)
            if values.read(1):
                raise ValueError("the values go on")
        self.retire(id)

    def retire(self, id: str) -> None:
        """Of two servers that share the directory, only one succeeds."""
        self._file(id).unlink()
        self._sync()

    def note_end(self, id: str, why: str) -> None:
        """So that the client can be told after a restart too."""
        with suppress(OSError), self._writing(self._file(id).with_suffix(_ENDED)) as file:
            file.write(why.encode())

    def tidy(self) -> None:
        for suffix, seconds in ((_ENDED, max(self._park_seconds, 24 * 3600)), (_UNFINISHED, _UNFINISHED_SECONDS)):
            for file in self._path.glob(f"*{suffix}"):
                with suppress(OSError):
                    if time.time() - file.stat().st_mtime > seconds:
                        file.unlink()

    def _file(self, id: str) -> Path:
        return self._path / _name(id)

    @contextmanager
    def _writing(self, target: Path) -> Iterator[IO[bytes]]:
        """The file appears whole or not at all, and only its owner can read it."""
        descriptor, name = tempfile.mkstemp(_UNFINISHED, dir=self._path)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            os.replace(name, target)
        finally:
            Path(name).unlink(missing_ok=True)
        self._sync()

    @contextmanager
    def _reading(self, file: Path) -> Iterator[ZipFile]:
        try:
            opened = file.open("rb")
        except OSError as error:
            _log.error("%s cannot be opened: %s", file, error.strerror)
            raise Unavailable(f"the server cannot open the saved session: {error.strerror}") from None
        try:
            with opened, ZipFile(opened) as archive:
                yield archive
        except (TensorwireError, MemoryError):
            raise
        except Exception as error:  # whatever a flipped bit makes of the archive's own fields
            file.replace(file.with_suffix(_DAMAGED))
            _log.error("%s is damaged (%s), and was kept", file.with_suffix(_DAMAGED), type(error).__name__)
            raise _damaged(file) from None

    def _sync(self) -> None:
        """The file has been renamed or deleted by now, so to raise would lose its session."""
        if os.name != "posix":
            return
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            _log.warning("%s cannot be synced (%s): a power cut may undo its last change", self._path, error.strerror)


def _name(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()[:24] + _SAVED


def _summary(archive: ZipFile, file: Path) -> Summary:
    fields = json.loads(archive.read("summary.json"))
    if (version := fields.pop("version")) > _VERSION:
        _log.error("%s has the format %d of a later release, and was kept", file, version)
        raise SessionNotFound(f"a later release saved the session, in format {version}; this one reads {_VERSION}")
    summary = Summary(**fields)
    if _name(summary.id) != file.name:  # a copy must not come back beside its original
        _log.error("%s is not under its own name, and was left alone", file)
        raise SessionNotFound("the session's file in the server's state_dir is another's")
    return summary


def _damaged(file: Path) -> SessionNotFound:
    return SessionNotFound(
        f"the session was saved, but its file is damaged: the server kept it as {file.stem}{_DAMAGED}"
    )
