"""A batch (one `execute` request, as it is put together), and the client's record of the tensors that it touches."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.wire.framing import JSON_LENGTH_HEADER, MEDIA_TYPE, SEQUENCE_HEADER

from .._io.chunks import PIECE_BYTES, pieces_of
from .._transport.effects import Call

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(eq=False, slots=True)
class Outcome:
    """Whether a group of tensor values is valid. The values that one batch uploads share one, as do its results."""

    error: TensorwireError | None = None


VALID = Outcome()
"""The outcome of values that were on the server already, which no request of this client can invalidate."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Slot:
    """A tensor's name on the server, with the state that it will have once the queued batches have run."""

    name: str
    desc: MemoryDesc
    workspace_key: str | None = None
    outcome: Outcome = VALID
    exists: bool = False
    """Whether the server has it now."""
    writer: Batch | None = None
    users: dict[StreamState, Batch] = field(default_factory=dict)
    """On each stream, the last batch that reads or writes it."""

    def is_needed_after(self, batch: Batch | None) -> bool:
        for user in self.users.values():  # noqa: SIM110 (a generator would take thrice as long)
            if user is not batch and not user.is_done:
                return True
        return False


@dataclass(eq=False)
class StreamState:
    """The client's record of a stream: its last batch, its sequence number, and any failure to report."""

    path: str
    lock: Any
    """Held while a request is on its way, so that only one is unanswered."""
    sequence: int = 0
    """The last sequence number used."""
    last: Batch | None = None
    failure: TensorwireError | None = None
    """The first failure that has not been raised to a caller."""
    deadline_seconds: float | None = None

    def catch_up(self, stream: Mapping[str, Any]) -> None:
        """Advances past the sequence numbers that other clients have used, given the server's view of the stream."""
        self.sequence = max(self.sequence, stream["sequence"] or 0)


def checked_deadline(seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise InvalidArguments(f"deadline_seconds needs a positive number or None, got {brief(seconds)}")
    return seconds and float(seconds)


class Upload(NamedTuple):
    slot: Slot
    desc: MemoryDesc
    source: bytes | Array
    """The bytes as laid out, or the caller's own large array, which is borrowed until it has been sent."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Reference:
    """How an op names its primitive: by a pinned id, or by its descriptor, which saves an eager op a round trip."""

    value: str | dict[str, Any]
    json_bytes: int
    work: int = 0
    """As the server counts it against its limit for one request."""
    launches: int = 0
    """As the server counts them against `max_built_launches`."""
    descriptor: Descriptor | None = None
    """For a pinned id: what to build again, if the session loses the pin."""


@dataclass(eq=False)
class Batch:
    """Uploads, ops, fetches and frees that go to one stream as one request."""

    stream: StreamState
    after: list[Batch]
    """The batches that the server must have accepted first."""
    uploads: list[Upload] = field(default_factory=list)
    ops: list[dict[str, Any]] = field(default_factory=list)
    """As JSON."""
    pins: set[Reference] = field(default_factory=set)
    """The pinned primitives that its ops name. Holding them keeps them pinned."""
    operands: list[Slot] = field(default_factory=list)
    """Held so that a name whose handles were dropped keeps its slot. A new slot would not know of this use."""
    results: list[Slot] = field(default_factory=list)
    fetches: list[Slot] = field(default_factory=list)
    frees: list[Slot] = field(default_factory=list)
    dropped: list[Slot] = field(default_factory=list)
    """Tensors that Python has dropped, which this request frees too."""
    needs: set[Outcome] = field(default_factory=set)
    """The outcomes of the values that it reads."""
    uploaded: Outcome = field(default_factory=Outcome)
    computed: Outcome = field(default_factory=Outcome)
    arrays: list[Array] = field(default_factory=list)
    """Receives the fetched values. The caller holds on to this list."""
    json_bytes: int = 0
    """An upper bound."""
    tensor_bytes: int = 0
    work: int = 0
    launches: int = 0
    call: Call | None = None
    """Set until its answer arrives. A retry must send exactly these bytes."""
    attempts: int = 0
    """How many times that call has been sent."""
    failure: TensorwireError | None = None
    is_sealed: bool = False
    """It takes no more work."""
    is_awaited: bool = False
    """Its answer must say that it has run, whoever sends it."""
    is_done: bool = False

    def written(self) -> set[Slot]:
        return {upload.slot for upload in self.uploads}.union(self.results)

    def drop_computation(self) -> None:
        self.ops, self.operands, self.results, self.fetches, self.needs = [], [], [], [], set()
        self.pins = set()

    def encode(self, sequence: int, wait: bool, profile: bool = False) -> Call:
        fields: dict[str, Any] = {
            "inputs": [{"name": slot.name, **desc.to_json()} for slot, desc, _ in self.uploads],
            "ops": self.ops,
            "fetch": [slot.name for slot in self.fetches],
            "free": [slot.name for slot in self.frees + self.dropped],
            "wait": wait or bool(self.fetches),
        }
        if profile and self.ops:
            fields |= {"wait": True, "profile": True}
        head = _dumps(fields).encode()
        uploads = tuple(self.uploads)
        size = len(head) + sum(upload.desc.size_bytes for upload in uploads)

        def pieces() -> Iterator[bytes | memoryview]:
            self.attempts += 1
            gathered = [head]
            for _, desc, source in uploads:
                if isinstance(source, bytes) and len(source) <= PIECE_BYTES:
                    gathered.append(source)
                    continue
                yield b"".join(gathered)
                gathered = []
                if isinstance(source, bytes):
                    yield from (source[start : start + PIECE_BYTES] for start in range(0, len(source), PIECE_BYTES))
                else:
                    yield from pieces_of(source, desc)
            yield b"".join(gathered)

        headers = {
            "Content-Type": MEDIA_TYPE,
            "Content-Length": str(size),
            "Accept": MEDIA_TYPE,
            JSON_LENGTH_HEADER: str(len(head)),
            SEQUENCE_HEADER: str(sequence),
        }
        if self.stream.deadline_seconds and (self.ops or self.fetches):
            headers["Tensorwire-Deadline"] = repr(self.stream.deadline_seconds)
        return Call("POST", f"{self.stream.path}/execute", headers, pieces)

    def release(self) -> None:
        """Marks it done and drops its contents. Slots refer to batches, and must not keep all history alive."""
        self.is_done = True
        self.drop_computation()
        self.after, self.uploads, self.frees, self.dropped, self.arrays, self.call = [], [], [], [], [], None
