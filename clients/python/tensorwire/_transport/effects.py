"""The SDK's logic does no I/O. It is written once, as generators that yield these effects to a driver."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from tensorwire_engine.core.errors import Unavailable

Result = TypeVar("Result")


class Call(NamedTuple):
    """One HTTP exchange. Its result is a `Reply`; a fault of the network is raised as `Unavailable`."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes | Callable[[], Iterable[bytes | memoryview]] = b""
    """A large body is a function, so that a retry can start it again."""


class Pause(NamedTuple):
    seconds: float


class Holding(NamedTuple):
    """Runs `steps` under a lock from the driver's `new_lock`."""

    lock: Any
    steps: Steps[Any]


class Blocking(NamedTuple):
    """Calls a function that an event loop must not wait in."""

    function: Callable[[], Any]


class Disconnect:
    """Closes the driver's connections for good."""


Steps = Generator[Call | Pause | Holding | Blocking | Disconnect, Any, Result]


def disconnect() -> Steps[None]:
    yield Disconnect()


class Unreachable(Unavailable):
    """The call never set out."""


class Overdue(Unavailable):
    """The call arrived, and its answer is long in coming."""
