"""Replaces tensors in a session that has no room for their old and new values together.

The new values wait in a temporary file until all have arrived, so a damaged or interrupted upload changes nothing.
"""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import IO
from weakref import WeakSet

import numpy as np

from tensorwire_engine.core.errors import Busy, OutOfMemory
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.core.packing import pack
from tensorwire_engine.runtime.pool import block_size
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.transfers import Upload

_PIECE_BYTES = 2**20
_staging: WeakSet[Session] = WeakSet()


@contextmanager
def staging_file(session: Session) -> Iterator[IO[bytes]]:
    """An unnamed temporary file. A session has one at a time, so its memory limit bounds the disk that it uses."""
    if session in _staging:
        raise Busy("this session is loading another checkpoint")
    _staging.add(session)
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        fault = "the session has no room for the old and the new values together, and the server's temporary folder"
        raise OutOfMemory(f"{fault} cannot take the new ones: {error.strerror}. Free tensors, or set TMPDIR") from None
    finally:
        _staging.remove(session)


def check_room_to_replace(session: Session, descs: Mapping[str, MemoryDesc]) -> None:
    """Raises `OutOfMemory` unless these tensors fit once those of the same names are freed. The session is idle."""
    growth = sum(block_size(desc.size_bytes) for desc in descs.values()) - _freeable_bytes(session, descs)
    session.check_room(max(growth, 0))


def replace_from(file: IO[bytes], session: Session, descs: Mapping[str, MemoryDesc]) -> list[Upload]:
    """Frees the old tensors, and fills new ones from the row-major values in `file`. Blocks."""
    file.seek(0)
    check_room_to_replace(session, descs)
    for name in descs:
        if name in session:
            session.free(name)
    try:
        uploads = [session.upload(desc) for desc in descs.values()]
    except OutOfMemory as error:
        fault = "the old values were freed to make room, and other work took it: load the checkpoint again"
        raise OutOfMemory(f"{fault}. {error.detail}", limit=error.limit) from None
    for upload, desc in zip(uploads, descs.values(), strict=True):
        row_major = MemoryDesc(desc.dims, desc.dtype)
        if desc != row_major:
            upload.fill(pack(np.frombuffer(file.read(row_major.size_bytes), desc.dtype.numpy).reshape(desc.dims), desc))
            continue
        for start in range(0, desc.size_bytes, _PIECE_BYTES):
            upload.fill(np.frombuffer(file.read(min(_PIECE_BYTES, desc.size_bytes - start)), np.uint8))
    return uploads


def _freeable_bytes(session: Session, names: Collection[str]) -> int:
    """The memory that freeing these tensors would release. It excludes those held by an answer that is kept for a
    retry.
    """
    answers = (answer for stream in session.streams().values() for answer in stream.state().held.values())
    held = {output.tensor for answer in answers if answer.done() for output in answer.result().outputs}
    return sum(tensor.block.size for name, tensor in session.values().items() if name in names and tensor not in held)
