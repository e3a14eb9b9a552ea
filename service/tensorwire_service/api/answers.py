"""Encodes fetched tensors as a response: JSON, JSON followed by bytes, a `.npy` file, or raw bytes."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import LimitExceeded
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.core.packing import unpack
from tensorwire_engine.runtime.job import Answer
from tensorwire_engine.runtime.timing import Timing
from tensorwire_engine.runtime.transfers import Download, Piece
from tensorwire_engine.wire.framing import JSON_LENGTH_HEADER
from tensorwire_engine.wire.json_values import estimated_bytes, to_data

from ..http import media, npy
from ..threads import QUICK_BYTES, in_turn, offload
from .call import Call

_SENT_WHOLE_BYTES = 2**18

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def check_json_size(call: Call, descs: list[MemoryDesc]) -> list[MemoryDesc]:
    """Refuses tensors that are too large for JSON, and counts the rest against the token. Returns `descs`."""
    size, limit = sum(estimated_bytes(desc.dims) for desc in descs), call.service.settings.max_json_bytes
    try:
        check_limit("the estimated size in bytes of the answer's JSON", size, limit, "max_json_bytes")
    except LimitExceeded as error:
        raise error._copy(detail=f"{error.detail}. A binary type in Accept has no such limit") from None
    call.hold_json("answer", size)
    return descs


async def json_answer(call: Call, answer: Answer, status: int) -> Response:
    return await _json(call, answer.outputs, partial(_fields, answer, _with_data), status, bool(answer.profile))


async def binary_answer(call: Call, answer: Answer, status: int) -> Response:
    text = await in_turn(call.tenant, lambda: _dumps(_fields(answer, _with_size)).encode(), unless=not answer.profile)
    size = len(text) + sum(output.desc.size_bytes for output in answer.outputs)
    pieces: Iterator[Piece] = chain([text], *(output.pieces() for output in answer.outputs))
    headers = {JSON_LENGTH_HEADER: str(len(text))}
    return bytes_answer(media.BINARY, size, pieces, _are_on_host(answer.outputs), status, headers)


async def tensor_answer(call: Call, download: Download, media_type: str) -> Response:
    if media_type == media.JSON:
        return await _json(call, [download], partial(_with_data, download), 200, is_long=False)
    if media_type == media.NPY:
        is_quick = _are_on_host([download]) and not npy.is_widened(download.desc.dtype)
        return bytes_answer(media_type, *npy.encode(download), is_quick)
    return bytes_answer(media_type, download.desc.size_bytes, download.pieces(), _are_on_host([download]))


def _fields(answer: Answer, describe: Callable[[Download], dict[str, Any]]) -> dict[str, Any]:
    fields = {"outputs": [describe(output) for output in answer.outputs]}
    if answer.profile is not None:
        fields["profile"] = list(map(_timing, answer.profile))
    return fields


def _timing(timing: Timing) -> dict[str, Any]:
    kind, implementation, seconds, start, prop, shapes, ops, steps = timing
    fields: dict[str, Any] = {"kind": kind, "prop": prop, "implementation": implementation, "shapes": shapes}
    fields |= {"start_seconds": start, "device_seconds": seconds}
    return fields | ({"ops": ops} if ops else {}) | ({"steps": list(map(_timing, steps))} if steps else {})


def _with_size(output: Download) -> dict[str, Any]:
    return {"name": output.name, **output.desc.to_json(), "size_bytes": output.desc.size_bytes}


def _with_data(output: Download) -> dict[str, Any]:
    raw = output.read() if output.host is None else output.host
    return {"name": output.name, **output.desc.to_json(), "data": to_data(unpack(raw, output.desc))}


def _are_on_host(outputs: Sequence[Download]) -> bool:
    return all(output.host is not None for output in outputs)


async def _json(
    call: Call, outputs: Sequence[Download], fields: Callable[[], object], status: int, is_long: bool
) -> Response:
    is_quick = _are_on_host(outputs) and sum(estimated_bytes(output.desc.dims) for output in outputs) <= QUICK_BYTES
    text = await in_turn(call.tenant, lambda: _dumps(fields()).encode(), unless=is_quick and not is_long)
    pieces = (text[start : start + _SENT_WHOLE_BYTES] for start in range(0, len(text), _SENT_WHOLE_BYTES))
    return bytes_answer(media.JSON, len(text), pieces, True, status)


def bytes_answer(
    media_type: str,
    size: int,
    pieces: Iterator[Piece],
    is_quick: bool,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Sends a small body whole and streams a large one. Unless `is_quick`, each piece is produced on a thread."""
    if is_quick and size <= _SENT_WHOLE_BYTES:
        return Response(b"".join(pieces), status, headers, media_type)
    return _Streamed(pieces, is_quick, status, {**(headers or {}), "Content-Length": str(size)}, media_type)


class _Streamed(Response):
    """A streaming response that, unlike Starlette's, frees its tensors as soon as it ends or the client leaves."""

    def __init__(
        self, pieces: Iterator[Piece], is_quick: bool, status: int, headers: Mapping[str, str], media_type: str
    ) -> None:
        super().__init__(None, status, headers, media_type)
        self._pieces = pieces
        self._is_quick = is_quick

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        departure = asyncio.create_task(_disconnection(receive))
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            while not departure.done() and (piece := await offload(self._next_piece, unless=self._is_quick)):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)  # lets other requests run: `send` never yields if the client reads fast
        finally:
            self._pieces = iter(())
            departure.cancel()
        await send({"type": "http.response.body"})

    def _next_piece(self) -> Piece:
        return next(self._pieces, b"")


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
