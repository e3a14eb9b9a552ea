"""HTTP through TLS or a proxy. Only this module knows httpx."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any, BinaryIO

import httpx

from tensorwire_engine.core.errors import InvalidArguments

from .address import CONNECT_SECONDS, SILENCE_SECONDS, Address
from .effects import Call
from .reply import Reply

_TIMEOUT = httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS, pool=None).as_dict()
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=30)


class SyncIndirect:
    def __init__(self, address: Address, file: BinaryIO | None = None) -> None:
        """With a `file`, each good answer replaces what that holds, as it arrives."""
        self._address = address
        self._file = file
        self._client = self._new_client()

    def exchange(self, call: Call) -> Reply:
        request = _request(self._address, call, call.body() if callable(call.body) else call.body)
        try:
            with _translating_errors(self._address), closing(self._client.send(request, stream=True)) as response:
                reply = Reply(response.status_code, response.headers)
                file = self._file if response.is_success else None
                if file:
                    file.truncate(file.seek(0))
                for chunk in response.iter_bytes():
                    (file.write if file else reply.feed)(chunk)
        except KeyboardInterrupt:  # it may have struck while the pool of connections held its lock
            self._client = self._new_client()
            raise
        return reply

    def close(self) -> None:
        self._client.close()

    def _new_client(self) -> httpx.Client:
        return httpx.Client(**_options(self._address, httpx.HTTPTransport))


class AsyncIndirect:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._client = httpx.AsyncClient(**_options(address, httpx.AsyncHTTPTransport))

    async def exchange(self, call: Call) -> Reply:
        request = _request(self._address, call, _one_by_one(call.body()) if callable(call.body) else call.body)
        with _translating_errors(self._address):
            async with aclosing(await self._client.send(request, stream=True)) as response:
                reply = Reply(response.status_code, response.headers)
                async for chunk in response.aiter_bytes():
                    reply.feed(chunk)
        return reply

    async def close(self) -> None:
        await self._client.aclose()


def _options(address: Address, transport: Callable[..., object]) -> dict[str, Any]:
    options = {"verify": _trust(address), "limits": _LIMITS}
    # A client that is given its transport takes no proxy from the environment.
    return {"transport": transport(**options)} if address.is_loopback else options


def _trust(address: Address) -> ssl.SSLContext | bool:
    if address.parts.scheme != "https":
        return False  # plain HTTP needs no certificates, and loading them takes longer than connecting
    try:
        return ssl.create_default_context(cafile=address.ca_file) if address.ca_file else True
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArguments(f"cannot use the CA file {address.ca_file}: {reason}") from None


def _request(address: Address, call: Call, content: Any) -> httpx.Request:
    headers = {**address.headers, **call.headers}
    return httpx.Request(
        call.method, address.url + call.path, headers=headers, content=content, extensions={"timeout": _TIMEOUT}
    )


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


async def _one_by_one(pieces: Iterable[bytes | memoryview]) -> AsyncIterator[bytes | memoryview]:
    for piece in pieces:
        yield piece
