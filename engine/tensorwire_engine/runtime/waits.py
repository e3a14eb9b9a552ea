"""Waits for futures that can all be cut short at once."""

from __future__ import annotations

from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class Waits:
    """A session's requests wait here, so that they look again when it is cancelled, sealed or closed. Thread-safe."""

    def __init__(self) -> None:
        self._waiting: set[Future[None]] = set()

    def until(self, blocker: Future[Any]) -> Future[None]:
        """A future that is done when the blocker is, or at the next `wake_all`."""
        wait: Future[None] = Future()
        self._waiting.add(wait)
        blocker.add_done_callback(lambda _: self._wake(wait))
        return wait

    def wake_all(self) -> None:
        for wait in list(self._waiting):
            self._wake(wait)

    def _wake(self, wait: Future[None]) -> None:
        with suppress(KeyError):  # of several threads, only one removes it
            self._waiting.remove(wait)
            wait.set_result(None)
