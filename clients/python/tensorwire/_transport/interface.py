"""The interface between a driver and HTTP.

    transport = HttpxTransport(Address("http://gpu-node:8470", token))
    reply = transport.exchange(Call("GET", "/v1/limits", {}))
    reply.finish()
    transport.close()

A transport moves bytes and nothing more: retries are in `retry`, and the meaning of a response is in `reply`.
"""

from __future__ import annotations

from typing import Protocol

from .effects import Call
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

    def close(self) -> None:
        """Closes the connections that the transport itself opened."""


class AsyncTransport(Protocol):
    """`Transport` for asyncio. Any number of tasks may use it at once, and any of them may be cancelled."""

    async def exchange(self, call: Call) -> Reply: ...

    async def close(self) -> None: ...
