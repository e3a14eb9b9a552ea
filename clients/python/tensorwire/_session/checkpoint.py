"""Saves a session's tensors to a safetensors file, and loads them from one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, TensorwireError, brief
from tensorwire_engine.wire.safetensors import OWN_METADATA, Entry, Header

from .._core.modes import Mode
from .._core.tensor import Tensor
from .._io.chunks import PIECE_BYTES
from .._io.files import Draft, read_header
from .._requests.barrier import fenced
from .._requests.batch import Slot
from .._requests.queue import UNNAMED, Queue
from .._transport.drivers import SyncDriver
from .._transport.effects import Blocking, Call, Steps, disconnect
from .._transport.reply import described

if TYPE_CHECKING:
    from .session import Session

_SEED, _OFFSET = f"{OWN_METADATA}dropout_seed", f"{OWN_METADATA}dropout_offset"


class Checkpoint(dict[str, Tensor[Mode]]):
    """The tensors that `Session.load` read, by their names in the file."""

    metadata: dict[str, str]
    """The file's own, less what tensorwire added to it."""


def save(
    session: Session[Mode],
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor[Mode]] | None,
    metadata: Mapping[str, str] | None,
) -> Steps[None]:
    queue = session._queue
    chosen = None if tensors is None else _checked_tensors(session, tensors)
    users_metadata = _checked_metadata({} if metadata is None else metadata)

    def receive(file: BinaryIO, seed: int, offset: int) -> Steps[None]:
        for tensor in (chosen or {}).values():
            if error := tensor._slot.fate.error:  # the server may still hold an older value under its name
                raise error._copy()
        choice = {
            "tensors": None if chosen is None else {name: tensor._slot.name for name, tensor in chosen.items()},
            "metadata": users_metadata | {_SEED: str(seed), _OFFSET: str(offset)},
        }
        call = Call(
            "POST", f"{queue.path}/checkpoint", {"Content-Type": "application/json"}, json.dumps(choice).encode()
        )
        yield Blocking(partial(_download, queue, call, file))

    with Draft(path) as draft:
        yield from fenced(queue, lambda: receive(draft.file, session._randomness.seed, session._randomness.offset))
        yield Blocking(partial(_finish, draft, needs_tensors=tensors is None))


def load(session: Session[Mode], path: str | os.PathLike[str]) -> Steps[Checkpoint[Mode]]:
    queue = session._queue
    with open(path, "rb") as file:
        try:
            header = read_header(file)
            header.check_version()
            randomness = _randomness_in(header.metadata)
            slots = {entry.name: _slot_for(queue, entry) for entry in header.entries}
        except (InvalidArguments, MalformedRequest) as error:
            raise InvalidArguments(f"{os.fspath(path)}: {error.detail}") from None

        def send() -> Steps[Checkpoint[Mode]]:
            renamed = Header([entry._replace(name=slots[entry.name].name) for entry in header.entries], {})
            reply = yield from queue.endpoint.exchange(_upload(queue, renamed, file))
            for stored, slot in zip(reply.fields["tensors"], slots.values(), strict=True):
                if slot.name.startswith(UNNAMED):
                    slot.exists = True
                else:
                    queue.found(slot.name, described(stored))
            session._loaded.update(slots)
            if randomness:
                session._randomness.reset(*randomness)
            return Checkpoint({name: Tensor(session, slot) for name, slot in slots.items()})

        checkpoint = yield from fenced(queue, send)
    checkpoint.metadata = {key: value for key, value in header.metadata.items() if not key.startswith(OWN_METADATA)}
    return checkpoint


def _checked_tensors(session: Session[Mode], tensors: Mapping[str, Tensor[Mode]]) -> dict[str, Tensor[Mode]]:
    if not (isinstance(tensors, Mapping) and all(isinstance(name, str) for name in tensors)):
        raise InvalidArguments(f'save takes tensors by name, as in {{"w": w}}; got {brief(tensors)}')
    return {name: session._own(tensor) for name, tensor in tensors.items()}


def _checked_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidArguments(f"metadata holds only strings, got {brief(key)}: {brief(value)}")
        if key.startswith(OWN_METADATA):
            raise InvalidArguments(f"keys that start with {OWN_METADATA} are tensorwire's own; got {brief(key)}")
    return dict(metadata)


def _download(queue: Queue, call: Call, file: BinaryIO) -> None:
    """With a driver of its own, as no event loop may wait for a disk."""
    driver = SyncDriver(queue.driver.address, file)
    try:
        driver.run(queue.endpoint.exchange(call))
    finally:
        driver.run(disconnect())


def _finish(draft: Draft, needs_tensors: bool) -> None:
    draft.file.seek(0)
    try:  # whatever else a proxy may have answered must not take a good checkpoint's place
        header = read_header(draft.file)
    except MalformedRequest as error:
        raise TensorwireError(f"the server's answer is no checkpoint: {error.detail}") from None
    if needs_tensors and not header.entries:
        remedy = 'upload them with name=, or choose them, as in save(path, {"w": w})'
        raise InvalidArguments(f"save takes the tensors that have a name, and there are none: {remedy}")
    draft.sync()
    draft.commit()


def _randomness_in(metadata: Mapping[str, str]) -> list[int] | None:
    """The seed and the offset, unless the file is of another's making."""
    if _SEED not in metadata and _OFFSET not in metadata:
        return None
    numbers = [metadata.get(key, "") for key in (_SEED, _OFFSET)]
    if not all(text.isdecimal() and len(text) <= 20 and int(text) < 2**64 for text in numbers):
        raise InvalidArguments(f"the file is damaged: its dropout seed and offset are {brief(numbers)}")
    return [int(text) for text in numbers]


def _slot_for(queue: Queue, entry: Entry) -> Slot:
    """What the file calls by a name that no tensor can have becomes a tensor without one."""
    desc = entry.desc()
    try:
        return queue.slot(desc, entry.name)
    except InvalidArguments:
        return queue.slot(desc)


def _upload(queue: Queue, header: Header, file: BinaryIO) -> Call:
    """The call that sends `header`, and the rest of the file."""
    start, first_value = header.encode(), file.tell()

    def pieces() -> Iterator[bytes]:
        yield start
        file.seek(first_value)
        for offset in range(0, header.data_bytes, PIECE_BYTES):
            size = min(PIECE_BYTES, header.data_bytes - offset)
            try:
                piece = file.read(size)
            except OSError as error:  # or it would pass for a fault of the network
                raise InvalidArguments(f"{file.name}: {error.strerror}") from None
            if len(piece) < size:
                raise InvalidArguments(f"{file.name}: the file was cut short while it was being read")
            yield piece

    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(start) + header.data_bytes)}
    return Call("PUT", f"{queue.path}/checkpoint", headers, pieces)
