"""Files on the client's disk: reading a safetensors file, and replacing a file atomically."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from tensorwire_engine.core.errors import MalformedRequest, brief
from tensorwire_engine.wire.checksums import checksum_mismatch, crc32
from tensorwire_engine.wire.safetensors import LENGTH_BYTES, Header, header_length

from .chunks import PIECE_BYTES


def read_header(file: BinaryIO) -> Header:
    """Reads the header and checks it against the file's size. Leaves the file at the start of the values."""
    length = header_length(file.read(LENGTH_BYTES))
    data_bytes = os.fstat(file.fileno()).st_size - LENGTH_BYTES - length
    if data_bytes < 0:
        raise MalformedRequest("the safetensors file is cut short in its header")
    header = Header.parse(file.read(length))
    if data_bytes != header.data_bytes:
        fault = "is cut short" if data_bytes < header.data_bytes else "goes on after its last tensor"
        raise MalformedRequest(f"the file {fault}: it has {data_bytes:,} bytes of values, not {header.data_bytes:,}")
    return header


def verify_values(file: BinaryIO, header: Header) -> None:
    """Reads the values that follow the header, and compares them with its checksums, if it has any."""
    if header.checksums is not None:
        for entry in header.entries:
            if crc32(read_pieces(file, entry.end - entry.start)) != header.checksums[entry.name]:
                raise checksum_mismatch(f"tensor {brief(entry.name)}")


def read_pieces(file: BinaryIO, count: int) -> Iterator[bytes]:
    """The file's next `count` bytes."""
    for offset in range(0, count, PIECE_BYTES):
        size = min(PIECE_BYTES, count - offset)
        if len(piece := file.read(size)) < size:
            raise MalformedRequest("the file was cut short while it was being read")
        yield piece


class AtomicFile:
    """A temporary file that replaces `path` atomically.

    Write to `file`, then call `sync` and `commit`. Leaving the `with` block before `commit` deletes the temporary file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._target = Path(path).resolve()  # so that a symbolic link is followed, and not replaced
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
