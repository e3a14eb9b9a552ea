"""The thread that looks after a session while its owner is busy elsewhere, and ends it when the owner is gone."""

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
_FAREWELL_SECONDS = 5.0


class Keeper:
    """A thread under asyncio too: a loop that is held up by long work must not lose its session."""

    def __init__(self, queue: Queue, ttl_seconds: float, keep: bool, stop_server: Callable[[], None]) -> None:
        self._queue = queue
        self._renewal_seconds = ttl_seconds / 4
        self._keep = keep
        self._stop_server = stop_server
        self._endpoint = Endpoint(retry_seconds=0.5)
        self._dismissals: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensorwire keeper", daemon=True)
        self._thread.start()
        atexit.register(self.finish)

    def dismiss(self) -> None:
        """Safe in a finalizer, as `SimpleQueue.put` is."""
        self._dismissals.put(None)

    def finish(self) -> None:
        """Gives a remote server a few seconds. An embedded one is waited for, since it may be inside a driver."""
        self.dismiss()
        self._thread.join(_FAREWELL_SECONDS)
        self._stop_server()

    def _run(self) -> None:
        driver = SyncDriver(self._queue.driver.address)
        try:
            while not self._is_dismissed():
                with suppress(TensorwireError):  # the owner's next call will meet the same fault, and report it
                    driver.run(self._tend())
            with suppress(TensorwireError):  # the lease frees whatever this cannot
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

    def _tend(self) -> Steps[None]:
        if _seconds_since(self._queue.endpoint) >= _TICK_SECONDS:  # else the owner's requests take the garbage along
            yield from self._queue.courier.sweep(self._endpoint)
        if min(_seconds_since(self._queue.endpoint), _seconds_since(self._endpoint)) >= self._renewal_seconds:
            yield from self._endpoint.ask("GET", self._queue.path)

    def _leave(self) -> Steps[None]:
        path = self._queue.path
        if not self._keep:
            yield from self._endpoint.ask("DELETE", path)
            return
        if self._queue.driver.blocks and not self._queue.driver.is_closed:  # the owner left without closing
            yield from self._queue.flush(list(self._queue.lanes.values()))
        listing = yield from self._endpoint.ask("GET", f"{path}/tensors")
        for tensor in listing["tensors"]:
            if tensor["name"].startswith(self._queue.prefix):
                yield from self._endpoint.ask("DELETE", f"{path}/tensors/{tensor['name']}")


def _seconds_since(endpoint: Endpoint) -> float:
    return time.monotonic() - (endpoint.answered_at or 0)
