"""The fast path: HTTP/1.1 on a plain socket, for `execute` alone.

Every training step and every tensor transfer is an `execute` call. Compared with httpx, a small call takes a fraction
of the CPU time, and a download is received straight into its array. docs/sdk.md has the figures. There is no TLS and
no proxy here: a driver uses this path only if `Address.is_direct`.
"""

from __future__ import annotations

import asyncio
import math
import os
import select
import socket
import struct
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from threading import current_thread, main_thread

import httptools

from .address import Address
from .effects import Call, Flight
from .interface import CONNECT_SECONDS, SILENCE_SECONDS, AsyncTransport, Transport
from .reply import Reply

# Shorter than any server's or proxy's keep-alive, so that no request is sent on a connection that is being closed.
_IDLE_SECONDS = 2
_SMALL_BYTES = 2**16
_POLL_SECONDS = 0.008
_TIMEVAL = struct.Struct("ll")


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


def _set_timeout(connection: socket.socket, seconds: float) -> None:
    """Python's own timeout polls before each send and receive. Linux's does not, and raises `BlockingIOError`."""
    if seconds and sys.platform == "linux":
        connection.setblocking(True)
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            connection.setsockopt(socket.SOL_SOCKET, option, _TIMEVAL.pack(*divmod(round(seconds * 10**6), 10**6)))
    else:
        connection.settimeout(seconds)


def _poll(connection: socket.socket, until: float) -> None:
    if sys.platform != "win32":
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        while not readable.poll(0) and time.perf_counter() < until:
            os.sched_yield()  # or a server on the same core would wait for the end of this time slice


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
        _set_timeout(connection, timeout)
        return connection

    def _pieces(self, call: Call) -> Iterator[bytes | memoryview]:
        """The request's bytes, as writes. Small pieces are joined, and a large one is sent from where it lies."""
        headers = {**self._headers, **call.headers}
        if isinstance(call.body, bytes):
            headers["Content-Length"] = str(len(call.body))
        lines = "\r\n".join(map(": ".join, headers.items()))
        small = bytearray(f"{call.method} {self._address.parts.path}{call.path} HTTP/1.1\r\n{lines}\r\n\r\n", "utf-8")
        for piece in [call.body] if isinstance(call.body, bytes) else call.body():
            if small and len(small) + len(piece) > _SMALL_BYTES:
                yield memoryview(small)
                small = bytearray()
            if len(piece) > _SMALL_BYTES:
                yield piece
            else:
                small += piece
        if small:
            yield memoryview(small)

    def _release(self, connection: socket.socket, reader: _ResponseReader, idle_since: float) -> None:
        reader.parser = None  # breaks a reference cycle that would keep the arrays alive
        if reader.is_complete and reader.keeps_alive:
            self._idle.append((connection, idle_since))
        else:
            connection.close()

    def _read_error(self, error: OSError) -> Exception:
        """A `TimeoutError` with an errno comes from TCP, and means that the peer is gone rather than slow."""
        is_silent = isinstance(error, BlockingIOError) or (isinstance(error, TimeoutError) and not error.errno)
        return self._address.overdue() if is_silent else self._address.lost(error)

    def _close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()


class SocketTransport(_ConnectionPool, Transport):
    polls = False
    """Whether to wait for a brief call by polling, as a GPU's driver does. Waking a thread takes 0.1 to 0.3 ms."""
    _waited_seconds = math.inf

    def exchange(self, call: Call) -> Reply:
        return self._receive(self._send(call))

    def start(self, call: Call) -> Flight:
        return _SocketFlight(self, self._send(call))

    def close(self) -> None:
        self._close()

    def _send(self, call: Call) -> socket.socket:
        connection = self._reuse() or self._connect(SILENCE_SECONDS)
        try:
            for piece in self._pieces(call):
                connection.sendall(piece)
        except ConnectionError:  # the server may have sent an error before it closed
            pass
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                cause = TimeoutError("timed out") if isinstance(error, BlockingIOError) else error
                raise self._address.lost(cause) from None
            raise
        return connection

    def _receive(self, connection: socket.socket, sent_at: float | None = None) -> Reply:
        """With `sent_at`, the response may have been waiting, and the connection idle, since that time."""
        reader, start = _ResponseReader(), time.perf_counter()
        try:
            if self.polls and self._waited_seconds < _POLL_SECONDS and current_thread() is main_thread():
                _poll(connection, start + _POLL_SECONDS)
            while not reader.is_complete:
                reader.received(connection.recv_into(reader.next_buffer()))
            self._waited_seconds = time.perf_counter() - start
        except OSError as error:
            raise self._read_error(error) from None
        finally:
            self._release(connection, reader, sent_at or time.monotonic())
        return reader.reply


class _SocketFlight(Flight):
    """It needs no thread: the response waits in the socket until it is asked for."""

    def __init__(self, transport: SocketTransport, connection: socket.socket) -> None:
        self._transport, self._connection, self._sent_at = transport, connection, time.monotonic()
        self._closing = weakref.finalize(self, connection.close)
        self._closing.atexit = False  # a session reads its last answers at exit

    def has_landed(self) -> bool:
        timeout = self._connection.gettimeout()
        try:
            self._connection.settimeout(0)
            self._connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            self._connection.settimeout(timeout)
        return True

    def reply(self) -> Reply:
        self._closing.detach()
        return self._transport._receive(self._connection, self._sent_at)

    def abandon(self) -> None:
        self._closing()


class AsyncSocketTransport(_ConnectionPool, AsyncTransport):
    async def exchange(self, call: Call) -> Reply:
        loop = asyncio.get_running_loop()
        connection = self._reuse() or await asyncio.to_thread(self._connect, 0)
        reader, is_sent = _ResponseReader(), False
        try:
            with suppress(ConnectionError):
                for piece in self._pieces(call):
                    async with asyncio.timeout(SILENCE_SECONDS):
                        await loop.sock_sendall(connection, piece)
                    await asyncio.sleep(0)  # a socket that is always ready would starve other tasks
            is_sent = True
            while not reader.is_complete:
                async with asyncio.timeout(SILENCE_SECONDS):
                    reader.received(await loop.sock_recv_into(connection, reader.next_buffer()))
                await asyncio.sleep(0)
        except OSError as error:
            raise self._read_error(error) if is_sent else self._address.lost(error) from None
        finally:
            self._release(connection, reader, time.monotonic())
        return reader.reply

    async def close(self) -> None:
        self._close()
