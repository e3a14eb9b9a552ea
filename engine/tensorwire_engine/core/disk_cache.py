"""A bounded cache of compiled code on disk, which any number of processes may share."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 256 * 2**20
_DIGEST_BYTES = 32
_SMALLEST_FILE = 4096  # a file takes at least one block


class DiskCache:
    """Files by name, in one folder. Above `max_bytes`, the least recently used are deleted.

    It takes no lock, and it never raises: a missing, damaged or unwritable cache only costs a compile. Each file starts
    with the SHA-256 of its name and contents, so code that was cut short or altered is never run.
    """

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._bytes_until_trim = 0

    def read(self, name: str) -> bytes | None:
        path = self._folder / name
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest != _digest(name, contents):
            return None
        with suppress(OSError):
            path.touch()
        return contents

    def write(self, name: str, contents: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            handle, temporary = tempfile.mkstemp(dir=self._folder)
            try:
                with open(handle, "wb") as file:
                    file.write(_digest(name, contents) + contents)
                os.replace(temporary, self._folder / name)
            except OSError:
                os.unlink(temporary)
        self._bytes_until_trim -= max(len(contents), _SMALLEST_FILE)
        if self._bytes_until_trim < 0:
            self._bytes_until_trim = self._max_bytes // 16
            with suppress(OSError):
                self._trim(self._max_bytes - self._bytes_until_trim)

    def _trim(self, room: int) -> None:
        """Keeps the most recently used files that fit in `room`. Another process may be deleting them too."""
        files = []
        for path in self._folder.iterdir():
            with suppress(OSError):
                status = path.lstat()
                files.append((status.st_mtime_ns, max(status.st_size, _SMALLEST_FILE), path))
        for _, size, path in sorted(files, reverse=True):
            if (room := room - size) < 0:
                with suppress(OSError):
                    path.unlink()


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + contents).digest()
