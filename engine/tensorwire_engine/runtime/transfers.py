"""Moves a tensor's bytes between a socket and the device a piece at a time, with no copy of the whole."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Array
from ..core.memory import MemoryDesc
from .engine import Engine
from .pool import Account
from .tensor import Tensor

SMALL_BYTES = 2**20
"""Up to this size, a tensor travels to and from the device with its request, which saves a change of thread."""
_PIECE_BYTES = 2**20
_NO_ROOM = np.empty(0, np.uint8)

Piece = bytes | memoryview


class Upload:
    """Fills a fresh tensor. `put` bytes; whenever `needs_flush`, call `flush`, the one method that blocks."""

    def __init__(self, engine: Engine, account: Account, desc: MemoryDesc) -> None:
        engine.check_size(desc)
        self._engine = engine
        self._filled = 0
        self.missing_bytes = desc.size_bytes
        self.tensor = Tensor(desc)
        self.tensor.block = engine.pool.take(desc.size_bytes, account)
        self._window: Array | None = None
        self._is_staged = False
        if engine.device.is_host:
            self._window = self.tensor.block.memory
        elif desc.size_bytes <= SMALL_BYTES:
            self._window = self.tensor.unsent = engine.device.host_memory(desc.size_bytes)
        else:
            self._is_staged = True

    def put(self, data: bytes | memoryview | Array) -> int:
        """Takes as many of these bytes as it can for now, and returns their number."""
        room = self.room()
        count = min(len(data), len(room))
        room[:count] = np.frombuffer(data, np.uint8, count)
        self.advance(count)
        return count

    def room(self) -> Array:
        """Where the next bytes belong. Whoever puts them there calls `advance`."""
        return _NO_ROOM if self._window is None else self._window[self._filled : self._filled + self.missing_bytes]

    def advance(self, count: int) -> None:
        self._filled += count
        self.missing_bytes -= count

    @property
    def needs_flush(self) -> bool:
        if self._window is None:
            return self.missing_bytes > 0
        return self._is_staged and (self._filled == len(self._window) or not self.missing_bytes)

    def flush(self) -> None:
        device = self._engine.device
        try:
            if self._window is None:
                self._window = device.staging()
                return
            offset = self.tensor.desc.size_bytes - self.missing_bytes - self._filled
            with device.queue() as queue:
                queue.write(self.tensor.block.memory, offset, self._window[: self._filled])
        except Exception as error:
            raise self._engine.explain(error) from None
        self._filled = 0
        if not self.missing_bytes:
            self._window = None

    def fill(self, data: Array) -> None:
        """Puts all these bytes, flushing as it goes."""
        while len(data) and self.missing_bytes:
            data = data[self.put(data) :]
            if self.needs_flush:
                self.flush()

    def send_now(self) -> None:
        """For a filled upload that no request will take along. Blocks."""
        if self.tensor.unsent is not None:
            try:
                with self._engine.device.queue() as queue:
                    queue.write(self.tensor.block.memory, 0, self.tensor.unsent)
            except Exception as error:
                raise self._engine.explain(error) from None
            self.tensor.unsent = None


class _Lent(np.ndarray):
    """A tensor's own memory. Each view of it holds the tensor, so no socket sends a block that has been reused."""

    tensor: Tensor


class Download(NamedTuple):
    """A fetched tensor. It keeps its value for as long as this is held."""

    name: str
    desc: MemoryDesc
    tensor: Tensor
    engine: Engine
    host: Array | None
    """The bytes, where they are on the host already. Good only while this download is held."""

    @classmethod
    def of(cls, name: str, desc: MemoryDesc, tensor: Tensor, engine: Engine) -> Download:
        """Of a tensor that has been written."""
        return cls(
            name, desc, tensor, engine, tensor.block.memory[: desc.size_bytes] if engine.device.is_host else None
        )

    def pieces(self) -> Iterator[Piece]:
        """Each step blocks, unless there is a `host`."""
        size = self.desc.size_bytes
        if self.host is not None:
            lent = self.host.view(_Lent)
            lent.tensor = self.tensor
            yield from (lent.data[start : start + _PIECE_BYTES] for start in range(0, size, _PIECE_BYTES))
            return
        window = self.engine.device.staging()
        for offset in range(0, size, len(window)):
            filled = window[: size - offset]
            self._read(offset, filled)
            for start in range(0, len(filled), _PIECE_BYTES):
                yield filled[start : start + _PIECE_BYTES].tobytes()

    def read(self) -> Array:
        """A copy of all the bytes. Blocks, unless there is a `host`."""
        if self.host is not None:
            return self.host.copy()
        raw = np.empty(self.desc.size_bytes, np.uint8)
        self._read(0, raw)
        return raw

    def _read(self, offset: int, into: Array) -> None:
        try:
            with self.engine.device.queue() as queue:
                queue.read(self.tensor.block.memory, offset, into)
        except Exception as error:
            raise self.engine.explain(error) from None
