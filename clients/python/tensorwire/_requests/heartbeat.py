"""A session's background thread: it renews the lease, frees dropped tensors, and closes the session at the end."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from tensorwire_engine.core.errors import TensorwireError

from .._transport.drivers import SyncDriver
from .._transport.effects import Steps, disconnect
from .._transport.retry import Endpoint
from .queue import Queue

_TICK_SECONDS = 1.0
_CLOSE_SECONDS = 5.0


class Heartbeat:
    """It is a thread under asyncio too, so that an event loop blocked by long work does not lose its session."""

    def __init__(self, queue: Queue, ttl_seconds: float, keep: bool, stop_server: Callable[[], None]) -> None:
        self._queue = queue
        self._renewal_seconds = ttl_seconds / 4
        self._keep = keep
        self._stop_server = stop_server
        self._endpoint = Endpoint(retry_seconds=0.5)
        self._dismissals: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensorwire heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self.finish)

    def dismiss(self) -> None:
        """Tells the thread to close the session and end. It is safe in a finalizer, as `SimpleQueue.put` is."""
        self._dismissals.put(None)

    def finish(self) -> None:
        """Dismisses the thread and waits: a few seconds for a remote server, and until an embedded one has stopped.

        An embedded server may be inside a driver call, during which the process must not exit.
        """
        self.dismiss()
        self._thread.join(_CLOSE_SECONDS)
        self._stop_server()

    def _run(self) -> None:
        driver = SyncDriver(self._queue.driver.address)
        try:
            while not self._is_dismissed():
                with suppress(TensorwireError):  # the user's next call will meet the same fault, and raise it
                    driver.run(self._beat())
            with suppress(TensorwireError):  # if this fails, the session's lease runs out instead
                driver.run(self._leave())
        finally:
            driver.run(disconnect())
            self._stop_server()
            atexit.unregister(self.finish)

    def _is_dismissed(self) -> bool:
        try:
            self._dismissals.get(timeout=min(_TICK_SECONDS, self._renewal_seconds))
        except Empty:
            return False
        return True

    def _beat(self) -> Steps[None]:
        if _seconds_since(self._queue.endpoint) >= _TICK_SECONDS:  # else the user's own requests carry the frees
            yield from self._queue.sender.sweep(self._endpoint)
        if min(_seconds_since(self._queue.endpoint), _seconds_since(self._endpoint)) >= self._renewal_seconds:
            yield from self._endpoint.ask("GET", self._queue.path)

    def _leave(self) -> Steps[None]:
        """Deletes the session, or, if it is to be kept, only this client's unnamed tensors."""
        path = self._queue.path
        if not self._keep:
            yield from self._endpoint.ask("DELETE", path)
            return
        if self._queue.driver.blocks and not self._queue.driver.is_closed:  # the user never called `close`
            yield from self._queue.flush(list(self._queue.streams.values()))
        listing = yield from self._endpoint.ask("GET", f"{path}/tensors")
        for tensor in listing["tensors"]:
            if tensor["name"].startswith(self._queue.prefix):
                yield from self._endpoint.ask("DELETE", f"{path}/tensors/{tensor['name']}")


def _seconds_since(endpoint: Endpoint) -> float:
    return time.monotonic() - (endpoint.answered_at or 0)
