"""A batch (one `execute` request, as it is put together), and the client's record of the tensors that it touches."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.wire.framing import JSON_LENGTH_HEADER, MEDIA_TYPE, SEQUENCE_HEADER

from .._io.chunks import PIECE_BYTES, pieces_of
from .._transport.effects import Call, Flight

Label = str | Callable[[str], str]
"""Names a batch in its failure, as "step 7" does. A function turns the server's message into the whole one."""

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass(eq=False, slots=True)
class Outcome:
    """Whether a group of tensor values is valid. The values that one batch uploads share one, as do its results."""

    error: TensorwireError | None = None
    is_final: bool = False
    """Its batch has been answered, so `error` will not change."""


VALID = Outcome(is_final=True)
"""The outcome of values that were on the server already, which no request of this client can invalidate."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Slot:
    """A tensor's name on the server, with the state that it will have once the queued batches have run."""

    redefinitions: ClassVar[int] = 0
    """Rises whenever any tensor's descriptor or slot changes, so that one comparison shows that none has."""

    name: str
    desc: MemoryDesc
    workspace_key: str | None = None
    outcome: Outcome = VALID
    exists: bool = False
    """Whether the server has it now."""
    writer: Batch | None = None
    users: dict[StreamState, Batch] = field(default_factory=dict)
    """On each stream, the last batch that reads or writes it."""

    is_bound: bool = False
    """It is in a `Binding`, whose calls do not keep `writer` and `users` up to date."""
    prefetch: Prefetch | None = None
    is_fetched: bool = False
    """Whether the user has read it."""

    def define(self, desc: MemoryDesc, outcome: Outcome, workspace_key: str | None = None) -> None:
        """Records that the tensor gets a new value."""
        before, self.desc, self.outcome, self.workspace_key = self.desc, desc, outcome, workspace_key
        if desc is not before and desc != before:
            Slot.redefinitions += 1

    def is_needed_after(self, batch: Batch | None) -> bool:
        """Batches in flight on the stream of `batch` do not count, since the server accepts it only after them."""
        for user in self.users.values():
            if not (user is batch or user.is_done or (batch and user.call and user.stream is batch.stream)):
                return True
        return False


class Prefetch(NamedTuple):
    """Where a tensor's value arrives, if the batch that computes it also fetches it."""

    batch: Batch
    arrays: list[Array]
    place: int


@dataclass(eq=False)
class StreamState:
    """The client's record of a stream: its last batch, its sequence number, and any failure to report."""

    path: str
    lock: Any
    """Held while a request is being sent, or its answer awaited."""
    sequence: int = 0
    """The last sequence number used."""
    last: Batch | None = None
    numbered: list[Batch] = field(default_factory=list)
    """The batches that were last given sequence numbers, in order."""
    failure: TensorwireError | None = None
    """The first failure that has not been raised to a caller."""
    deadline_seconds: float | None = None
    may_be_running: bool = False
    """Whether its last answer may have come before the end of a step, which could then still fail."""

    def unanswered(self) -> list[Batch]:
        """The batches that have been sent, or may have been, oldest first."""
        return [batch for batch in self.numbered if batch.call]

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
    """The bytes as laid out, or the caller's own array, which is borrowed until the caller's method returns."""
    fields: dict[str, Any]
    """Its entry in the request's `inputs`."""
    is_temporary: bool = False
    """Only one op reads it, and the same request frees it."""

    def copied(self) -> Upload:
        return (
            self
            if isinstance(self.source, bytes)
            else self._replace(source=b"".join(pieces_of(self.source, self.desc)))
        )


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


@dataclass(eq=False, slots=True)
class Binding:
    """The arguments that are the same at every call of a program. The server remembers their names under `name`.

    A call then costs the same for any number of them. The queue looks at their slots only at the first call, and after
    other work has written a bound tensor.
    """

    name: str
    args: dict[str, str]
    json_bytes: int
    reads: list[Slot]
    writes: list[Slot]
    is_sent: bool = False
    checked_at: int = -1
    """The queue's count of disturbances when it last looked at these slots."""
    unsettled: list[Outcome] = field(default_factory=list)
    """The outcomes of their values that were not final then."""


class Op(NamedTuple):
    primitive: Reference
    args: dict[str, str]
    binding: Binding | None = None

    def to_json(self) -> dict[str, Any]:
        """Includes the bound arguments the first time."""
        fields: dict[str, Any] = {"primitive": self.primitive.value, "args": self.args}
        if binding := self.binding:
            fields["call"] = binding.name
            if not binding.is_sent:
                fields["bind"], binding.is_sent = binding.args, True
        return fields


@dataclass(eq=False, slots=True)
class Batch:
    """Uploads, ops, fetches and frees that go to one stream as one request."""

    stream: StreamState
    after: list[Batch]
    """The batches that the server must have accepted first."""
    uploads: list[Upload] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    pins: set[Reference] = field(default_factory=set)
    """The pinned primitives that its ops name. Holding them keeps them pinned."""
    operands: list[Slot] = field(default_factory=list)
    """Held so that a name whose handles were dropped keeps its slot. A new slot would not know of this use."""
    handles: list[object] = field(default_factory=list)
    """Holds the handles of its bound tensors, which are therefore not freed before it has run."""
    results: list[Slot] = field(default_factory=list)
    fetches: list[Slot] = field(default_factory=list)
    frees: list[Slot] = field(default_factory=list)
    dropped: list[Slot] = field(default_factory=list)
    """Tensors that Python has dropped, which this request frees too."""
    temporaries: list[Slot] = field(default_factory=list)
    """Its calls' own inputs and outputs, which exist only during this request."""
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
    label: Label | None = None
    """The failure of a batch that has one is kept until a caller has seen it."""
    sequence: int = 0
    call: Call | None = None
    """Set until its answer arrives. A retry must send exactly these bytes."""
    attempts: int = 0
    """How many times that call has been sent."""
    flight: Flight | None = None
    """The first attempt, if its answer has not been asked for yet."""
    failure: TensorwireError | None = None
    is_sealed: bool = False
    """It takes no more work."""
    is_awaited: bool = False
    """It is never sent with `"wait": false`, whoever sends it."""
    is_cancelled: bool = False
    is_done: bool = False

    @property
    def may_answer_early(self) -> bool:
        """A step may, unless the next one's deadline would then run out behind it."""
        return bool(self.label and self.fetches and not self.stream.deadline_seconds)

    def written(self) -> set[Slot]:
        return {upload.slot for upload in self.uploads}.union(self.results)

    def drop_computation(self) -> None:
        self.ops, self.operands, self.handles, self.results, self.fetches = [], [], [], [], []
        self.uploads = [upload for upload in self.uploads if not upload.is_temporary]
        self.temporaries, self.needs, self.pins = [], set(), set()

    def copy_borrowed(self) -> None:
        """Lets the caller change its arrays, although the batch may have to be sent again."""
        uploads = self.uploads  # which `call` sends from
        uploads[:] = map(Upload.copied, uploads)

    def encode(self, wait: bool, profile: bool = False) -> Call:
        fields: dict[str, Any] = {
            "inputs": [upload.fields for upload in self.uploads],
            "ops": [op.to_json() for op in self.ops],
            "fetch": [slot.name for slot in self.fetches],
            "free": [slot.name for slot in self.temporaries + self.frees + self.dropped],
            "wait": "fetch" if self.may_answer_early else wait or bool(self.fetches),
        }
        if profile and self.ops:
            fields |= {"wait": True, "profile": True}
        head, uploads = _dumps(fields).encode(), self.uploads
        size = len(head) + sum([upload.desc.size_bytes for upload in uploads])

        def pieces() -> Iterator[bytes | memoryview]:
            self.attempts += 1
            yield head
            for _, desc, source, *_ in uploads:
                if not isinstance(source, bytes):
                    yield from pieces_of(source, desc)
                elif len(source) <= PIECE_BYTES:
                    yield source
                else:
                    view = memoryview(source)
                    yield from (view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES))

        headers = {
            "Content-Type": MEDIA_TYPE,
            "Content-Length": str(size),
            "Accept": MEDIA_TYPE,
            JSON_LENGTH_HEADER: str(len(head)),
            SEQUENCE_HEADER: str(self.sequence),
        }
        if self.stream.deadline_seconds and (self.ops or self.fetches):
            headers["Tensorwire-Deadline"] = repr(self.stream.deadline_seconds)
        return Call("POST", f"{self.stream.path}/execute", headers, pieces)

    def release(self) -> None:
        """Marks it done and drops its contents. Slots refer to batches, and must not keep all history alive."""
        self.is_done = self.uploaded.is_final = self.computed.is_final = True
        self.after, self.uploads, self.frees, self.dropped, self.arrays, self.call = [], [], [], [], [], None
        self.drop_computation()
