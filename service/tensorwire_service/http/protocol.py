"""Uvicorn's HTTP/1.1 protocol, extended. The base class is private, so pyproject.toml bounds uvicorn's version."""

from __future__ import annotations

import asyncio
import os
import sys
from http import HTTPStatus
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.errors import MalformedRequest, RequestTimeout, TensorwireError

from .body import READ_INTO
from .problems import problem

CONNECTION = "tensorwire.connection"
"""The ASGI scope's key for a set of notes that lasts as long as the connection."""

_LONGEST_HEAD = 2**16
_READ_BYTES = 2**18  # small enough to be still in the CPU's cache when the parser reads them
_AT_ONCE_BYTES = 2**20
_JOINED_BYTES = 2**16
_NOT_HTTP = MalformedRequest("this is not valid HTTP/1.1: check the headers, and Content-Length first")
_LONG_HEAD = MalformedRequest(f"the request line and the headers may have {_LONGEST_HEAD:,} bytes together")
_TOO_SLOW = RequestTimeout(
    f"the request stood still or came too slowly; {option('stall_seconds')} and --min-upload-rate allow more"
)


class Protocol(HttpToolsProtocol):
    """Adds five things to uvicorn's protocol:

    - A limit on the size of the request line and headers.
    - Disconnecting a client that stalls (`check_pace`).
    - Receiving a large body straight into its tensor (`_read_into`).
    - Sending a response's head together with its body (`_JoiningTransport`).
    - Ignoring `Upgrade`, with which curl and Java ask for HTTP/2. The parser skips the body of such a request, so the
      request is parsed again without that header.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False  # paths contain session ids, which are secret
        self._is_arriving, self._is_diverted, self._read_at_once = True, False, 0
        self._notes: set[str] = set()
        self._head_bytes = self._fresh_bytes = self._unsent_bytes = 0
        self._sending_delay = self._reading_delay = 0.0

    def check_pace(self, seconds: float, patience: float, rate: int) -> None:
        """Drops a client that has fallen `patience` seconds behind in sending, or has read nothing for that long.

        The server calls this every `seconds`, so that requests need no timers. Time spent waiting for the client adds
        to its delay, and every `rate` bytes that it sends take a second off. Time spent in the server does not count.
        """
        fresh, self._fresh_bytes = self._fresh_bytes, 0
        self._sending_delay = max(self._sending_delay + seconds * self._awaits_client() - fresh / rate, 0)
        unsent, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        self._reading_delay = self._reading_delay + seconds if 0 < unsent == self._unsent_bytes else 0
        if self._reading_delay > patience:
            self.transport.abort()
        elif self._sending_delay > patience and not self.transport.is_closing():
            self._refuse(_TOO_SLOW)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._is_arriving = True
        self._fresh_bytes += len(data)
        self._head_bytes += len(data)
        while True:
            try:
                self.parser.feed_data(data)
                return self._refuse(_LONG_HEAD, 431) if self._head_bytes > _LONGEST_HEAD else None
            except httptools.HttpParserError:
                return self._refuse(_NOT_HTTP)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(_NOT_HTTP)
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self) -> None:
        self._is_arriving, self._read_at_once = True, 0
        super().on_message_begin()
        self.scope[CONNECTION] = self._notes  # type: ignore[literal-required]
        if self.scheme == "http" and sys.platform != "win32":  # TLS and Windows read ahead, into buffers of their own
            self.scope[READ_INTO] = self._read_into  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.cycle.transport = cast(asyncio.Transport, _JoiningTransport(self.transport, self.loop))

    def on_message_complete(self) -> None:
        self._is_arriving, self._head_bytes, self._sending_delay = False, 0, 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0  # so that the limit on headers also applies to trailers
        if self._is_diverted:
            return None
        if len(body) <= HIGH_WATER_LIMIT or self.cycle.body or self.cycle.response_complete:
            return super().on_body(body)
        self.cycle.body = body  # type: ignore[assignment]  # avoids copying into a bytearray and out of it
        self.flow.pause_reading()
        return self.cycle.message_event.set()

    async def _read_into(self, scope: object, room: memoryview) -> int:
        """The `ReadInto` of this connection. `room` must not extend past the end of the body."""
        cycle = self.cycle
        is_next = room and cycle.scope is scope and cycle.more_body and not cycle.body
        if not is_next or cycle.waiting_for_100_continue or self.transport.is_closing():
            return 0
        if count := self._read_what_has_arrived(room):
            return count
        receiver = _TensorReceiver(self, room)
        self._divert(receiver)
        self.flow.resume_reading()
        try:
            await receiver.ended.wait()
        finally:
            self._divert(self)
        return receiver.count

    def _read_what_has_arrived(self, room: memoryview) -> int:
        """One system call, where diverting the socket takes eight. An input such as an image has often come whole.

        A request may read only so much in this way, since other requests do not run meanwhile.
        """
        if self._read_at_once + len(room) > _AT_ONCE_BYTES:
            return 0
        try:
            count = os.readv(self.transport.get_extra_info("socket").fileno(), [room])
        except OSError:
            return 0  # the event loop waits, or finds the connection broken
        self._read_at_once += max(count, _JOINED_BYTES)
        self._is_diverted = True
        self.data_received(room[:count])
        self._is_diverted = False
        return count

    def _divert(self, protocol: asyncio.BaseProtocol) -> None:
        self._is_diverted = protocol is not self
        if not self.transport.is_closing():
            self.flow.pause_reading()
            self.transport.set_protocol(protocol)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        headers = _lines([header for header in self.headers if header[0] != b"upgrade"])
        return b"%s %s HTTP/%s\r\n%s\r\n" % (self.parser.get_method(), self.url, version, headers)

    def _awaits_client(self) -> bool:
        """Whether the server is waiting for more of a request."""
        cycle = self.cycle
        is_next = cycle is None or cycle.response_complete
        is_due = is_next or (cycle.more_body and not cycle.waiting_for_100_continue)
        return self._is_arriving and is_due and not self.flow.read_paused

    def _refuse(self, error: TensorwireError, status: int | None = None) -> None:
        cycle = self.cycle
        if cycle is None or cycle.response_complete or not cycle.response_started:
            answer = problem(error, status)
            line = f"HTTP/1.1 {answer.status_code} {HTTPStatus(answer.status_code).phrase}".encode()
            headers = _lines([*answer.raw_headers, (b"connection", b"close")])
            self.transport.write(b"%s\r\n%s\r\n%s" % (line, headers, answer.body))
        if cycle:
            cycle.disconnected = True  # stops the route's response from being written too
        self.transport.close()


class _JoiningTransport:
    """What one response is written to. Uvicorn writes the head by itself, which would wake the client twice.

    The first write waits for the second, or at most until the event loop's next turn.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._first: bytes | None = None
        """Empty once it has been sent."""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._first is None:
            self._first = data
            self._loop.call_soon(self._flush)
        elif self._first and len(data) <= _JOINED_BYTES:
            self._first += data
            self._flush()
        else:
            self._flush()
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        first, self._first = self._first, b""
        if first and not self.is_closing():
            self._transport.write(first)


class _TensorReceiver(asyncio.BufferedProtocol):
    """Replaces `Protocol` on the transport while the socket fills a tensor.

    It still passes the bytes to `Protocol`, which must track the end of the request and the client's pace.
    """

    def __init__(self, protocol: Protocol, room: memoryview) -> None:
        self.count = 0
        self.ended = asyncio.Event()
        self._protocol = protocol
        self._room = room

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room[self.count : self.count + _READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._protocol.data_received(self._room[self.count : self.count + nbytes])
        self.count += nbytes
        if self.count == len(self._room):
            self._protocol.flow.pause_reading()
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)
        self.ended.set()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


def _lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers)
