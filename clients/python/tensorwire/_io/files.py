"""Files on the client's disk: the start of a safetensors file, and a file that is replaced whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from tensorwire_engine.core.errors import MalformedRequest
from tensorwire_engine.wire.safetensors import LENGTH_BYTES, Header, header_length


def read_header(file: BinaryIO) -> Header:
    """Checks it against the size of the file, which is left at its first value."""
    length = header_length(file.read(LENGTH_BYTES))
    data_bytes = os.fstat(file.fileno()).st_size - LENGTH_BYTES - length
    if data_bytes < 0:
        raise MalformedRequest("the safetensors file is cut short in its header")
    header = Header.parse(file.read(length))
    if data_bytes != header.data_bytes:
        fault = "is cut short" if data_bytes < header.data_bytes else "goes on after its last tensor"
        raise MalformedRequest(f"the file {fault}: it has {data_bytes:,} bytes of values, not {header.data_bytes:,}")
    return header


class Draft:
    """Write `file`, `sync` it, and `commit` it to take the place of `path`. Otherwise `with` leaves no trace of it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._target = Path(path).resolve()  # a link stays a link
        if self._target.exists() and not self._target.is_file():
            raise OSError(errno.EISDIR if self._target.is_dir() else errno.EINVAL, "Not a file", os.fspath(path))
        self._path = self._target.with_name(f".tensorwire-{secrets.token_hex(8)}")
        try:
            self.file = self._path.open("x+b")
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        with suppress(OSError):  # there is no such file yet, or its file system has no modes
            shutil.copymode(self._target, self._path)

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()

    def commit(self) -> None:
        self._path.replace(self._target)
        with suppress(OSError):  # not every system can sync a folder, and the file is in its place already
            folder = os.open(self._target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # closing tries once more to write what a full disk refused
            self.file.close()
        self._path.unlink(missing_ok=True)
