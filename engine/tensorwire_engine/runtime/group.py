"""A session's membership of a group, whose members run the same collectives in the same order.

The group has a thread that exchanges its messages one at a time, while the session's stream goes on queueing kernels.
Any failure breaks the group for good. Its connections then close, which is how the other members find out.
"""

from __future__ import annotations

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from ..compiler.collective import Message, Piece, messages_of
from ..compiler.device import Queue
from ..compiler.primitive import Primitive
from ..core.dtypes import Array, DType
from ..core.errors import GroupFailed, brief
from ..core.workers import Workers
from .engine import Engine
from .message_buffers import MessageBuffers

_POLL_SECONDS = 0.05
_COMMIT = "commit"
_INTENTS_AT_ONCE = 32
_NO_BYTES: Array = np.empty(0, np.uint8)


class Transport(Protocol):
    """A library of collectives. Each method takes bytes, blocks, and raises `GroupFailed` within the timeout."""

    def all_reduce(self, data: Array, dtype: DType) -> None: ...

    def all_gather(self, data: Array, into: Array) -> None: ...

    def broadcast(self, data: Array, root: int) -> None: ...


class Seat(NamedTuple):
    rank: int
    size: int
    votes: bool


class Group:
    """It is the `Exchange` of one request at a time, since only the default stream may use it."""

    def __init__(
        self, engine: Engine, buffers: MessageBuffers, seat: Seat, connect: Callable[[Group], Transport]
    ) -> None:
        """`connect` blocks until every member has joined. It runs on the group's thread."""
        self.rank, self.size, self._votes = seat
        self.failure: GroupFailed | None = None
        self.is_closed = False
        """Whether it has failed, and its thread and its connections are gone too."""
        self._engine, self._buffers = engine, buffers
        self._lock = threading.Lock()
        self._thread = Workers(1, "tensorwire group")
        self._transport: Transport
        self._lent = _NO_BYTES
        self._unsent: Sequence[Message] = ()
        """The running primitive's."""
        self._agreed = 0
        """How many of the next messages the members have compared. Only the group's thread uses it."""
        self._travelling: deque[tuple[Future[None], list[Array]]] = deque()
        """Each unfinished message's buffers. The last of them receives its result."""
        self.connected = self._submit(lambda: setattr(self, "_transport", connect(self)))
        """Done when all the members are connected, or the group has failed."""

    def begin(self, primitive: Primitive) -> Array:
        """Call it before each run of a primitive with collectives. Lends that run the buffer `MESSAGES`."""
        self._unsent = messages_of(primitive)
        if len(self._lent) < (size := primitive.outline.message_bytes):
            self.check()
            self._buffers.give_back([self._lent] if len(self._lent) else [])
            self._lent = self._buffers.take(size)
        return self._lent

    def start(self, queue: Queue, message: Message, sources: Sequence[Piece]) -> None:
        self._announce(message)  # during the copies
        size = sum(piece.size for piece in sources)
        buffers = list(map(self._buffers.take, [size, size * self.size] if message.kind == "all_gather" else [size]))
        if message.kind != "group_broadcast" or message.root == self.rank:
            for piece, part in zip(sources, _cut(buffers[0], sources), strict=True):
                queue.start_read(piece.memory, part, piece.offset)
        self._travelling.append((self._submit(partial(self._exchange, message, buffers, queue.marker())), buffers))

    def start_in_place(self, message: Message, piece: Piece) -> None:
        self._announce(message)
        data = piece.memory[piece.offset : piece.offset + piece.size]
        self._travelling.append((self._submit(partial(self._exchange, message, [data], lambda: None)), []))

    def finish(self, queue: Queue, targets: Sequence[Piece]) -> None:
        arrived, buffers = self._travelling.popleft()
        if not arrived.done():
            queue.marker()  # so that the device starts on what is queued meanwhile
        self._await(arrived)
        for piece, part in zip(targets, _cut(buffers[-1], targets), strict=True) if targets else ():
            queue.start_write(piece.memory, part, piece.offset)
        self._buffers.give_back(buffers)  # their next user waits for a later marker, and so for these copies

    def vote(self) -> None:
        """Returns once every member has reached the point at which its step can no longer fail."""
        if self._votes:
            self._await(self._submit(partial(self._agree_on, [_COMMIT])))

    def fail(self, why: str) -> None:
        """Breaks the group, unless it is broken already. Never blocks."""
        with self._lock:
            if not self.failure:
                self.failure = GroupFailed(why)
                self._thread.submit(self._close)
                self._thread.shutdown(wait=False)

    def check(self) -> None:
        if self.failure:
            raise self.failure._copy()

    def _announce(self, message: Message) -> None:
        if message.members != self.size:
            raise GroupFailed(f"the {message.kind} is for {message.members} members, but the group has {self.size}")
        self._submit(partial(self._agree_on, self._unsent[:_INTENTS_AT_ONCE]))
        self._unsent = self._unsent[1:]

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def run() -> None:
            try:
                self.check()
                work()
            except Exception as error:
                self.fail(self._engine.explain(error).detail)

        with self._lock:
            self.check()
            return self._thread.submit(run)

    def _await(self, work: Future[None]) -> None:
        while wait([work], _POLL_SECONDS).not_done:
            self._engine.halt.check()
            self.check()
        self.check()

    def _exchange(self, message: Message, buffers: list[Array], wait_for_copies: Callable[[], None]) -> None:
        wait_for_copies()
        if not len(data := buffers[0]):
            return
        if message.kind == "all_reduce":
            self._transport.all_reduce(data, message.dtype)
        elif message.kind == "all_gather":
            self._transport.all_gather(data, buffers[1])
        else:
            self._transport.broadcast(data, message.root)

    def _agree_on(self, intents: Sequence[Message | str]) -> None:
        """Makes sure that every member has the first intent next. Gloo may abort the process if two lengths differ.

        The members compare digests of as many intents as all of them know, so the later ones need no round trip.
        """
        if not self._agreed:
            own = np.zeros(_INTENTS_AT_ONCE, np.uint64)
            own[: len(intents)] = list(map(_digest, intents))
            digests = np.empty((self.size, len(own)), np.uint64)
            self._transport.all_gather(own.view(np.uint8), digests.reshape(-1).view(np.uint8))
            self._agreed = int(digests.all(axis=0).sum())
            for position, rank in np.argwhere((digests != own).T[: self._agreed]):
                what = _describe(intents[position])
                raise GroupFailed(f"rank {self.rank} has reached its {what}, but rank {rank} runs another op")
        self._agreed -= 1

    def _close(self) -> None:
        vars(self).pop("_transport", None)
        self._buffers.close()
        self._lent = _NO_BYTES
        self.is_closed = True


@lru_cache(1024)
def _digest(intent: Message | str) -> int:
    """Never 0, which stands for none."""
    return int.from_bytes(hashlib.sha256(repr(intent).encode()).digest()[:8]) | 1


def _describe(intent: Message | str) -> str:
    return intent if isinstance(intent, str) else f"{intent.kind} of {intent.dtype} {brief(list(intent.dims))}"


def _cut(buffer: Array, pieces: Sequence[Piece]) -> list[Array]:
    parts, start = [], 0
    for piece in pieces:
        parts.append(buffer[start : (start := start + piece.size)])
    return parts
