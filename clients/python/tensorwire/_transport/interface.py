"""The interface between a driver and HTTP.

    transport = HttpxTransport(Address("http://gpu-node:8470", token))
    reply = transport.exchange(Call("GET", "/v1/limits", {}))
    reply.finish()
    transport.close()

A transport moves bytes and nothing more: retries are in `retry`, and the meaning of a response is in `reply`.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Protocol

from .effects import Call, Flight
from .reply import Reply

CONNECT_SECONDS = 10
SILENCE_SECONDS = 120
"""How long one read or write may wait."""


class Transport(Protocol):
    """Sends calls to one `Address`. Any number of threads may use it at once."""

    def exchange(self, call: Call) -> Reply:
        """Sends the call once, with the address's headers, and feeds the whole response body to a new `Reply`.

        Both bodies are streamed, so neither is ever held whole. Any HTTP status is a result, not an error.

        Raises:
            Unreachable: No connection was made, so the server has seen nothing.
            Overdue: The call was sent, and the server stayed silent for `SILENCE_SECONDS`.
            Unavailable: The connection broke. The server may or may not have acted on the call.
        """

    def start(self, call: Call) -> Flight:
        """`exchange`, without waiting for the response. The caller may change the body's buffers afterwards."""
        return _FlightOnThread(self, call)

    def close(self) -> None:
        """Closes the connections that the transport itself opened."""


class _FlightOnThread(Flight):
    """For a transport whose library cannot send a request without waiting for the response."""

    def __init__(self, transport: Transport, call: Call) -> None:
        self._reply: Future[Reply] = Future()
        copied = call._replace(body=b"".join(call.body())) if callable(call.body) else call
        threading.Thread(target=self._run, args=(transport, copied), name="tensorwire request", daemon=True).start()

    def has_landed(self) -> bool:
        return self._reply.done()

    def reply(self) -> Reply:
        return self._reply.result()

    def abandon(self) -> None:
        """The thread ends when the server answers."""

    def _run(self, transport: Transport, call: Call) -> None:
        try:
            self._reply.set_result(transport.exchange(call))
        except Exception as error:
            self._reply.set_exception(error)


class AsyncTransport(Protocol):
    """`Transport` for asyncio. Any number of tasks may use it at once, and any of them may be cancelled."""

    async def exchange(self, call: Call) -> Reply: ...

    async def close(self) -> None: ...
