"""Where `tensorwire serve` saves sessions when it is given no `state_dir`.

Each server has a directory of its own in the user's state directory, named for its host, address and port. No two
running servers have the same three, even where machines share a home directory, and a restarted server has them again.
"""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from tensorwire_engine.core.errors import Unavailable
from tensorwire_engine.core.file_lock import try_lock

from ..settings import Settings
from .leases import host_name
from .state import SAVED, StateDirectory, Summary

_log = logging.getLogger("tensorwire")

_LOCK = "server.lock"
"""Locked while the directory's server runs. It holds that server's `park_seconds`."""
_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 20, 0.05


class DefaultStateDirectory(StateDirectory):
    """The default state directory. It also cleans up the directories that the user's stopped servers have left."""

    def __init__(self, settings: Settings, address: str, port: int) -> None:
        name = f"{host_name()}_{re.sub(r'[^0-9a-f.]', '-', address)}_{port}"
        super().__init__(_root() / name, settings.park_seconds)
        # The name changes across a restart if the host was renamed, the address changed or the port is 0.
        self._predecessors = [
            path for path, _ in _stopped(self._siblings()) if settings.port == 0 or path.name.endswith(f"_{port}")
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Marks the directory as a running server's. A server that cannot write it still serves, as in a container."""
        with ExitStack() as stack:
            try:
                self.check_writable()
                lock = stack.enter_context(open(self.path / _LOCK, "a+b", buffering=0, opener=_private))
                for _ in range(_LOCK_ATTEMPTS):  # another server may be tidying the directory, or still exiting
                    if try_lock(lock):
                        break
                    time.sleep(_LOCK_PAUSE_SECONDS)
                lock.truncate(0)
                lock.write(str(self._park_seconds).encode())
            except (Unavailable, OSError) as error:
                _log.error(
                    "%s. Until that is mended, idle sessions stay in memory, and a stop loses them and exits with 1. "
                    "--state-dir names another directory, and --no-state-dir turns saving off",
                    error,
                )
            yield

    def find(self, id: str) -> Summary | None:
        """Takes over a predecessor's session when a client asks for it by its id, which only its owner knows."""
        if summary := super().find(id):
            return summary
        file = self._file(id)
        for path, _ in _stopped(self._predecessors):
            with suppress(FileNotFoundError):
                (path / file.name).rename(file)
                return super().find(id)
        return None

    def tidy(self) -> None:
        super().tidy()
        for path, park_seconds in _stopped(self._siblings()):
            sibling = StateDirectory(path, park_seconds)
            sibling.delete_older(SAVED, park_seconds)
            sibling.tidy()
            with suppress(OSError):
                if os.listdir(path) == [_LOCK]:
                    (path / _LOCK).unlink()
                    path.rmdir()

    def _siblings(self) -> list[Path]:
        with suppress(OSError):
            return [path for path in self.path.parent.iterdir() if path != self.path]
        return []


def _root() -> Path:
    with suppress(RuntimeError):  # older releases of platformdirs return a path that starts with "~" instead
        if (state := platformdirs.user_state_path("tensorwire")).is_absolute():
            return state / "sessions"
    raise Unavailable("this user has no home directory to save sessions in: pass --state-dir, or --no-state-dir")


def _stopped(directories: list[Path]) -> Iterator[tuple[Path, float]]:
    """Yields each directory that no server is using, with its `park_seconds`, and keeps servers out of it meanwhile."""
    for path in directories:
        with suppress(OSError, ValueError), (path / _LOCK).open("rb") as lock:
            if try_lock(lock, shared=True):
                yield path, float(lock.read())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
