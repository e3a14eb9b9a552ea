"""Calls a built program again and again, at a cost that does not grow with the number of its weights."""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import Operation

from .._io.arrays import as_argument
from .._io.chunks import pieces_of
from .._requests.batch import Batch, Binding, Label, Op, Prefetch, Reference, Slot, Upload
from .._requests.queue import BoundOp
from .scope import AnyTensor, Feed
from .session import SessionCore
from .tensor import Tensor

_FEW_TENSORS = 8
"""Binding no more of a call's tensor arguments than this would save nothing."""
_PACKERS = {
    dtype: struct.Struct(code).pack for dtype, code in ((DType.F32, "<f"), (DType.F64, "<d"), (DType.S64, "<q"))
}


class Run(NamedTuple):
    """One queued call."""

    batch: Batch
    tensors: dict[str, AnyTensor]
    """The outputs that stay on the server."""
    arrays: list[Array] | None
    """Receives the outputs that are not deferred, in the operation's order. None if the call fetches nothing."""


class BoundProgram:
    """A built program, with the tensors and the feeds that every call gives it."""

    def __init__(
        self,
        session: SessionCore[Any],
        operation: Operation,
        primitive: Reference,
        held: Mapping[str, AnyTensor],
        feeds: Mapping[str, Feed],
        arrays: list[str],
    ) -> None:
        """`arrays` names the inputs that each call gives as arrays. The caller has checked every descriptor."""
        self.operation = operation
        self._session, self._queue = session, session._queue
        self._primitive = primitive
        self._held, self._feeds = dict(held), feeds
        self._held_slots = {argument: tensor._slot for argument, tensor in held.items()}
        self._binding = self._queue.bind(operation, self._held_slots), dict[str, Slot]()
        """With the tensor arguments that it includes."""
        self._last_slots: dict[str, Slot] | None = None
        self._last_outputs: list[Slot] = []
        inputs = {argument: operation.inputs[argument] for argument in (*feeds, *arrays)}  # small ones first
        self._fits = self._queue.limits.fits_one_request(inputs.values(), len(operation.outputs))
        # A call that fetches ends its request. So its temporaries can have the same names every time, which saves the
        # server from checking the same request again.
        self._temporaries = {name: self._queue.slot(desc) for name, desc in (inputs | operation.outputs).items()}
        self._fields = {name: desc.to_json() for name, desc in inputs.items()}

    @property
    def are_outputs_read(self) -> bool:
        """Whether the user has read all that the last call kept on the server, and so will likely do so again."""
        return bool(self._last_outputs) and all(slot.is_fetched for slot in self._last_outputs)

    def queue(
        self,
        tensors: Mapping[str, AnyTensor],
        arrays: Mapping[str, Array],
        *,
        keep: bool = True,
        fetch: bool = False,
        deferred: Collection[str] = (),
        borrow: bool = False,
        label: Label | None = None,
    ) -> Run:
        """Queues one call. Its outputs stay on the server with `keep`, and come back with the answer with `fetch`.

        The `deferred` ones only stay there, so that the answer need not wait for them.
        With `borrow` the arrays are sent from where they lie. The caller must then call the batch's `copy_borrowed`
        before it lets the user change them. Where the server's limits allow no `fetch`, the outputs are kept instead.
        """
        queue, operation = self._queue, self.operation
        for argument, array in arrays.items():
            queue.limits.check_upload(operation.inputs[argument], array)
        if self._fits:
            uploads = self._uploads(arrays, is_repeated=fetch)
        else:
            fed = {argument: as_argument(feed.value(), feed.desc) for argument, feed in self._feeds.items()}
            tensors = {**tensors, **{name: self._uploaded(name, array) for name, array in {**fed, **arrays}.items()}}
            uploads, keep, fetch = {}, True, False
        slots = {argument: tensor._slot for argument, tensor in tensors.items()}
        binding, steady = self._binding_for(slots) if len(slots) > _FEW_TENSORS else self._binding
        if steady:
            slots = {argument: slots[argument] for argument in slots.keys() - steady.keys()}
        staying = {name: queue.slot(operation.outputs[name]) for name in (operation.outputs if keep else deferred)}
        outputs = {name: staying.get(name) or self._temporaries[name] for name in operation.outputs}
        fetches = [slot for name, slot in outputs.items() if name not in deferred] if fetch else []
        args = {argument: upload.slot.name for argument, upload in uploads.items()}
        args |= {argument: slot.name for argument, slot in (slots | outputs).items()}
        kept = {name: Tensor(self._session, slot) for name, slot in staying.items()}
        call = BoundOp(
            Op(self._primitive, args, binding),
            list(uploads.values() if borrow else map(Upload.copied, uploads.values())),
            reads=list(slots.values()),
            updates=[slot for argument, slot in slots.items() if argument in operation.written],
            outputs=list(staying.values()),
            fetches=fetches,
            handles=(self._held, tensors) if steady else self._held,
        )
        batch, fetched = queue.call(call, label)
        self._last_outputs = call.outputs
        for place, slot in enumerate(fetches) if keep else ():
            slot.prefetch = Prefetch(batch, fetched, place)
        return Run(batch, kept, fetched if fetch else None)

    def _uploads(self, arrays: Mapping[str, Array], is_repeated: bool) -> dict[str, Upload]:
        fed = {argument: _scalar_bytes(feed.value(), feed.desc) for argument, feed in self._feeds.items()}
        sources: dict[str, bytes | Array] = {**fed, **arrays}
        uploads = {}
        for argument, source in sources.items():
            slot = self._temporaries[argument]
            slot = slot if is_repeated else self._queue.slot(slot.desc)
            uploads[argument] = Upload(slot, slot.desc, source, {"name": slot.name, **self._fields[argument]}, True)
        return uploads

    def _binding_for(self, slots: dict[str, Slot]) -> tuple[Binding, dict[str, Slot]]:
        """Also binds the tensor arguments that the last call had too, such as weights that are passed in a dict."""
        last, self._last_slots = self._last_slots or slots, slots
        binding, steady = self._binding
        same = slots if slots == last else dict(slots.items() & last.items())
        if len(same) > len(steady) + _FEW_TENSORS or not steady.items() <= slots.items():
            binding, steady = self._binding = self._queue.bind(self.operation, self._held_slots | same), same
        return binding, steady

    def _uploaded(self, argument: str, array: Array) -> AnyTensor:
        queue, desc = self._queue, self.operation.inputs[argument]
        tensor = Tensor(self._session, queue.slot(desc))
        queue.upload_copy(queue.default_stream, tensor._slot, desc, array)
        return tensor


def _scalar_bytes(value: Any, desc: MemoryDesc) -> bytes:
    if desc.size_bytes == desc.dtype.itemsize:
        try:
            return _PACKERS[desc.dtype](value)
        except (KeyError, OverflowError, struct.error):
            pass  # the general way converts it, or says why it cannot
    return b"".join(pieces_of(as_argument(value, desc), desc))
