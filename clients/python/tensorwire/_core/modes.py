"""Lets one class serve blocking and asyncio code: a method marked `@io` blocks, or is awaited, as its session does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from tensorwire_engine.core.errors import InvalidArguments

from .._requests.queue import Queue
from .._transport.effects import Result, Steps

if TYPE_CHECKING:
    import typing_extensions


TRACE: ContextVar[Any] = ContextVar("tensorwire trace", default=None)
"""The innermost `_tracing.trace.Trace` while a function is being traced, and otherwise None."""


class Sync:
    """What a bare `Session` or `Tensor` means in an annotation."""


class Async:
    """For annotations: `connect_async` gives a `Session[Async]`, whose tensors are `Tensor[Async]`."""


if TYPE_CHECKING:
    Mode = typing_extensions.TypeVar("Mode", default=Sync)
else:
    Mode = TypeVar("Mode")

Parameters = ParamSpec("Parameters")


class Handle(Generic[Mode]):
    """Something that belongs to a session."""

    __slots__ = ()

    _queue: Queue

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} stands for something on a server: it cannot be copied or pickled")


def refuse_in_trace(handle: Handle[Any], what: str, remedy: str = "do that outside the function") -> None:
    if (trace := TRACE.get()) and trace.session._queue is handle._queue:
        raise InvalidArguments(f"{what} inside a traced function would happen once, and not at each call: {remedy}")


class io(Generic[Parameters, Result]):
    """Turns a method that yields effects into one that runs them on the session's driver."""

    def __new__(cls, method: Callable[Concatenate[Any, Parameters], Steps[Result]]) -> Self:
        what = f"{method.__name__}()"

        @functools.wraps(method)
        def run(self: Handle[Any], /, *args: Any, **kwargs: Any) -> Any:
            refuse_in_trace(self, what)
            return self._queue.driver.run(method(self, *args, **kwargs))

        return run  # type: ignore[return-value]

    if TYPE_CHECKING:  # at run time it is a plain method

        @overload
        def __get__(self, handle: Handle[Sync], owner: type) -> Callable[Parameters, Result]: ...
        @overload
        def __get__(self, handle: Handle[Async], owner: type) -> Callable[Parameters, Coroutine[Any, Any, Result]]: ...
        def __get__(self, handle: Any, owner: type) -> Any: ...
