"""The fast path: HTTP/1.1 on a plain socket, for `execute` alone.

Every training step and every tensor transfer is an `execute` call. Compared with httpx, a small call takes a fraction
of the CPU time, and a download is received straight into its array. docs/sdk.md has the figures. There is no TLS and
no proxy here: a driver uses this path only if `Address.is_direct`.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httptools

from .address import Address
from .effects import Call
from .interface import CONNECT_SECONDS, SILENCE_SECONDS, AsyncTransport, Transport
from .reply import Reply

# Shorter than any server's or proxy's keep-alive, so that no request is sent on a connection that is being closed.
_IDLE_SECONDS = 2
_SMALL_BYTES = 2**16


class _ResponseReader:
    """Parses one response. Receive into `next_buffer()` and report the count to `received`, until `is_complete`."""

    reply: Reply

    def __init__(self) -> None:
        self.is_complete = self.keeps_alive = False
        self._headers: dict[str, str] = {}
        self._has_head = False
        self._missing: int | None = None
        """The bytes of the body that are still to come, if its length is known."""
        self._buffer = memoryview(bytearray(_SMALL_BYTES))
        self._target = self._buffer
        self.parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def next_buffer(self) -> memoryview:
        """The destination array itself, if a large part of it comes next."""
        window = self.reply.window if self._missing else None
        self._target = window[: self._missing] if window and len(window) >= _SMALL_BYTES else self._buffer
        return self._target

    def received(self, count: int) -> None:
        if not count:
            if not self._has_head or self._missing or "transfer-encoding" in self._headers:
                raise ConnectionError("it was closed before the end of the answer")
            self.is_complete = True
        elif self._missing:  # the rest of a body of known length needs no parser
            if self._target is self._buffer:
                self.reply.feed(self._buffer[:count])
            else:
                self.reply.advance(count)
            self._missing -= count
            self.is_complete = self._missing <= 0
        else:
            self._parse(self._buffer[:count])

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self.parser
        if (status := self.parser.get_status_code()) >= 200:
            self.reply, self._has_head = Reply(status, self._headers), True
            self.keeps_alive = self.parser.should_keep_alive()
            self._missing = int(self._headers["content-length"]) if "content-length" in self._headers else None

    def on_body(self, body: bytes) -> None:
        self.reply.feed(body)
        if self._missing:
            self._missing -= len(body)

    def on_message_complete(self) -> None:
        self.is_complete = self._has_head

    def _parse(self, data: memoryview) -> None:
        assert self.parser
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:  # wraps any exception in a callback, even KeyboardInterrupt
            raise error.__context__ or error from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("the answer is not HTTP/1.1") from None


class _ConnectionPool:
    """Keeps idle connections for reuse. It has no lock, so Ctrl-C cannot leave one held."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._headers = {"Host": address.parts.netloc, **address.headers}

    def _reuse(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _IDLE_SECONDS:
                    return connection
                connection.close()
        return None

    def _connect(self, timeout: float) -> socket.socket:
        try:
            connection = socket.create_connection((self._address.host, self._address.parts.port or 80), CONNECT_SECONDS)
        except OSError as error:
            raise self._address.unreachable(error) from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.settimeout(timeout)
        return connection

    def _pieces(self, call: Call) -> Iterator[bytes | memoryview]:
        """The request's bytes. The headers and the first piece of the body go in one write."""
        headers = self._headers | dict(call.headers)
        if isinstance(call.body, bytes):
            headers["Content-Length"] = str(len(call.body))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        body = iter([call.body] if isinstance(call.body, bytes) else call.body())
        yield f"{call.method} {self._address.parts.path}{call.path} HTTP/1.1\r\n{lines}\r\n".encode() + next(body)
        yield from filter(None, body)

    @contextmanager
    def _reader_for(self, connection: socket.socket) -> Iterator[_ResponseReader]:
        reader = _ResponseReader()
        try:
            yield reader
        except OSError as error:
            raise self._address.lost(error) from None
        finally:
            reader.parser = None  # breaks a reference cycle that would keep the arrays alive
            if reader.is_complete and reader.keeps_alive:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()

    def _timeout_error(self, error: TimeoutError) -> Exception:
        """A timeout with an errno comes from the operating system, and means that the peer is gone rather than slow."""
        return error if error.errno else self._address.overdue()

    def _close(self) -> None:
        while connection := self._reuse():
            connection.close()


class SocketTransport(_ConnectionPool, Transport):
    def exchange(self, call: Call) -> Reply:
        connection = self._reuse() or self._connect(SILENCE_SECONDS)
        with self._reader_for(connection) as reader:
            with suppress(ConnectionError):  # the server may have sent an error before it closed
                for piece in self._pieces(call):
                    connection.sendall(piece)
            try:
                while not reader.is_complete:
                    reader.received(connection.recv_into(reader.next_buffer()))
            except TimeoutError as error:
                raise self._timeout_error(error) from None
        return reader.reply

    def close(self) -> None:
        self._close()


class AsyncSocketTransport(_ConnectionPool, AsyncTransport):
    async def exchange(self, call: Call) -> Reply:
        loop = asyncio.get_running_loop()
        connection = self._reuse() or await asyncio.to_thread(self._connect, 0)
        with self._reader_for(connection) as reader:
            with suppress(ConnectionError):
                for piece in self._pieces(call):
                    async with asyncio.timeout(SILENCE_SECONDS):
                        await loop.sock_sendall(connection, piece)
                    await asyncio.sleep(0)  # a socket that is always ready would starve other tasks
            try:
                while not reader.is_complete:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        reader.received(await loop.sock_recv_into(connection, reader.next_buffer()))
                    await asyncio.sleep(0)
            except TimeoutError as error:
                raise self._timeout_error(error) from None
        return reader.reply

    async def close(self) -> None:
        self._close()
