"""Validates a request's inputs, allocates their tensors and fills them from the body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tensorwire_engine.core.cached import cached_property
from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments, OutOfMemory
from tensorwire_engine.core.memory import MemoryDesc, complete
from tensorwire_engine.core.packing import pack
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.transfers import Upload
from tensorwire_engine.wire.json_values import from_data
from tensorwire_engine.wire.request import Input

from ..threads import QUICK_BYTES, offload, result_of
from .body import Body


@dataclass(frozen=True)
class Source:
    """An input that has been validated but not yet allocated."""

    label: str
    desc: MemoryDesc
    values: Array | None
    """None if its bytes follow the JSON in the body."""

    @cached_property
    def text(self) -> str:
        return f"{self.label}, {self.desc}"


def source_of(entry: Input, label: str, bytes_follow: bool) -> Source:
    try:
        if entry.data is None:
            if not bytes_follow and 0 not in (entry.dims or ()):
                raise InvalidArguments("data is required, unless the bytes follow the JSON in the binary form")
            return Source(label, complete(entry), None)
        dtype = entry.dtype or DType.F32
        if entry.dims is not None:
            complete(entry)  # refuses dims that no array could have
        values = from_data(entry.data, entry.dims, dtype)
        return Source(label, MemoryDesc(values.shape, dtype, entry.format, entry.strides), values)
    except InvalidArguments as error:
        raise InvalidArguments(f"{label}: {error.detail}") from None


async def receive(body: Body, session: Session, sources: Sequence[Source]) -> list[Upload]:
    """Reads the rest of the body. Every size is checked before anything is allocated."""
    for source in sources:
        session.engine.check_size(source.desc)
    awaited = [source for source in sources if source.values is None]
    what = awaited[0].text if len(awaited) == 1 else f"{len(awaited)} inputs without data"
    body.expect(sum(source.desc.size_bytes for source in awaited), what)

    uploads = [await allocate(session, source.desc) for source in sources]
    for source, upload in zip(sources, uploads, strict=True):
        if source.values is None:
            await body.fill(upload, source.label)
        else:
            await offload(partial(_fill, upload, source.values), unless=source.desc.size_bytes <= QUICK_BYTES)
    await body.end(f"the bytes for {what}")
    return uploads


async def allocate(session: Session, desc: MemoryDesc) -> Upload:
    """If memory is short, waits for the session's running requests, which may free some, and tries again."""
    while running := session.any_running():
        try:
            return session.upload(desc)
        except OutOfMemory:
            await result_of(running)
    return session.upload(desc)


def _fill(upload: Upload, values: Array) -> None:
    upload.fill(pack(values, upload.tensor.desc))
