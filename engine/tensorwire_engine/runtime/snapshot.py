"""Saves an idle session as JSON and bytes, and restores it. Stored snapshots must open in every later release."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from typing import IO, Any

import numpy as np

from ..core.errors import TensorwireError, error_class
from ..core.memory import MemoryDesc
from .job import Answer
from .pins import Pin
from .pool import block_size
from .session import Session
from .stream import StreamState, answered
from .tensor import Tensor
from .timing import Timing
from .transfers import Download, Piece

Json = dict[str, Any]

_PIECE_BYTES = 2**22


class Snapshot:
    """Takes a sealed session with no work pending. `fields` is its JSON, and `pieces` yields its tensors' bytes."""

    def __init__(self, session: Session) -> None:
        self._engine = session.engine
        self._numbers: dict[Tensor, int] = {}  # stores a tensor once, though a name and a held answer both have it
        self.fields: Json = {
            "tensors": {name: self._number(tensor) for name, tensor in session.values().items()},
            "streams": {name: self._stream(stream.state()) for name, stream in session.streams().items()},
            "primitives": {id: pin.descriptor() for id, pin in session.pinned().items()},
            "calls": session.calls(),
        }
        self._by_serial = {tensor.serial: number for tensor, number in self._numbers.items()}
        self.fields["values"] = [self._value(tensor) for tensor in self._numbers]
        self.size_bytes = sum(tensor.desc.size_bytes for tensor in self._numbers)

    def pieces(self) -> Iterator[Piece]:
        for tensor in self._numbers:
            if not tensor.cause:
                yield from Download.of("", tensor.desc, tensor, self._engine).pieces()

    def _number(self, tensor: Tensor) -> int:
        return self._numbers.setdefault(tensor, len(self._numbers))

    def _value(self, tensor: Tensor) -> Json:
        """Serials are valid only in this process, so each is saved as its tensor's index, or null if that is gone."""
        made_from = {name: self._by_serial.get(serial) for name, serial in (tensor.made_from or {}).items()}
        return {
            "desc": tensor.desc.to_json(),
            "workspace_key": tensor.workspace_key,
            "made_from": None if tensor.made_from is None else made_from,
            "cause": _error_fields(tensor.cause),
        }

    def _stream(self, state: StreamState) -> Json:
        held = {number: self._answer(answer.result()) for number, answer in state.held.items()}
        return {
            "sequence": state.sequence,
            "held": None if state.sequence is None else held.pop(state.sequence, None),
            "held_earlier": list(held.items()),
            "unreported": _error_fields(state.unreported),
            "is_accepted": state.is_accepted,
        }

    def _answer(self, answer: Answer) -> Json:
        outputs = [
            {"name": output.name, "desc": output.desc.to_json(), "value": self._number(output.tensor)}
            for output in answer.outputs
        ]
        return {"outputs": outputs, "profile": answer.profile, "error": _error_fields(answer.error)}


def restore(session: Session, fields: Json, values: IO[bytes]) -> None:
    """Fills a new session. Blocks."""
    descs = [MemoryDesc(**value["desc"]) for value in fields["values"]]
    session.check_room(sum(block_size(desc.size_bytes) for desc in descs))
    pins = [Pin(id, descriptor) for id, descriptor in fields["primitives"].items()]  # each is built at its first use
    tensors = [_tensor(session, desc, value, values) for desc, value in zip(descs, fields["values"], strict=True)]
    for tensor, value in zip(tensors, fields["values"], strict=True):
        if made_from := value["made_from"]:
            tensor.made_from = {name: -1 if at is None else tensors[at].serial for name, at in made_from.items()}
    states = {name: _stream(session, stream, tensors) for name, stream in fields["streams"].items()}
    named = {name: tensors[number] for name, number in fields["tensors"].items()}
    session.resume(named, states, pins, fields.get("calls", {}))


def _stream(session: Session, fields: Json, tensors: list[Tensor]) -> StreamState:
    answers = [*fields.get("held_earlier", ()), (fields["sequence"], fields["held"])]
    held = {number: _held(session, answer, tensors) for number, answer in answers if answer is not None}
    return StreamState(fields["sequence"], held, _error(fields["unreported"]), fields.get("is_accepted", True))


def _tensor(session: Session, desc: MemoryDesc, fields: Json, values: IO[bytes]) -> Tensor:
    upload = session.upload(desc)
    tensor = upload.tensor
    tensor.workspace_key, tensor.cause = fields["workspace_key"], _error(fields["cause"])
    if not tensor.cause:
        while upload.missing_bytes:
            if not (piece := values.read(min(upload.missing_bytes, _PIECE_BYTES))):
                raise EOFError("the values end early")
            upload.fill(np.frombuffer(piece, np.uint8))
        upload.send_now()
    tensor.unsent = None
    return tensor


def _held(session: Session, fields: Json, tensors: list[Tensor]) -> Future[Answer]:
    outputs = tuple(
        Download.of(output["name"], MemoryDesc(**output["desc"]), tensors[output["value"]], session.engine)
        for output in fields["outputs"]
    )
    profile = None if fields["profile"] is None else tuple(map(_timing, fields["profile"]))
    return answered(Answer(outputs, profile, _error(fields["error"])))


def _timing(fields: list[Any]) -> Timing:
    timing = Timing(*fields)
    return timing._replace(steps=[Timing(*step) for step in timing.steps])


def _error_fields(error: TensorwireError | None) -> Json | None:
    return None if error is None else {"code": error.code, "fields": error._fields()}


def _error(saved: Json | None) -> TensorwireError | None:
    return None if saved is None else (error_class(saved["code"]) or TensorwireError)(**saved["fields"])
