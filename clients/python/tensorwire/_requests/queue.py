"""Gathers uploads, ops and fetches into batches, and works out which batch must follow which."""

from __future__ import annotations

import itertools
import secrets
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import Cancelled, InvalidArguments, TensorNotFound, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import WORKSPACE, Operation
from tensorwire_engine.wire.request import check_name

from .._io.chunks import PIECE_BYTES, pieces_of
from .._transport.drivers import Driver
from .._transport.effects import Call, Steps
from .._transport.retry import Endpoint
from .batch import (
    VALID,
    Batch,
    Binding,
    Label,
    Op,
    Outcome,
    Prefetch,
    Reference,
    Slot,
    StreamState,
    Upload,
    checked_deadline,
)
from .limits import ENVELOPE_BYTES, TEMPORARY_JSON_BYTES, Limits, Load
from .pins import Pins
from .sender import Sender

UNNAMED = "_tw."
"""The prefix of the names that the SDK generates for unnamed tensors."""
DEFAULT_STREAM = "default"

_IS_BOUND, _OUTCOME = attrgetter("is_bound"), attrgetter("outcome")


class BoundOp(NamedTuple):
    """One call of a program, with all that goes in the same request."""

    op: Op
    uploads: list[Upload]
    """Its temporary inputs."""
    reads: list[Slot]
    """The other tensors that it reads and that are not bound."""
    updates: list[Slot]
    """Those among `reads` that it also writes."""
    outputs: list[Slot]
    """New tensors that stay on the server."""
    fetches: list[Slot]
    """Outputs to fetch. One that is not among `outputs` is temporary."""
    handles: object
    """Whatever keeps the bound tensors alive."""


class Queue:
    """A session's work that has not been answered yet. Thread-safe."""

    def __init__(
        self,
        driver: Driver,
        endpoint: Endpoint,
        path: str,
        limits: Mapping[str, Any],
        engine: str,
        deadline_seconds: float | None,
    ) -> None:
        self._deadline_seconds = checked_deadline(deadline_seconds)
        self.driver = driver
        self.endpoint = endpoint
        self.path = path
        self.prefix = f"{UNNAMED}{secrets.token_urlsafe(6)}."
        self.streams: dict[str, StreamState] = {}
        self.default_stream = self.stream(DEFAULT_STREAM)
        self._lock = threading.Lock()
        self._named: WeakValueDictionary[str, Slot] = WeakValueDictionary()
        self._numbers = itertools.count()
        self._full: list[Batch] = []
        self._last_bound: Batch | None = None
        """The last batch with a bound call. It stands for the last user of every bound tensor."""
        self._disturbances = 0
        """Counts the times that other work has written a bound tensor, or has read one on another stream."""
        self.limits = Limits(limits, engine)
        self.pins = Pins(endpoint, path)
        self.sender = Sender(endpoint, path, self.pins, self._lock, self.limits.garbage_json_bytes)

    def stream(self, name: str) -> StreamState:
        fresh = StreamState(
            f"{self.path}/streams/{name}", self.driver.new_lock(), deadline_seconds=self._deadline_seconds
        )
        return self.streams.setdefault(name, fresh)

    def slot(self, desc: MemoryDesc, name: str | None = None) -> Slot:
        """A name in use keeps its slot, and its descriptor until it is written."""
        if name is None:
            return Slot(f"{self.prefix}{next(self._numbers):x}", desc)
        if check_name(name).startswith(UNNAMED):
            raise InvalidArguments(f"names that start with {UNNAMED} are the SDK's own; got {brief(name)}")
        with self._lock:
            return self._named.setdefault(name, Slot(name, desc))

    def found(self, name: str, desc: MemoryDesc) -> Slot:
        """The slot of a tensor that the server has listed."""
        slot = self.slot(desc, name)
        with self._lock:
            if slot.writer is None or slot.writer.is_done:
                slot.define(desc, VALID)
                slot.exists = True
                self._disturbances += slot.is_bound
        return slot

    def note_redefinition(self) -> None:
        """Call this after giving a handle another slot, or a slot another outcome."""
        with self._lock:
            self._disturbances += 1
            Slot.redefinitions += 1

    def bind(self, operation: Operation, slots: Mapping[str, Slot]) -> Binding:
        """Binds some of the operation's inputs, for calls on the default stream."""
        names = {argument: slot.name for argument, slot in slots.items()}
        writes = [slot for argument, slot in slots.items() if argument in operation.written]
        for slot in slots.values():
            slot.is_bound = True
        name = f"{self.prefix}{next(self._numbers):x}"
        return Binding(name, names, ENVELOPE_BYTES + _json_bytes(names), list(slots.values()), writes)

    def upload(self, stream: StreamState, slot: Slot, desc: MemoryDesc, values: Array) -> Steps[None]:
        """Queues a copy of a small array, or sends a large one now. Either way the caller may then reuse `values`."""
        if desc.size_bytes <= PIECE_BYTES:
            return self.upload_copy(stream, slot, desc, values)
        self.limits.check_upload(desc, values)
        batch = self._add_upload(stream, _upload(slot, desc, values), alone=True)
        try:
            yield from self.sender.deliver(batch)
        except BaseException:
            self.sender.withdraw_upload(batch, is_named=not slot.name.startswith(UNNAMED))
            raise
        self.sender.report(batch)

    def upload_copy(self, stream: StreamState, slot: Slot, desc: MemoryDesc, values: Array) -> None:
        self.limits.check_upload(desc, values)
        self._add_upload(stream, _upload(slot, desc, b"".join(pieces_of(values, desc))))

    def execute(
        self, stream: StreamState, primitive: Reference, operation: Operation, slots: Mapping[str, Slot]
    ) -> Batch:
        """Queues one op, and returns its batch. `slots` has a slot for every argument."""
        names = {argument: slots[argument].name for argument in operation.arguments}
        reads, writes = [*map(slots.__getitem__, operation.inputs)], [*map(slots.__getitem__, operation.written)]
        json_bytes = ENVELOPE_BYTES + primitive.json_bytes + _json_bytes(names)
        with self._lock:
            batch = self._batch(stream, reads, writes, Load(json_bytes, primitive=primitive))
            batch.ops.append(Op(primitive, names))
            batch.operands += reads
            batch.results += writes
            for argument, desc in operation.outputs.items():
                slots[argument].define(desc, batch.computed, operation.workspace_key if argument == WORKSPACE else None)
        return batch

    def call(self, call: BoundOp, label: Label | None = None) -> tuple[Batch, list[Array]]:
        """Queues a bound call on the default stream. Gives its batch, and the list that receives what it fetches."""
        op, uploads, reads, updates, outputs, fetches, handles = call
        assert op.binding
        temporaries = [upload.slot for upload in uploads] + [slot for slot in fetches if slot not in outputs]
        json_bytes = op.primitive.json_bytes + op.binding.json_bytes + _json_bytes(op.args)
        json_bytes += (len(uploads) + len(fetches)) * TEMPORARY_JSON_BYTES
        load = Load(json_bytes, sum([upload.desc.size_bytes for upload in uploads]), len(uploads), op.primitive)
        with self._lock:
            batch = self._batch(self.default_stream, reads, updates + outputs, load, binding=op.binding)
            batch.ops.append(op)
            batch.handles.append(handles)
            batch.uploads += uploads
            batch.temporaries += temporaries
            batch.operands += reads
            batch.results += outputs
            for slot in outputs:
                slot.outcome = batch.computed
            if fetches or label:
                batch.fetches, batch.label, batch.is_sealed, batch.is_awaited = fetches, label, True, True
            self._last_bound = batch
            return batch, batch.arrays

    def fetch(self, slots: Sequence[Slot], chosen: StreamState | None = None) -> Steps[list[Array]]:
        for slot in slots:
            slot.is_fetched = True
        if prefetches := _prefetches(slots):
            for batch, _, _ in prefetches:
                yield from self.sender.deliver(batch)
                self.sender.report(batch)
            return [values[place].copy() for _, values, place in prefetches]
        arrays: list[Array] = []
        names_a_batch = self.limits.most_fetches(max(len(slot.name) for slot in slots))
        for start in range(0, len(slots), names_a_batch):
            group = slots[start : start + names_a_batch]
            with self._lock:
                stream = chosen or (group[0].writer.stream if group[0].writer else self.default_stream)
                batch = self._batch(stream, group, (), Load(sum(len(slot.name) + 3 for slot in group)))
                batch.fetches, batch.is_sealed = list(group), True
                fetched = batch.arrays
            yield from self.finish(batch)
            arrays += fetched
        return arrays

    def free(self, slot: Slot) -> Steps[None]:
        with self._lock:
            batch = self._batch(
                slot.writer.stream if slot.writer else self.default_stream, (), [slot], Load(), alone=True
            )
            batch.frees.append(slot)
            slot.outcome = Outcome(TensorNotFound(f"tensor {brief(slot.name)} was freed"))
        yield from self.finish(batch)

    def flush(self, streams: Collection[StreamState]) -> Steps[None]:
        """Returns once the server has accepted all that is queued."""
        for stream in streams:
            if batch := stream.last:
                yield from self.sender.deliver(batch, wait=False)
            self.sender.report_stream(stream)

    def hand_over(self, streams: Collection[StreamState]) -> Steps[None]:
        """`flush` for the user. It reads no answer of a call in flight, which would come only once that has run."""
        for stream in streams:
            if stream.last and any(batch.flight and batch.is_awaited for batch in stream.unanswered()):
                yield from self.send_ahead(stream.last)
            else:
                yield from self.flush([stream])
        if self.default_stream in streams:
            self.sender.report_unseen()

    def wait(self, streams: Collection[StreamState]) -> Steps[None]:
        if len(streams) > 1:
            yield from self.flush(streams)
        for stream in streams:
            with self._lock:
                batch = self._batch(stream, (), (), Load())
                batch.is_sealed = batch.is_awaited = True
            yield from self.finish(batch)

    def cancel(self, streams: Collection[StreamState]) -> Steps[None]:
        """Cancels the ops that have not started, here and on the server, and waits for those that have."""
        for stream in streams:
            yield from self.sender.cancel(stream)
        for stream in streams:
            with suppress(Cancelled):  # takes the server's report, which would else fail the next request
                yield from self.endpoint.exchange(Call("POST", f"{stream.path}/wait", {}), is_replayed=True)
            with suppress(Cancelled):
                yield from self.wait([stream])

    def seal(self, stream: StreamState) -> None:
        """Ends the stream's current batch, so that later work and the work queued so far cannot fail each other."""
        with self._lock:
            if stream.last:
                stream.last.is_sealed = True

    @contextmanager
    def boundary(self, gate: Batch) -> Iterator[list[Batch]]:
        """Makes all later work follow `gate`, and gives each stream's last batch. Nothing is queued meanwhile."""
        with self._lock:
            earlier = [stream.last for stream in self.streams.values() if stream.last]
            for batch in earlier:
                batch.is_sealed = True
            for stream in self.streams.values():
                stream.last = Batch(stream, [gate, stream.last] if stream.last else [gate])
            yield earlier

    @property
    def is_idle(self) -> bool:
        """Whether all that was queued on the default stream has been answered."""
        return (last := self.default_stream.last) is None or last.is_done

    @property
    def has_full_batches(self) -> bool:
        return bool(self._full)

    def send_full_batches(self) -> Steps[None]:
        for batch in list(self._full):
            yield from self.sender.deliver(batch)
            with self._lock:
                self._full = [full for full in self._full if not full.is_done]
            self.sender.report_stream(batch.stream)

    def finish(self, batch: Batch) -> Steps[None]:
        """Sends the batch, waits until it has run, and raises the stream's first failure."""
        if self.driver.blocks and not batch.call and batch.stream.unanswered():  # it need not wait for their answers
            yield from self.sender.post(batch, wait=True)
        yield from self.sender.deliver(batch)
        self.sender.report(batch)

    def send_ahead(self, batch: Batch) -> Steps[None]:
        """Sends the batch without waiting for it to run, and on a blocking session without waiting for an answer."""
        send = self.sender.post if self.driver.blocks else self.sender.deliver
        yield from send(batch, wait=False)
        if batch.stream.failure:
            self.sender.report_stream(batch.stream)

    def finish_labelled(self) -> Steps[None]:
        """Waits for the batches that have a label, and raises any failure of theirs that no caller has seen."""
        yield from self.await_labelled()
        self.sender.report_unseen()

    def await_labelled(self) -> Steps[None]:
        """Waits for the batches that have a label. Their failures stay for `finish_labelled` to raise."""
        batch = self.default_stream.last
        while batch and not (batch.is_done or batch.label):
            batch = next((earlier for earlier in batch.after if earlier.stream is batch.stream), None)
        if batch and not batch.is_done:
            yield from self.sender.deliver(batch)
        if self.default_stream.may_be_running:
            with self._lock:
                batch = self._batch(self.default_stream, (), (), Load(), alone=True)
                batch.label, batch.is_awaited, batch.stream.may_be_running = "the last step", True, False
            yield from self.sender.deliver(batch)

    def _add_upload(self, stream: StreamState, upload: Upload, *, alone: bool = False) -> Batch:
        slot, desc = upload.slot, upload.desc
        json_bytes = ENVELOPE_BYTES + len(slot.name) + 20 * len(desc.dims) + len(desc.format or "")
        with self._lock:
            for user in slot.users.get(stream), self._last_bound if slot.is_bound else None:
                if user:  # a request uploads first, which would overtake that use
                    user.is_sealed = True
            batch = self._batch(stream, (), [slot], Load(json_bytes, desc.size_bytes, 1), alone=alone)
            batch.uploads.append(upload)
            slot.define(desc, batch.uploaded)
        return batch

    def _batch(
        self,
        stream: StreamState,
        reads: Collection[Slot],
        writes: Collection[Slot],
        load: Load,
        *,
        binding: Binding | None = None,
        alone: bool = False,
    ) -> Batch:
        """Finds or starts the batch for work on these slots, and records the work's size and dependencies in it."""
        self.driver.check_open()
        is_elsewhere = stream is not self.default_stream
        disturbs_bindings = any(map(_IS_BOUND, writes)) or (is_elsewhere and any(map(_IS_BOUND, reads)))
        if binding and binding.checked_at != self._disturbances:
            binding.unsettled = list({slot.outcome for slot in binding.reads})
            reads, writes = [*reads, *binding.reads], [*writes, *binding.writes]
        outcomes = dict.fromkeys([*map(_OUTCOME, reads), *(binding.unsettled if binding else ())])
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error._copy()
        if binding:
            binding.unsettled = [outcome for outcome in binding.unsettled if not outcome.is_final]
            binding.checked_at = self._disturbances
        self._disturbances += disturbs_bindings

        elsewhere = _dependencies_on_other_streams(stream, reads, writes) if len(self.streams) > 1 else []
        if disturbs_bindings and is_elsewhere and self._last_bound and not self._last_bound.is_done:
            elsewhere.append(self._last_bound)
        for other in elsewhere:  # a batch that others wait for takes no more work, so no two wait for each other
            other.is_sealed = True

        batch = stream.last
        if batch and not batch.is_sealed and not self.limits.has_room(batch, load):
            batch.is_sealed = True
            self._full.append(batch)
        if batch is None or batch.is_sealed or alone:
            if batch:
                batch.is_sealed = True
            batch = stream.last = Batch(stream, [batch] if batch else [], is_sealed=alone)
        batch.after += elsewhere
        load.add_to(batch)
        batch.needs.update(outcomes)
        for slot in reads:
            slot.users[stream] = batch
        for slot in writes:
            slot.writer = slot.users[stream] = batch
        return batch


def _upload(slot: Slot, desc: MemoryDesc, source: bytes | Array) -> Upload:
    return Upload(slot, desc, source, {"name": slot.name, **desc.to_json()})


def _json_bytes(names: dict[str, str]) -> int:
    return len("".join(names)) + len("".join(names.values())) + 6 * len(names)


def _prefetches(slots: Sequence[Slot]) -> list[Prefetch]:
    """None at all, unless the current value of every slot was fetched by the batch that computed it."""
    current = [slot.prefetch for slot in slots if slot.prefetch and slot.prefetch.batch is slot.writer]
    return current if len(current) == len(slots) else []


def _dependencies_on_other_streams(
    stream: StreamState, reads: Collection[Slot], writes: Collection[Slot]
) -> list[Batch]:
    earlier = {slot.writer for slot in reads}.union(*(slot.users.values() for slot in writes))
    return [other for other in earlier if other and other.stream is not stream and not other.is_done]
