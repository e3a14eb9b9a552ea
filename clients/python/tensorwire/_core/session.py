"""The part of a session that tensors, streams, primitives and traces need. The public `Session` extends it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs.functions import Scalar

from .._requests.batch import Slot
from .._requests.pins import Built
from .._requests.queue import Queue
from .._transport.effects import Steps
from .modes import Handle, Mode
from .randomness import Randomness
from .state_names import StateNames

T = TypeVar("T")
Owned = TypeVar("Owned", bound="TensorHandle[Any]")


class Dispatcher(ABC, Generic[T]):
    """Takes ops on tensors of type `T`, and either queues them or records them in a trace. `Scope` extends it."""

    @abstractmethod
    def run(self, op: Descriptor | Operation, args: Mapping[str, Any], detach: bool = False) -> dict[str, T]:
        """Runs one op, and returns its outputs and its `inout` arguments."""

    @abstractmethod
    def constant(self, values: Any, desc: MemoryDesc) -> T:
        """A tensor with these values."""

    @abstractmethod
    def fed(self, feed: Any) -> T:
        """A tensor that takes the current value of a `scope.Feed` at each run."""

    @abstractmethod
    def tensor(self, value: Any) -> T:
        """Makes a tensor of an array or a number."""

    @abstractmethod
    def operand(self, value: Any) -> T | Scalar:
        """Makes a tensor of an array. A number stays a number, since it takes the dtype of the other operand."""

    @abstractmethod
    def dropout_arguments(self, probability: float | T) -> dict[str, T]:
        """The probability, seed and offset for one op with dropout."""

    @abstractmethod
    def assign(self, target: Any, value: Any) -> None:
        """Overwrites the tensor `target`."""

    @abstractmethod
    def run_as_program(self, body: Callable[[], Any]) -> Any:
        """Calls `body`, and makes one program of its ops."""


class SessionCore(Handle[Mode], ABC):
    """Holds a session's request queue, built primitives and random state, and knows where its ops go."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._built = queue.pins.built
        self._randomness = Randomness()
        self._state_names = StateNames()

    @property
    @abstractmethod
    def _scope(self) -> Dispatcher[Any]:
        """The trace that is being recorded, or else the queue."""

    def _built_for(self, operation: Operation) -> Steps[Built]:
        """Builds on the server, unless that was done. The id stays pinned while the operation or the result is held."""
        return self._queue.pins.build(operation)

    def _program_cache(self, capacity: int) -> LRU[Any, Any]:
        """A cache of programs by shape. It drops its older entries, and so their constants, if memory runs out."""
        cache: LRU[Any, Any] = LRU(capacity)
        self._queue.sender.watch(cache)
        return cache

    def _own(self, tensor: Owned) -> Owned:
        """Returns `tensor`, after checking that it is a tensor of this session."""
        if not isinstance(tensor, TensorHandle) or tensor._session is not self:
            raise InvalidArguments(f"{brief(tensor)} is no tensor of this session")
        return tensor


class TensorHandle(Handle[Mode]):
    """What a session needs to know of a `Tensor`: whose it is, and its name on the server."""

    __slots__ = ("__weakref__", "_queue", "_session", "_slot")

    def __init__(self, session: SessionCore[Mode], slot: Slot) -> None:
        self._session = session
        self._queue = session._queue
        self._slot = slot
