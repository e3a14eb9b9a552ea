"""Runs the service: as a process's main job, or on a thread inside a client."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import TYPE_CHECKING, Self

import uvicorn

from tensorwire_engine.core.errors import InvalidArguments, Unavailable, Unimplemented, for_the_log
from tensorwire_engine.engines import HOW_TO_GET_OPENCL

from . import logs
from .app import create_app
from .http.protocol import Protocol
from .network import authority, listen
from .service import Service
from .sessions.default_state import DefaultStateDirectory
from .sessions.state import StateDirectory
from .settings import Settings
from .threads import offload, threads_to_offload_to

if TYPE_CHECKING:
    from .rpc.server import GrpcServer

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

__all__ = ["EmbeddedServer", "serve"]

# Longer than any client's or proxy's idle timeout, so the server never closes a connection that is about to be reused.
_KEEP_ALIVE_SECONDS = 3600
_LOOPBACK = "127.0.0.1"
_TICK_SECONDS = 0.25
_DRAINING_PATIENCE_SECONDS = 2
_EXIT_SECONDS = 1
# A thread may hold the GIL this long while others wait. Python's 5 ms would delay the event loop, which needs it often.
_SWITCH_SECONDS = 0.001
# At Python's threshold of 700, parsing a long request starts the garbage collector hundreds of times.
_GC_THRESHOLD = 50_000

_log = logging.getLogger("tensorwire")


def serve(settings: Settings) -> None:
    """Serves until SIGTERM, SIGINT or SIGHUP, and then saves the sessions. Raises `Unavailable` if it loses one."""
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        listener = stack.enter_context(listen(settings.host, settings.port))
        _check_grpc(settings.host, settings.grpc_port)
        logs.log_everything(settings.log_format)
        state = _given_state(settings)
        if not (state or settings.no_state_dir):
            state = DefaultStateDirectory(settings, *listener.getsockname()[:2])
            stack.enter_context(state.in_use())
        service = Service(settings, state)
        server = _Server(service, settings.drain_seconds, owns_process=True)
        server.on_start = partial(_greet, service, _url(listener, settings), state)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.set_threshold(_GC_THRESHOLD)
        _allow_many_connections()
        # A supervisor may send a signal as soon as it has read the greeting.
        with server.capture_signals(), _stopping_on_hangup(server):
            _run(server, listener)
        if service.lost_sessions:
            raise Unavailable(f"{service.lost_sessions} of the sessions could not be saved; the log says why")


class EmbeddedServer:
    """A server on a thread of this process, on a free loopback port. It takes requests as soon as it is made.

    Its token is random, unless `settings` has one or says `no_auth`. It saves sessions only if given a `state_dir`.
    With any `grpc_port` it also serves gRPC, on another free port, at `grpc_address`.
    With `has_leases=False` no session expires, which suits a server whose only client is its own process.
    """

    def __init__(self, settings: Settings | None = None, *, has_leases: bool = True) -> None:
        settings = settings or Settings(
            host=_LOOPBACK,
            port=0,
            grpc_port=None,
            token=None,
            token_file=None,
            no_auth=False,
            tls_cert=None,
            tls_key=None,
            state_dir=None,
            models=None,
            peer=(),
        )
        if settings.verbose:
            logs.log_verbose_lines(settings.log_format)
        self.token = settings.token or (None if settings.no_auth else secrets.token_urlsafe(32))
        state = _given_state(settings)
        has_grpc = settings.grpc_port is not None
        own = {"token": self.token, "grpc_port": 0 if has_grpc else None}
        _check_grpc(_LOOPBACK, 0 if has_grpc else None)
        self._service = Service(settings.model_copy(update=own), state, has_leases=has_leases)
        self._server = _Server(self._service, settings.drain_seconds if state else 0, owns_process=False)
        listener, started = listen(_LOOPBACK, 0), Future[str | None]()
        self.url, self._server.on_start = _url(listener, settings), started.set_result

        def run() -> None:
            try:
                _run(self._server, listener)
            finally:
                if not started.done():
                    started.set_exception(Unavailable("the embedded server failed to start"))

        self._thread = threading.Thread(target=run, name="tensorwire", daemon=True)
        self._thread.start()
        self.grpc_address = started.result() if has_grpc else None

    def close(self) -> None:
        """Stops listening and frees every session. Only with a `state_dir` does it finish their work, and save them."""
        self._server.should_exit = True
        if self._thread is not threading.current_thread():  # a finalizer may run on any thread
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        """Keeps uvicorn from changing the logging of the application that embeds the server."""


class _Server(uvicorn.Server):
    def __init__(self, service: Service, drain_seconds: float, owns_process: bool) -> None:
        config = _Config(
            create_app(service),
            http=Protocol,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_EXIT_SECONDS,
        )
        config.load()
        config.ssl = _tls(service.settings)
        super().__init__(config)
        self._service = service
        self._drain_seconds = drain_seconds
        self._owns_process = owns_process
        self._grpc: GrpcServer | None = None
        self.on_start: Callable[[str | None], None] = lambda _: None
        """Is given the gRPC address, once both ports take requests."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the drain. An orderly stop is no failure, so the signal is not raised again."""
        self.force_exit |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        grpc_address = None
        if sockets and (port := self._service.settings.grpc_port) is not None:
            from .rpc.server import GrpcServer

            self._grpc = GrpcServer(self._service)
            grpc_address = await self._grpc.start(sockets[0].getsockname()[0], port)
        await super().startup(sockets)
        chores = (
            self._check_paces,
            self._service.tend_sessions,
            self._service.access.reload,
            self._service.models.poll,
            self._service.catalog.poll,
        )
        self._chores = [asyncio.create_task(_repeat(chore)) for chore in chores]
        self.on_start(grpc_address)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Keeps the port until the sessions are saved, so that probes are answered and no successor starts early."""
        if self._grpc:
            self._grpc.drain()
        await self._service.drain(self._drain_seconds, lambda: self.force_exit)
        if self._grpc:
            await self._grpc.stop(_EXIT_SECONDS)
        for chore in self._chores:
            chore.cancel()
        for connection in self._connections():
            if connection.cycle and not connection.cycle.response_complete:
                connection.transport.abort()
        stopping = asyncio.gather(*(offload(engine.stop) for engine in self._service.engines_in_use()))
        await asyncio.wait([stopping], timeout=_EXIT_SECONDS if self._owns_process else None)
        if not stopping.done():
            _log.error("a launch or a build is still running, and nothing can interrupt it: exiting now")
            os._exit(1)
        await super().shutdown(sockets)

    async def _check_paces(self) -> None:
        settings = self._service.settings
        patience = settings.stall_seconds
        if self._service.is_draining:
            patience = min(patience, _DRAINING_PATIENCE_SECONDS)
        for connection in self._connections():
            connection.check_pace(_TICK_SECONDS, patience, settings.min_upload_rate)
        if self._grpc:
            self._grpc.check_paces()

    def _connections(self) -> list[Protocol]:
        return [connection for connection in self.server_state.connections if isinstance(connection, Protocol)]


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        try:
            await chore()
        except Exception as error:
            _log.error("a chore failed\n%s", for_the_log(error))


def _given_state(settings: Settings) -> StateDirectory | None:
    """The `state_dir`, if one is set. It is tested at start-up, before there are sessions to lose."""
    if settings.no_state_dir or not settings.state_dir:
        return None
    state = StateDirectory(settings.state_dir, settings.park_seconds)
    state.check_writable()
    return state


def _check_grpc(host: str, port: int | None) -> None:
    """Fails now, and not after the models have loaded, if gRPC could not start."""
    if port is None:
        return
    if not (find_spec("grpc") and find_spec("onnx")):
        raise Unimplemented('grpc_port needs the extra `onnx`: run pip install ".[onnx]" in your clone of tensorwire')
    listen(host, port).close()


def _greet(service: Service, url: str, state: StateDirectory | None, grpc_address: str | None) -> None:
    engines = service.engines.describe()
    guard = "with" if service.access.needs_token else "without"
    lines = [f"tensorwire is listening on {url} ({guard} a token); see {url}/docs"]
    lines += [f"gRPC is listening on {grpc_address}"] if grpc_address else []
    lines += [f"  {engine['id']:<10}{engine['name']}, {engine['memory_bytes'] / 2**30:.1f} GiB" for engine in engines]
    if all(engine["kind"] != "opencl" for engine in engines):
        lines.append(f"There is no OpenCL device, so everything runs on the cpu engine. {HOW_TO_GET_OPENCL}")
    lines.append(f"The state_dir, for saved sessions, is {state.path}" if state else "No session is saved.")
    is_json = service.settings.log_format == "json"
    # In one write, since a supervisor may close the pipe as soon as it has the first line.
    print("".join(f"{logs.as_json(line) if is_json else line}\n" for line in lines), end="", flush=True)


@contextlib.contextmanager
def _stopping_on_hangup(server: _Server) -> Iterator[None]:
    """Treats SIGHUP, from a dropped ssh connection, as SIGTERM. Under `nohup` the signal stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    if sys.platform != "win32" and is_main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, server.handle_exit)
    yield
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # the terminal is gone, and Python would exit with 120 when its own last flush failed
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would prompt.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
        rule = "they must be a PEM certificate and its own private key, with no passphrase"
        reason = rule if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArguments(f"cannot serve TLS from {files}: {reason}") from None
    return context


def _allow_many_connections() -> None:
    """Raises the limit on open files, which is only 1,024 on many systems."""
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _run(server: uvicorn.Server, listener: socket.socket) -> None:
    with listener, threads_to_offload_to(), asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(server.serve([listener]))


def _url(listener: socket.socket, settings: Settings) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{authority(*listener.getsockname()[:2])}"
