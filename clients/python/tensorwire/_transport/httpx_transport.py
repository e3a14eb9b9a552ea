"""The transports that use httpx. Drivers import this module on first use, because httpx is slow to import."""

from __future__ import annotations

import asyncio
import concurrent.futures
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar

import httpx

from tensorwire_engine.core.errors import InvalidArguments

from .address import Address
from .effects import Call
from .interface import CONNECT_SECONDS, SILENCE_SECONDS, AsyncTransport, Transport
from .reply import Reply

T = TypeVar("T")
Pool = TypeVar("Pool", httpx.HTTPTransport, httpx.AsyncHTTPTransport)

_TIMEOUT = httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS, pool=None).as_dict()
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=30)
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]


def blocking_transport(address: Address, file: BinaryIO | None = None) -> Transport:
    """With a `file`, the body of each successful response replaces the file's content instead of filling the reply."""
    if isinstance(address.client, httpx.AsyncClient):
        return EventLoopTransport(address, address.client, file)
    return HttpxTransport(address, file)


class HttpxTransport(Transport):
    """Uses the user's `httpx.Client`, or else a connection pool of its own.

    A bare pool, unlike a client, reads no proxy variables and logs no URLs, which contain session ids.
    """

    def __init__(self, address: Address, file: BinaryIO | None = None) -> None:
        self._address = address
        self._file = file
        self._sender = address.client or _new_pool(httpx.HTTPTransport, address)

    def exchange(self, call: Call) -> Reply:
        request = _request(self._address, call, call.body() if callable(call.body) else call.body)
        try:
            with _translating_errors(self._address), closing(self._send(request)) as response:
                return _read(response, response.iter_bytes(), self._file)
        except KeyboardInterrupt:  # it may have left the pool's lock held
            self._sender = self._address.client or _new_pool(httpx.HTTPTransport, self._address)
            raise

    def lines(self, call: Call) -> Iterator[str]:
        """The lines of the response's body as they arrive, whatever its status."""
        request = _request(self._address, call, call.body)
        with _translating_errors(self._address), closing(self._send(request)) as response:
            yield from response.iter_lines()

    def close(self) -> None:
        if isinstance(self._sender, httpx.HTTPTransport):
            self._sender.close()

    def _send(self, request: httpx.Request) -> httpx.Response:
        if isinstance(self._sender, httpx.HTTPTransport):
            return self._sender.handle_request(request)
        assert isinstance(self._sender, httpx.Client)
        return self._sender.send(request, stream=True, follow_redirects=False)


class AsyncHttpxTransport(AsyncTransport):
    """Uses the user's `httpx.AsyncClient`, or else a connection pool of its own."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._pools: dict[asyncio.AbstractEventLoop, httpx.AsyncHTTPTransport] = {}
        """Holds one entry. Connections belong to an event loop, and a session may outlive the loop that opened it."""

    async def exchange(self, call: Call) -> Reply:
        request = _request(self._address, call, _as_async(call.body()) if callable(call.body) else call.body)
        with _translating_errors(self._address):
            async with aclosing(await self._send(request)) as response:
                reply = Reply(response.status_code, response.headers)
                async for chunk in response.aiter_bytes():
                    reply.feed(chunk)
        return reply

    async def close(self) -> None:
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            await pool.aclose()

    async def _send(self, request: httpx.Request) -> httpx.Response:
        if isinstance(client := self._address.client, httpx.AsyncClient):
            return await client.send(request, stream=True, follow_redirects=False)
        if (loop := asyncio.get_running_loop()) not in self._pools:
            self._pools = {loop: _new_pool(httpx.AsyncHTTPTransport, self._address)}
        return await self._pools[loop].handle_async_request(request)


class EventLoopTransport(Transport):
    """Lets a background thread use the user's `httpx.AsyncClient`, by running each step on that client's event loop.

    An async session renews its lease and writes checkpoints on such threads.
    """

    def __init__(self, address: Address, client: httpx.AsyncClient, file: BinaryIO | None) -> None:
        self._address = address
        self._client = client
        self._file = file

    def exchange(self, call: Call) -> Reply:
        request = _request(self._address, call, _as_async(call.body()) if callable(call.body) else call.body)
        with _translating_errors(self._address):
            response = self._wait(partial(self._client.send, request, stream=True, follow_redirects=False))
            try:
                next_chunk = partial(anext, response.aiter_bytes(), None)
                return _read(response, iter(partial(self._wait, next_chunk), None), self._file)
            finally:
                self._wait(response.aclose)

    def close(self) -> None:
        """The client is the user's to close."""

    def _wait(self, step: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await step()

        loop = self._address.loop
        if loop and loop.is_running():
            future = asyncio.run_coroutine_threadsafe(run(), loop)
            while loop.is_running() and not future.done():
                concurrent.futures.wait([future], timeout=0.1)
            if future.done() and not future.cancelled():
                return future.result()
        raise self._address.unreachable(RuntimeError("the event loop of http_client has stopped"))


def _new_pool(kind: type[Pool], address: Address) -> Pool:
    verify = _certificates(address)
    try:
        return kind(verify=verify, proxy=address.proxy, limits=_LIMITS, socket_options=_KEEP_ALIVE)
    except ImportError:
        raise InvalidArguments(f"{address.url} is behind a SOCKS proxy, which needs: pip install socksio") from None
    except (ValueError, httpx.InvalidURL):  # their messages may quote the proxy's password
        variables = f"{address.parts.scheme.upper()}_PROXY or ALL_PROXY"
        raise InvalidArguments(f"{variables} needs a URL such as http://proxy:3128") from None


def _certificates(address: Address) -> ssl.SSLContext | bool:
    if address.parts.scheme != "https":
        return False  # plain HTTP needs no certificates, and loading them takes longer than connecting
    try:
        return ssl.create_default_context(cafile=address.ca_file) if address.ca_file else True
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArguments(f"cannot use the CA file {address.ca_file}: {reason}") from None


def _request(address: Address, call: Call, content: Any) -> httpx.Request:
    """The user's client adds its headers and cookies. The timeouts stay the SDK's, since work may take minutes."""
    if address.client and address.client.is_closed:
        raise InvalidArguments("http_client is closed: close the session before its client")
    build = address.client.build_request if address.client else httpx.Request
    headers = {**address.headers, **call.headers}
    return build(
        call.method, address.url + call.path, headers=headers, content=content, extensions={"timeout": _TIMEOUT}
    )


def _read(response: httpx.Response, chunks: Iterable[bytes], file: BinaryIO | None) -> Reply:
    reply = Reply(response.status_code, response.headers)
    if file and response.is_success:
        file.truncate(file.seek(0))
        for chunk in chunks:
            file.write(chunk)
    else:
        for chunk in chunks:
            reply.feed(chunk)
    return reply


@contextmanager
def _translating_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise address.unreachable(error) from None
    except httpx.ReadTimeout:
        raise address.overdue() from None
    except httpx.RequestError as error:
        raise address.lost(error) from None


async def _as_async(pieces: Iterable[bytes | memoryview]) -> AsyncIterator[bytes | memoryview]:
    for piece in pieces:
        yield piece
