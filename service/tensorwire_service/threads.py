"""Moves blocking work from the event loop to threads, and awaits the futures of other threads."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from tensorwire_engine.core.workers import FairWorkers, Workers

T = TypeVar("T")

_MOST_THREADS = 32
_MOST_INTERPRETERS = 4
_CLOCK_STEP, _LONGEST_TIMER = 0.001, 3600
_of_server = threading.local()

QUICK_BYTES = 32 * 2**10
"""Parsing or printing this much JSON blocks the event loop for about a millisecond."""


@contextmanager
def threads_to_offload_to() -> Iterator[None]:
    """Provides the thread pools of the event loop that runs on this thread."""
    _of_server.interpreters = FairWorkers(_MOST_INTERPRETERS, "tensorwire interpreter")
    with Workers(_MOST_THREADS, "tensorwire service") as _of_server.workers:
        yield
    _of_server.interpreters.shutdown()


def run_on_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """For blocking code, which may run before the server's event loop does, or on the thread of somebody else's."""

    def run() -> T:
        with threads_to_offload_to():
            return asyncio.run(work)

    with Workers(1, "tensorwire loader") as thread:
        return thread.submit(run).result()


async def offload(work: Callable[[], T], *, unless: bool = False) -> T:
    """Runs `work` on a thread. With `unless`, runs it in place, for work that is quicker than a thread switch."""
    return work() if unless else await asyncio.wrap_future(_of_server.workers.submit(work))


async def in_turn(owner: Hashable, work: Callable[[], T], *, unless: bool = False) -> T:
    """`offload` for Python work whose length a client controls. Owners take turns on a few threads.

    Such work holds the GIL, so more threads would only starve the event loop.
    """
    return work() if unless else await asyncio.wrap_future(_of_server.interpreters.submit(owner, work))


async def result_of(future: Future[T]) -> T:
    if not future.done():
        await _end_of(future)
    return future.result()


async def wait_until(deadline: float, future: Future[Any]) -> None:
    """Returns when the future is done, or when the monotonic clock has passed the deadline."""
    end = _end_of(future)
    while not end.done() and (seconds := deadline - time.monotonic()) > 0:
        await (end if seconds == math.inf else asyncio.wait([end], timeout=min(seconds + _CLOCK_STEP, _LONGEST_TIMER)))


def _end_of(future: Future[Any]) -> asyncio.Future[None]:
    """Resolves when `future` is done. Cancelling it leaves `future` alone, since others may be waiting too."""
    loop = asyncio.get_running_loop()
    end = loop.create_future()

    def announce(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_settle, end)

    future.add_done_callback(announce)
    return end


def _settle(end: asyncio.Future[None]) -> None:
    if not end.cancelled():
        end.set_result(None)
