"""Opens a session, on a remote server or on one in this process."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack
from urllib.parse import quote

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError

from .._core.modes import Async, Sync
from .._requests.batch import checked_deadline
from .._requests.queue import Queue
from .._transport.address import Address
from .._transport.drivers import AsyncDriver, Driver, SyncDriver
from .._transport.effects import Steps, disconnect
from .._transport.retry import Endpoint
from .session import Session

if TYPE_CHECKING:
    import httpx

_RETRY_SECONDS = 300.0  # outlasts a server's restart


class Options(TypedDict, total=False):
    token: str | None
    engine: str | None
    session: str | None
    keep: bool | None
    ttl_seconds: float | None
    retry_seconds: float
    deadline_seconds: float | None
    ca_file: str | os.PathLike[str] | None
    http_client: httpx.Client | httpx.AsyncClient | None


class Server(NamedTuple):
    url: str
    token: str | None
    stop: Callable[[], None]
    is_embedded: bool = False


def connect(url: str | None = None, **options: Unpack[Options]) -> Session[Sync]:
    """Opens a session on the server at `url`, or without one, on a server that only this process can use.

    Args:
        token: The server's token; `TENSORWIRE_TOKEN` by default.
        engine: `cpu`, `numpy`, `gpu`, `opencl` or `opencl:N`. The default is a GPU where there is one.
        session: The id of a session to rejoin.
        keep: Whether the session outlives `close`, until its lease ends. By default only a rejoined one does.
        ttl_seconds: The lease: how long the session stays in memory with no client. An embedded session has none.
        retry_seconds: How long to go on trying when the server is busy or out of reach; 300 by default.
        deadline_seconds: How long a request may wait on the server before it starts. Each stream can have its own.
        ca_file: The PEM certificates to trust for `https`, in place of the usual; `TENSORWIRE_CA_FILE` by default.
        http_client: Your own `httpx.Client`, which then carries every request. You close it, after the session.
    """
    _check(url, options)
    _check_client(url, options, "Client")
    server = find_server(url, options.get("token"))
    try:
        driver = SyncDriver(Address(server.url, server.token, options.get("ca_file"), options.get("http_client")))
        return driver.run(_open(driver, server, options))
    except BaseException:
        server.stop()
        raise


def connect_async(url: str | None = None, **options: Unpack[Options]) -> Connecting:
    """`connect` for asyncio. Await it, or use it with `async with`. `http_client` is an `httpx.AsyncClient`."""
    _check(url, options)
    _check_client(url, options, "AsyncClient")
    return Connecting(url, options)


class Connecting:
    def __init__(self, url: str | None, options: Options) -> None:
        self._url = url
        self._options = options

    def __await__(self) -> Generator[Any, None, Session[Async]]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Session[Async]:
        server = await asyncio.to_thread(find_server, self._url, self._options.get("token"))
        try:
            ca_file, client = self._options.get("ca_file"), self._options.get("http_client")
            driver = AsyncDriver(Address(server.url, server.token, ca_file, client, asyncio.get_running_loop()))
            self._session: Session[Async] = await driver.run(_open(driver, server, self._options))
        except BaseException:
            await asyncio.to_thread(server.stop)
            raise
        return self._session

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        await self._session.__aexit__(kind, *rest)


def find_server(url: str | None, token: str | None) -> Server:
    if url is not None:
        return Server(url, os.environ.get("TENSORWIRE_TOKEN") if token is None else token, lambda: None)
    from tensorwire_service.server import EmbeddedServer

    embedded = EmbeddedServer(has_leases=False)
    return Server(embedded.url, embedded.token, embedded.close, is_embedded=True)


def _check(url: str | None, options: Options) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"connect has no option {name!r}; it has {', '.join(Options.__annotations__)}")
    checked_deadline(options.get("deadline_seconds"))
    if url is None and (options.get("session") is not None or options.get("keep")):
        raise InvalidArguments("session= and keep= need a URL: an embedded server ends with its one session")
    if options.get("session") is not None and (options.get("engine") or options.get("ttl_seconds")):
        raise InvalidArguments("a rejoined session has its engine and ttl_seconds already")


def _check_client(url: str | None, options: Options, class_name: str) -> None:
    if (client := options.get("http_client")) is None:
        return
    import httpx

    if not isinstance(client, getattr(httpx, class_name)):
        raise InvalidArguments(f"http_client needs an httpx.{class_name} here, got {type(client).__name__}")
    if url is None:
        raise InvalidArguments("http_client= needs the server's URL as the first argument")
    if options.get("ca_file"):
        raise InvalidArguments("ca_file= does not apply to your own http_client: give that client verify=")


def _open(driver: Driver, server: Server, options: Options) -> Steps[Session[Any]]:
    endpoint = Endpoint(options.get("retry_seconds", _RETRY_SECONDS))
    rejoined, keep = options.get("session"), options.get("keep")
    try:
        limits = yield from endpoint.ask("GET", "/v1/limits")
        if rejoined is None:
            wishes = {name: value for name in ("engine", "ttl_seconds") if (value := options.get(name)) is not None}
            opened = yield from endpoint.ask("POST", "/v1/sessions", wishes)
        else:
            opened = yield from endpoint.ask("GET", f"/v1/sessions/{_as_segment(rejoined)}")
        path = f"/v1/sessions/{_as_segment(opened['id'])}"
        queue = Queue(driver, endpoint, path, limits, opened["engine"], options.get("deadline_seconds"))
        if rejoined is not None:
            queue.default_stream.catch_up((yield from endpoint.ask("GET", queue.default_stream.path)))
    except TensorwireError:
        yield from disconnect()
        raise
    if opened["engine"].startswith("opencl") and not server.is_embedded:
        driver.poll_for_answers()
    return Session(queue, opened, rejoined is not None if keep is None else keep, server.stop)


def _as_segment(id: str) -> str:
    if not id.strip("."):
        raise InvalidArguments(f"session needs an id, got {id!r}")
    return quote(id, safe="")
