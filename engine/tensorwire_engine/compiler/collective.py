"""The two launches of a collective. One sends a message and the other takes the result, so kernels can run between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ..core.dtypes import DType
from .device import Address, Buffers, Launch, Memory, Moves, Queue
from .primitive import GROUP, STATUS, Primitive
from .view import View

Phase = Literal["send", "send in place", "receive"]

SENT, RECEIVED = "(sent)", "(received)"
"""Among the locations of half a collective: that of its message, if this lies in `MESSAGES`."""


class Message(NamedTuple):
    """What travels: tensors in row-major order, one after another. Every member's must be equal in these fields."""

    kind: str
    members: int
    dtype: DType
    dims: tuple[tuple[int, ...], ...]
    root: int = 0


class Piece(NamedTuple):
    """Some consecutive bytes of a message, in the device's memory."""

    memory: Memory
    offset: int
    size: int


class Exchange(Protocol):
    def start(self, queue: Queue, message: Message, sources: Sequence[Piece]) -> None:
        """Queues copies of the sources, and returns while the message travels."""

    def start_in_place(self, message: Message, piece: Piece) -> None:
        """For a message that lies in `MESSAGES`, where its result replaces it. It is finished with no targets."""

    def finish(self, queue: Queue, targets: Sequence[Piece]) -> None:
        """Waits for the oldest unfinished message, and queues the copies of its result."""


@dataclass(frozen=True)
class CollectiveLaunch(Launch):
    message: Message
    phase: Phase
    places: tuple[tuple[Address, int], ...]
    """Where each piece lies, and its size in bytes."""

    @classmethod
    def of(cls, message: Message, pieces: Sequence[View], phase: Phase) -> CollectiveLaunch:
        width = message.dtype.itemsize
        places = ((Address(own.buffer, own.offset * width), own.elements * width) for own in pieces if own.elements)
        return cls(message, phase, tuple(places))

    @property
    def kernel(self) -> str:  # type: ignore[override]
        return self.phase

    @property
    def buffers(self) -> Sequence[str]:
        """It can fail, as a check can. Listing `STATUS` keeps every update in place after it."""
        return [GROUP, STATUS, *(address.buffer for address, _ in self.places)]

    def run(self, queue: Queue, buffers: Buffers) -> None:
        exchange: Exchange = buffers[GROUP]
        pieces = [Piece(buffers[buffer], offset, size) for (buffer, offset), size in self.places]
        if self.phase == "send":
            exchange.start(queue, self.message, pieces)
        elif self.phase == "send in place":
            exchange.start_in_place(self.message, *pieces)
        else:
            exchange.finish(queue, pieces)

    def relocated(self, moves: Moves) -> Launch:
        def moved(address: Address) -> Address:
            buffer, start = moves[address.buffer]
            return Address(buffer, start + address.offset)

        return replace(self, places=tuple((moved(address), size) for address, size in self.places))


_MESSAGES: WeakKeyDictionary[Primitive, tuple[Message, ...]] = WeakKeyDictionary()


def messages_of(primitive: Primitive) -> tuple[Message, ...]:
    """In the order in which it sends them."""
    if primitive not in _MESSAGES:
        halves = (own for own in primitive.launches if isinstance(own, CollectiveLaunch))
        _MESSAGES[primitive] = tuple(own.message for own in halves if own.phase != "receive")
    return _MESSAGES[primitive]
