"""Reads a request body as it arrives, within the server's size limits."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np
from starlette.types import Receive

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import MalformedRequest, UnsupportedMediaType, brief
from tensorwire_engine.runtime.transfers import Upload
from tensorwire_engine.wire.json_values import unique_keys

from ..settings import Settings
from ..threads import offload

_DEFAULT_DEPTH = Settings.model_fields["max_json_depth"].default
# These reduce JSON to one byte for each bracket or quote: +1 opens, -1 closes and 0 is a quote.
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\1\1\xff\xff\0")
_OTHER_BYTES = bytes(set(range(256)) - set(b'[{]}"'))
_MARKS_AT_ONCE = 2**18
_DIRECT_BYTES = 2**17  # fewer are not worth diverting the socket

ReadInto = Callable[[memoryview], Awaitable[int]]
"""Receives the body's next bytes into a buffer. Returns their count, or 0 if they must come as an ASGI message."""
READ_INTO = "tensorwire.read_into"
"""The ASGI scope's key for a `ReadInto`, whose first argument is that scope."""


class Body:
    """A request body, read once from start to end. `what` names the part being read, for error messages."""

    def __init__(
        self, headers: Mapping[str, str], receive: Receive, settings: Settings, read_into: ReadInto | None = None
    ) -> None:
        self._read_into = read_into
        self._headers = headers
        self._receive = receive
        self._settings = settings
        self._length = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        self.received_bytes = 0
        self._unread = memoryview(b"")
        self.is_arriving = self._length != 0

    def check_headers(self) -> None:
        if (encoding := self._headers.get("content-encoding", "identity")).lower() != "identity":
            raise UnsupportedMediaType(f"Content-Encoding: send the body as it is, not as {brief(encoding)}")
        self._check_size(self._length or 0)

    def expect(self, count: int, what: str) -> None:
        """Checks in advance that exactly `count` bytes remain. Of a chunked body, only the size limit is checked."""
        position = self.received_bytes - len(self._unread)
        if self._length is None:
            self._check_size(position + count)
        elif self._length - position != count:
            raise MalformedRequest(f"the body has {self._length - position:,} bytes for {what}, but needs {count:,}")

    async def is_empty(self) -> bool:
        return not await self._has_more()

    async def starts_with(self, prefix: bytes) -> bool:
        while len(self._unread) < len(prefix) and self.is_arriving:
            self._unread = memoryview(bytes(self._unread) + await self._next_chunk())
        return self._unread[: len(prefix)] == prefix

    async def read(self, count: int, what: str) -> bytes:
        data = await self._read_up_to(count)
        if len(data) < count:
            raise _cut_short(what)
        return data

    def json_size(self, length: int | None) -> int:
        """The most bytes that `read_json` may read. Refuses a JSON whose stated length is above the limit."""
        limit = self._settings.max_json_bytes
        stated = self._length if length is None else length
        check_limit("the size in bytes of the JSON", stated or 0, limit, "max_json_bytes")
        return limit if stated is None else stated

    async def read_json(self, length: int | None = None) -> bytes:
        """The text of the JSON: the first `length` bytes, or else the whole body."""
        limit = self.json_size(length)
        if length is not None:
            return await self.read(length, f"the {length:,} bytes of its JSON")
        text = await self._read_up_to(limit + 1)
        check_limit("the size in bytes of the JSON so far", len(text), limit, "max_json_bytes")
        return text

    async def fill(self, upload: Upload, what: str) -> None:
        """Reads the next bytes into a tensor until it is full."""
        while upload.missing_bytes or upload.needs_flush:
            if upload.needs_flush:
                await offload(upload.flush)
            elif count := await self._read_straight_into(upload):
                upload.advance(count)
            elif await self._has_more():
                self._unread = self._unread[upload.put(self._unread) :]
            else:
                raise _cut_short(what)

    async def end(self, what: str) -> None:
        if await self._has_more():
            raise MalformedRequest(f"the body goes on after {what}")

    async def discard(self) -> None:
        while self.is_arriving:
            await self._next_message()

    async def _read_straight_into(self, upload: Upload) -> int:
        """Receives from the socket into a large tensor, without the copies and wake-ups of ASGI messages."""
        if not self._read_into or self._unread or self._length is None or upload.missing_bytes < _DIRECT_BYTES:
            return 0
        count = await self._read_into(upload.room()[: self._length - self.received_bytes].data)
        self.received_bytes += count
        return count

    async def _read_up_to(self, count: int) -> bytes:
        pieces = []
        while count and await self._has_more():
            pieces.append(self._unread[:count])
            self._unread = self._unread[count:]
            count -= len(pieces[-1])
        return b"".join(pieces)

    async def _has_more(self) -> bool:
        while not self._unread and self.is_arriving:
            self._unread = memoryview(await self._next_chunk())
        return bool(self._unread)

    async def _next_chunk(self) -> bytes:
        message = await self._next_message()
        if message["type"] == "http.disconnect":
            raise MalformedRequest("the client left before the end of its body")
        chunk: bytes = message["body"]
        self._check_size(self.received_bytes)
        return chunk

    async def _next_message(self) -> Mapping[str, Any]:
        message = await self._receive()
        self.is_arriving = message.get("more_body", False)
        self.received_bytes += len(message.get("body", b""))
        return message

    def _check_size(self, size: int) -> None:
        check_limit("the size in bytes of the body", size, self._settings.max_body_bytes, "max_body_bytes")


def parse_json(text: bytes, max_depth: int = _DEFAULT_DEPTH) -> Any:
    if text.count(b"[") + text.count(b"{") > max_depth:
        check_limit("the depth of the JSON", _depth(text, max_depth), max_depth, "max_json_depth")
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except ValueError as error:
        raise MalformedRequest(f"the JSON cannot be read: {error}") from None


def _depth(text: bytes, enough: int) -> int:
    """The nesting depth of the brackets outside strings. Stops early once it is above `enough`."""
    marks = np.frombuffer(
        text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_STEPS, _OTHER_BYTES), np.int8
    )
    deepest = depth = 0
    in_string = False
    for start in range(0, len(marks), _MARKS_AT_ONCE):
        steps = marks[start : start + _MARKS_AT_ONCE]
        quoted = np.logical_xor.accumulate(steps == 0) ^ in_string
        depths = np.cumsum(steps * ~quoted) + depth
        deepest, depth, in_string = max(deepest, int(depths.max())), depths[-1], quoted[-1]
        if deepest > enough:
            break
    return deepest


def _cut_short(what: str) -> MalformedRequest:
    return MalformedRequest(f"the body ends in the middle of {what}")
