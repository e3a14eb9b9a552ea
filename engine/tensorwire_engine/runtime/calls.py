"""A session's bound calls: the arguments that a client has given once, and leaves out of its later ops."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Mapping

from ..core.errors import CallNotFound, brief
from ..core.lru import LRU
from .host_memory import HostShare

MAX_CALLS = 1024
"""For each session."""
MAX_CALL_BYTES = 256 * 2**20
"""For each token on each engine."""

_BYTES_AN_ARGUMENT = 200  # besides the text of its two names
_serials = itertools.count()
_lock = threading.Lock()  # one for all tables, since a token's sessions share its count of bytes


class BoundCall:
    """Binds arguments to tensors' names. It holds no tensor, so writing or freeing one does not concern it."""

    def __init__(self, args: Mapping[str, str]) -> None:
        # A model's programs bind the same names, which are then stored once.
        self.args = dict(zip(map(sys.intern, args), map(sys.intern, args.values()), strict=True))
        self.names = frozenset(self.args.values())
        self.serial = next(_serials)
        self.size_bytes = len("".join(args)) + len("".join(args.values())) + _BYTES_AN_ARGUMENT * len(args)


class CallTable:
    """Forgets the least recently used calls when it is full. Their clients then bind them again. Thread-safe."""

    def __init__(self, share: HostShare) -> None:
        self._share = share
        self._calls: LRU[str, BoundCall] = LRU(2**63)  # only for the order: `add` decides what goes

    def get(self, name: str) -> BoundCall:
        if call := self._calls.get(name):
            return call
        raise CallNotFound(f"this session has no call {brief(name)}: it may have been forgotten; send it with bind")

    def all(self) -> dict[str, BoundCall]:
        return dict(self._calls.items())

    def add(self, name: str, call: BoundCall) -> None:
        with _lock:
            self._remove(name)
            self._share.call_bytes += call.size_bytes
            while len(self._calls) >= MAX_CALLS or (len(self._calls) and self._share.call_bytes > MAX_CALL_BYTES):
                self._remove(self._calls.items()[0][0])
            self._calls[name] = call

    def clear(self) -> None:
        with _lock:
            for name, _ in self._calls.items():
                self._remove(name)

    def _remove(self, name: str) -> None:
        if call := self._calls.pop(name):
            self._share.call_bytes -= call.size_bytes
