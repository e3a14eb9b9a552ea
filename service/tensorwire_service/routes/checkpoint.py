"""Saves and loads many tensors as one safetensors file."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, Any

import numpy as np
from fastapi import Query, Response
from pydantic import Field, ValidationError

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import Busy, LimitExceeded, OutOfMemory, TensorNotFound, brief, from_validation
from tensorwire_engine.core.memory import MemoryDesc, Model
from tensorwire_engine.core.packing import unpack
from tensorwire_engine.runtime.pool import block_size
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.runtime.transfers import Download, Piece, Upload
from tensorwire_engine.wire.checksums import checksum_mismatch, crc32
from tensorwire_engine.wire.request import Fetch, Input, Name, Op, Request, check_name
from tensorwire_engine.wire.safetensors import LENGTH_BYTES, Entry, Header, header_length

from ..api.answers import bytes_answer
from ..api.call import Call, ThisCall
from ..api.execution import run
from ..api.openapi import BYTES, takes
from ..api.schemas import TensorList
from ..http import inputs, media
from ..http.body import Body
from ..sessions import staging
from ..settings import Settings
from ..threads import QUICK_BYTES, in_turn, offload, result_of
from . import make_router

router = make_router("checkpoint", "/v1/sessions/{session_id}/checkpoint")

_FILE: dict[int | str, dict[str, Any]] = {200: {"description": "A safetensors file", "content": {media.RAW: BYTES}}}
_TEMPORARIES = "_tw."  # the prefix of the names that the SDK gives to unnamed tensors
_PIECE_BYTES = 2**20
_ATTEMPTS = 8
_RENAMING_BYTES = 24
"""The most that a key grows when the SDK loads its tensor under a generated name."""
_VALUES = "the safetensors file's values"


class Choice(Model):
    """What goes into a checkpoint."""

    tensors: dict[str, Name] | None = None
    """Maps each key in the file to the name of a tensor. By default, every tensor is saved under its own name."""
    metadata: dict[str, str] = Field(default_factory=dict)


class Loaded(TensorList):
    metadata: dict[str, str]


@router.get("", response_class=Response, responses=_FILE)
async def get_checkpoint(
    call: ThisCall,
    session_id: str,
    names: Annotated[str | None, Query(description="Separated by commas. By default, all.")] = None,
) -> Response:
    """The tensors' values at this moment, in row-major order, with checksums."""
    session = call.session(session_id)
    tensors = None if names is None else {check_name(name): name for name in names.split(",") if names}
    return await _checkpoint(call, session, Choice(tensors=tensors))


@router.post(
    "",
    response_class=Response,
    responses=_FILE,
    openapi_extra=takes({media.JSON: {"schema": Choice.model_json_schema()}}),
)
async def compose_checkpoint(call: ThisCall, session_id: str) -> Response:
    """Like `GET`, but takes metadata, other keys for the file, and more names than fit a URL. Changes nothing."""
    session = call.session(session_id)
    return await _checkpoint(call, session, await call.only_json(_choice))


@router.put("", response_model=Loaded, openapi_extra=takes({media.RAW: BYTES}))
async def put_checkpoint(call: ThisCall, session_id: str) -> dict[str, Any]:
    """Creates or replaces all the file's tensors, or none. A tensor whose dims and dtype stay keeps its layout."""
    session = call.session(session_id)
    media.sent(call.headers, media.RAW)
    header = await _read_header(call)
    stored = await in_turn(call.tenant, partial(_as_stored, session, header))
    call.body.expect(header.data_bytes, _VALUES)

    receive = _receive_in_memory if await _fits_beside_the_old(session, stored) else _receive_through_disk
    uploads = await receive(call.body, session, header, stored)

    reorders = [
        Op(primitive={"kind": "reorder", "dst": desc.to_json()}, args={"src": name, "dst": name})
        for (name, desc), upload in zip(stored.items(), uploads, strict=True)
        if upload.tensor.desc != desc
    ]
    request = Request(inputs=tuple(Input(name=name) for name in stored), ops=tuple(reorders))
    await run(session, Submission(request, uploads, stream=None))
    tensors = [{"name": name, **desc.to_json(), "size_bytes": desc.size_bytes} for name, desc in stored.items()]
    return {"tensors": tensors, "metadata": header.metadata}


def _choice(fields: object) -> Choice:
    try:
        return Choice.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None


async def _checkpoint(call: Call, session: Session, choice: Choice) -> Response:
    settings = call.service.settings
    if choice.tensors is None:
        downloads = await _fetch_all(session)
    else:
        check_limit("the number of tensors", len(choice.tensors), settings.max_tensors, "max_tensors")
        downloads = await _fetch(session, choice.tensors)
    header = await offload(partial(_loadable_header, downloads, choice.metadata, settings))
    # The checksums come first in the file, so the tensors are read twice.
    checksums = await offload(lambda: {name: crc32(_in_logical_order(own)) for name, own in downloads.items()})
    start = await offload(lambda: header.with_checksums(checksums).encode())
    pieces = chain([start], *(_in_logical_order(downloads[entry.name]) for entry in header.entries))
    return bytes_answer(media.RAW, len(start) + header.data_bytes, _gathered(pieces), is_quick=False)


def _loadable_header(downloads: Mapping[str, Download], metadata: Mapping[str, str], settings: Settings) -> Header:
    """Refuses to write a file that this server's limits would keep it from loading."""
    header = Header.of({name: download.desc for name, download in downloads.items()}, metadata)
    size = len(header.with_checksums(dict.fromkeys(downloads, 0)).encode()) + _RENAMING_BYTES * len(downloads)
    try:
        check_limit("the size in bytes of its header", size - LENGTH_BYTES, settings.max_json_bytes, "max_json_bytes")
        check_limit("its size in bytes", size + header.data_bytes, settings.max_body_bytes, "max_body_bytes")
    except LimitExceeded as error:
        fault = f"this server could not load such a checkpoint, so save the tensors in several files: {error.detail}"
        raise LimitExceeded(fault, limit=error.limit) from None
    return header


async def _fetch(session: Session, tensors: Mapping[str, str]) -> dict[str, Download]:
    for name in tensors.values():
        session.desc(name)
    request = Request(fetch=tuple(Fetch(name=name) for name in tensors.values()))
    answer = await run(session, Submission(request, stream=None))
    return dict(zip(tensors, answer.outputs, strict=True))


async def _fetch_all(session: Session) -> dict[str, Download]:
    """Starts again if a tensor was made or freed meanwhile, since the file might then mix two moments."""

    def listing() -> dict[str, str]:
        return {name: name for name in session.tensors() if not name.startswith(_TEMPORARIES)}

    for _ in range(_ATTEMPTS):
        try:
            downloads = await _fetch(session, listing())
        except TensorNotFound:
            continue
        if downloads.keys() == listing().keys():
            return downloads
    raise Busy("the session's tensors keep coming and going: try again, or name those that you want")


def _in_logical_order(download: Download) -> Iterator[Piece]:
    """The tensor's row-major bytes. Reorders on the host, so that a session whose memory is full can still be saved."""
    desc = download.desc
    if not desc.size_bytes:
        return
    if desc == MemoryDesc(desc.dims, desc.dtype):
        yield from download.pieces()
        return
    values = unpack(download.read() if download.host is None else download.host, desc)
    bits = values.view(f"u{values.itemsize}")
    for piece in np.nditer(bits, ["external_loop", "buffered"], order="C", buffersize=_PIECE_BYTES // bits.itemsize):
        yield np.asarray(piece).tobytes()


def _gathered(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Joins small tensors, since each piece of the answer costs a thread switch."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            yield b"".join(held)
            held, size = [], 0
    yield b"".join(held)


async def _read_header(call: Call) -> Header:
    settings = call.service.settings
    length = header_length(await call.body.read(LENGTH_BYTES, "the safetensors header"))
    check_limit("the size in bytes of the safetensors header", length, settings.max_json_bytes, "max_json_bytes")
    call.hold_json("request", length)
    text = await call.body.read(length, "the safetensors header")
    header = await in_turn(call.tenant, partial(Header.parse, text), unless=length <= QUICK_BYTES)
    check_limit("the number of tensors", len(header.entries), settings.max_tensors, "max_tensors")
    return header


def _as_stored(session: Session, header: Header) -> dict[str, MemoryDesc]:
    """The descriptor that each tensor will have. F64 stays f64 in a checkpoint, or where it replaces an f64 tensor."""
    present, stored = session.tensors(), {}
    for entry in header.entries:
        before = present.get(check_name(entry.name))
        desc = entry.desc(keeps_f64=header.checksums is not None or (before is not None and before.dtype is DType.F64))
        session.engine.check_size(desc)
        stored[entry.name] = before if before and (before.dims, before.dtype) == (desc.dims, desc.dtype) else desc
    return stored


async def _fits_beside_the_old(session: Session, stored: Mapping[str, MemoryDesc]) -> bool:
    """If memory is short, first waits for the session's running requests, which may free some."""
    size = sum(block_size(each.size_bytes) for desc in stored.values() for each in {desc, _row_major(desc)})
    while True:
        running = session.any_running()
        with suppress(OutOfMemory):
            session.check_room(size)
            return True
        if not running:
            return False
        await result_of(running)


async def _receive_in_memory(
    body: Body, session: Session, header: Header, stored: Mapping[str, MemoryDesc]
) -> list[Upload]:
    uploads = [await inputs.allocate(session, _row_major(desc)) for desc in stored.values()]
    for entry, upload in zip(header.entries, uploads, strict=True):
        dtype = upload.tensor.desc.dtype
        if header.checksums is None and entry.dtype == dtype.numpy:
            await body.fill(upload, f"tensor {brief(entry.name)}")
        else:
            await _receive(body, header, entry, dtype, upload.fill)
    await body.end(_VALUES)
    return uploads


async def _receive_through_disk(
    body: Body, session: Session, header: Header, stored: Mapping[str, MemoryDesc]
) -> list[Upload]:
    staging.check_room_to_replace(session, stored)
    with staging.staging_file(session) as file:
        for entry in header.entries:
            await _receive(body, header, entry, stored[entry.name].dtype, lambda values: file.write(values.data))
        await body.end(_VALUES)
        return await offload(partial(staging.replace_from, file, session, stored))


async def _receive(body: Body, header: Header, entry: Entry, dtype: DType, write: Callable[[Array], object]) -> None:
    """Hands `write` the tensor's bytes as `dtype`, a piece at a time, and verifies its checksum."""

    def store(piece: bytes, checksum: int) -> int:
        write(entry.converted(piece, dtype))
        return zlib.crc32(piece, checksum)

    what, checksum, is_quick = f"tensor {brief(entry.name)}", 0, entry.end - entry.start <= QUICK_BYTES
    for offset in range(entry.start, entry.end, _PIECE_BYTES):
        piece = await body.read(min(_PIECE_BYTES, entry.end - offset), what)
        checksum = await offload(partial(store, piece, checksum), unless=is_quick)
    if header.checksums is not None and header.checksums[entry.name] != checksum:
        raise checksum_mismatch(what)


def _row_major(desc: MemoryDesc) -> MemoryDesc:
    plain = MemoryDesc(desc.dims, desc.dtype)
    return desc if desc == plain else plain
