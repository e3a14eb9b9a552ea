"""The SDK's logic does no I/O. It is written once, as generators that yield these effects to a driver."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from tensorwire_engine.core.errors import Unavailable

from .reply import Reply

Result = TypeVar("Result")


class Call(NamedTuple):
    """One HTTP exchange. Its result is a `Reply`; a network failure is raised as `Unavailable`."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes | Callable[[], Iterable[bytes | memoryview]] = b""
    """A large body is a function, so that a retry can start it again."""

    @property
    def is_execute(self) -> bool:
        return self.method == "POST" and self.path.endswith("/execute")


class Flight(Protocol):
    """A call that has been sent, and whose response has not been read."""

    def has_landed(self) -> bool:
        """Whether the response, or a network failure, has begun to arrive. It never waits."""

    def reply(self) -> Reply:
        """Waits for the response, and raises as `Transport.exchange` does."""

    def abandon(self) -> None:
        """Gives up the response."""


class Start(NamedTuple):
    """Sends a call, and gives its `Flight` once the body is no longer needed. Only a blocking driver does this."""

    call: Call


class Finish(NamedTuple):
    """Waits for the `Reply` to a call that was started."""

    flight: Flight


class Pause(NamedTuple):
    """Sleeps."""

    seconds: float


class Holding(NamedTuple):
    """Runs `steps` under a lock from the driver's `new_lock`."""

    lock: Any
    steps: Steps[Any]


class Blocking(NamedTuple):
    """Calls a function that blocks. Under asyncio it runs on a thread."""

    function: Callable[[], Any]


class Disconnect:
    """Closes the driver's connections for good."""


Steps = Generator[Call | Start | Finish | Pause | Holding | Blocking | Disconnect, Any, Result]


def disconnect() -> Steps[None]:
    yield Disconnect()


class Unreachable(Unavailable):
    """No connection was made, so the server has not seen the call."""


class Overdue(Unavailable):
    """The call was sent, but the server has been silent for too long."""
