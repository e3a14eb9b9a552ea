"""The interface that every back end implements."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import Array, DType
from ..core.errors import Cancelled, OutOfMemory, TensorwireError
from .attention import AttentionJob
from .concurrency import Footprints
from .sort_scan import Book, SortScanJob
from .sweep import Sweep

Memory = Any
"""One allocation, in whatever form its device keeps it."""
Buffers = Mapping[str, Memory]
Span = Callable[[], tuple[int, int]]
"""Once its queue has finished, gives the start and the end of some launches, in the device's nanoseconds."""


class Declined(Exception):
    """An implementation's reason for leaving a job to the next one in its list."""


class Queue(ABC):
    """Runs launches in order. One thread uses it at a time."""

    @abstractmethod
    def write(self, memory: Memory, offset: int, data: Array) -> None:
        """Copies bytes to the device, and returns when they are there."""

    @abstractmethod
    def read(self, memory: Memory, offset: int, into: Array) -> None:
        """Copies bytes from the device, and returns when they are here."""

    def start_write(self, memory: Memory, data: Array, offset: int = 0) -> None:
        """Queues a `write`. The bytes must stay as they are until it has run, as it has after `finish`."""
        self.write(memory, offset, data)

    def start_read(self, memory: Memory, into: Array, offset: int = 0) -> None:
        """Queues a `read`. The bytes are here after `finish`."""
        self.read(memory, offset, into)

    def marker(self) -> Callable[[], None]:
        """Submits all that is queued so far, and gives a function with which any thread can wait for it."""
        return lambda: None

    @abstractmethod
    def clear(self, memory: Memory, size: int) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Returns when everything queued has run."""

    def span(self, work: Callable[[], None]) -> Span | None:
        """Times what `work` queues, on a queue opened for profiling. The default suits queues that run at once."""
        start = time.perf_counter_ns()
        work()
        end = time.perf_counter_ns()
        return lambda: (start, end)


class Address(NamedTuple):
    buffer: str
    offset: int = 0
    """In bytes."""


Moves = Mapping[str, Address]
"""For each buffer of a launch, where its first byte is to lie."""


class Launch(ABC):
    """One kernel, with its sizes and the names of its buffers."""

    __slots__ = ()

    kernel: str

    @property
    @abstractmethod
    def buffers(self) -> Sequence[str]:
        """Those that it reads or writes."""

    @abstractmethod
    def run(self, queue: Queue, buffers: Buffers) -> None: ...

    @abstractmethod
    def relocated(self, moves: Moves) -> Launch:
        """The same kernel on other memory."""

    def wait_until_compiled(self) -> None:  # noqa: B027
        """Raises `Declined` if it did not compile, but the device would now choose another kernel."""


class PythonLaunch(Launch):
    """Calls a function on the queue's thread. It can be relocated if its buffers are arrays of bytes."""

    def __init__(self, kernel: str, function: Callable[[Queue, Buffers], None], buffers: Iterable[str]) -> None:
        self.kernel, self._function, self._buffers = kernel, function, tuple(filter(None, buffers))

    @property
    def buffers(self) -> Sequence[str]:
        return self._buffers

    def run(self, queue: Queue, buffers: Buffers) -> None:
        self._function(queue, buffers)

    def relocated(self, moves: Moves) -> Launch:
        moved = [moves[name].buffer for name in self._buffers]
        return PythonLaunch(self.kernel, lambda queue, buffers: self._function(queue, _Moved(buffers, moves)), moved)


class _Moved(dict[str, Memory]):
    def __init__(self, buffers: Buffers, moves: Moves) -> None:
        self._buffers, self._moves = buffers, moves

    def __missing__(self, name: str) -> Memory:
        buffer, offset = self._moves[name]
        return self.setdefault(name, self._buffers[buffer][offset:])


Addresses = Sequence[int]
"""The device's handle for each of a replay's buffers, in the order of its slots."""


class Halt:
    """A flag that stops a replay before its next launch. Native loops read it at `address`."""

    def __init__(self) -> None:
        self._word = array("q", [0])
        self.address = self._word.buffer_info()[0]

    @property
    def is_set(self) -> bool:
        return bool(self._word[0])

    def set(self) -> None:
        self._word[0] = 1

    def check(self) -> None:
        if self._word[0]:  # not as `Unavailable`, which a client would retry
            raise Cancelled("the server was stopped before this request had run")


NEVER = Halt()


class Replay:
    """Runs a primitive's launches. It holds no tensor's memory, so any number of streams may use it at once.

    This class calls each launch from Python. A back end may flatten its launches into a table, which a native loop
    walks without the GIL.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches
        self._slots: dict[str, int] = {}
        """The buffers that the native loop needs, each with its index in `Addresses`."""

    def addresses(self, buffers: Buffers, known: Addresses = ()) -> array[int]:
        """A copy of `known`, with these buffers filled in. Only the buffers that `items()` lists are visited."""
        addresses = array("Q", known or bytes(8 * len(self._slots)))
        for name, memory in buffers.items():
            if (slot := self._slots.get(name)) is not None:
                addresses[slot] = self._address(name, memory)
        return addresses

    def run(self, queue: Queue, buffers: Buffers, launches: range, halt: Halt, known: Addresses = ()) -> None:
        """`known` has the addresses of the buffers that `buffers` can look up but does not list."""
        addresses, index = self.addresses(buffers, known), launches.start
        if np.count_nonzero(np.frombuffer(addresses, np.uint64)) < len(addresses):
            raise KeyError(next(name for name, slot in self._slots.items() if not addresses[slot]))
        while (index := self._run_natively(queue, addresses, index, launches.stop, halt)) < launches.stop:
            halt.check()
            self._launches[index].run(queue, buffers)
            index += 1

    def prepare(self, launches: range) -> None:
        """Allocates now whatever running these launches would, so that they cannot fail for lack of memory."""

    def _slot(self, buffer: str) -> int:
        return self._slots.setdefault(buffer, len(self._slots))

    def _address(self, name: str, memory: Memory) -> int:
        raise NotImplementedError

    def _run_natively(self, queue: Queue, addresses: array[int], start: int, stop: int, halt: Halt) -> int:
        """Returns the index of the first launch that it did not run: `stop`, or one that is left to Python."""
        return start


class Cost(NamedTuple):
    """As `cost.py` counts it."""

    work: int = 0
    launches: int = 0


class Device(ABC):
    kind: str
    memory_bytes: int
    largest_allocation: int
    is_host: bool
    """Whether its memory is an array of bytes that the host can read and write."""
    overlaps_launches = False
    """Whether its replays run a program's independent launches side by side."""

    @property
    def configuration(self) -> object:
        """While this stays the same object, equal sweeps compile to equal launches."""
        return None

    @property
    def cost(self) -> Cost:
        """Of the build so far. Only the `Meter` that wraps the device during a build counts it."""
        return Cost()

    def charge(self, cost: Cost) -> None:  # noqa: B027
        """Counts launches that the build reuses as if it had compiled them."""

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def queue(self, profiling: bool = False) -> AbstractContextManager[Queue]:
        """Lends an idle queue."""

    @abstractmethod
    def staging(self) -> Array:
        """Host bytes that the device copies at full speed. They are reused once the caller drops them."""

    def host_memory(self, size: int) -> Array:
        """Room for one small transfer, which the device copies at full speed where it can. Never blocks."""
        return np.empty(size, np.uint8)

    def pinned_memory(self, size: int) -> Array:
        """New host memory that the device copies at full speed, for a caller that will keep it. May block."""
        return np.empty(size, np.uint8)

    def replay(self, launches: Sequence[Launch], footprints: Footprints) -> Replay:
        """Prepares compiled launches for being run many times."""
        return Replay(launches)

    def require_f64(self) -> None:  # noqa: B027
        """Raises `Unimplemented` if the device cannot compute in f64."""

    @property
    def has_cores(self) -> bool:
        """Whether it has tensor cores that its kernels use."""
        return False

    def has_cores_for(self, dtype: DType, multiply_adds: int) -> bool:
        """Whether a product of this size is several times faster if both of its operands have this dtype."""
        return False

    def arranged(self, sweep: Sweep, book: Book) -> list[Sweep]:
        """Any copies that repack a reduction's operands, then that sweep with its axes in the kernel's order."""
        return [sweep]

    @abstractmethod
    def parts(self, sweep: Sweep) -> int:
        """Into how many pieces to cut the rows of a sweep in plain loops. Depends on nothing but the sweep."""

    @abstractmethod
    def compile(self, sweep: Sweep) -> Launch:
        """Compiles a sweep without blocked views. If it has several parts, none of its reductions is nested."""

    def corrections(self, sweep: Sweep) -> list[Launch]:
        """Launches that follow a sweep with reductions, to mend the rare results that its fast kernel gets wrong."""
        return []

    def compile_independent(self, sweeps: Sequence[Sweep]) -> list[Launch]:
        """Compiles sweeps without reductions that may run in any order.

        A destination may be the memory of a source, where `in_place.Aliases` allows it.
        """
        return [self.compile(sweep) for sweep in sweeps]

    @abstractmethod
    def compile_sort_scan(self, job: SortScanJob, book: Book) -> list[Launch]:
        """Compiles a sort, a scan, a locate or an append."""

    def compile_attention(self, job: AttentionJob) -> list[Launch]:
        raise Declined("the device has no fused attention")

    def close(self) -> None:  # noqa: B027
        """Waits for what the device does in the background."""

    def diagnose(self, error: Exception) -> TensorwireError:
        """What an exception from this device means for the client."""
        if isinstance(error, MemoryError):
            return OutOfMemory("the device ran out of memory")
        return TensorwireError(f"the {self.kind} engine failed: {type(error).__name__}; the server's log has more")
