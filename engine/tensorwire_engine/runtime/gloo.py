"""Gloo, through `torch.distributed`. No other module of the server imports PyTorch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from ..core.dtypes import Array, DType
from ..core.errors import GroupFailed

_INTERFACE = "GLOO_SOCKET_IFNAME"
_CONNECTING = timedelta(seconds=30)


class Directory(Protocol):
    """Where the members of a group find each other's addresses."""

    def publish(self, key: str, value: bytes) -> None: ...

    def look_up(self, key: str) -> bytes:
        """Blocks until some member has published the key."""


class Gloo:
    """One member's connections to all the others. They close when this object is dropped."""

    def __init__(self, directory: Directory, address: str, rank: int, size: int, timeout_seconds: float) -> None:
        """Listens on `address`, and blocks until every member is connected."""
        self._timeout_seconds = timeout_seconds
        self._store = _Store(directory)
        backend: Any = ProcessGroupGloo
        options = backend._Options()
        options._timeout, options._threads = _CONNECTING, 1
        try:
            where = {"interface": name} if (name := os.environ.get(_INTERFACE)) else {"hostname": address}
            options._devices = [backend.create_device(**where, lazy_init=False)]
            self._group = backend(self._store, rank, size, options)
            self._group._set_default_timeout(timedelta(seconds=timeout_seconds))
        except RuntimeError as error:
            reason = str(error).partition("] ")[2].partition("\n")[0]
            raise GroupFailed(f"the members could not connect to each other: {reason}") from None

    def all_reduce(self, data: Array, dtype: DType) -> None:
        self._run(lambda: self._group.allreduce([torch.from_numpy(data).view(getattr(torch, dtype.numpy.name))]))

    def all_gather(self, data: Array, into: Array) -> None:
        self._run(lambda: self._group._allgather_base(torch.from_numpy(into), torch.from_numpy(data)))

    def broadcast(self, data: Array, root: int) -> None:
        self._run(lambda: self._group.broadcast(torch.from_numpy(data), root))

    def _run(self, start: Callable[[], Any]) -> None:
        try:
            start().wait()
        except RuntimeError as error:
            if "Timed out" in str(error):
                seconds = self._timeout_seconds
                raise GroupFailed(f"another member was silent for the group's timeout_seconds, {seconds:g}") from None
            raise GroupFailed("another member has failed, left the group or died") from None


class _Store(Store):
    """Takes the place of PyTorch's `TCPStore`, which would let anyone who reaches its port redirect the members."""

    def __init__(self, directory: Directory) -> None:
        super().__init__()
        self._directory = directory

    def set(self, key: str, value: Any) -> None:
        self._directory.publish(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._directory.look_up(key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._directory.look_up(key)
