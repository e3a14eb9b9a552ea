"""Saves a session's tensors to a safetensors file, and loads them from one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import BinaryIO

from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, TensorwireError, brief
from tensorwire_engine.wire.checksums import OWN_METADATA
from tensorwire_engine.wire.safetensors import Entry, Header

from .._core.modes import Mode
from .._core.session import SessionCore
from .._core.tensor import Tensor
from .._io.files import AtomicFile, read_header, read_pieces, verify_values
from .._requests.barrier import with_barrier
from .._requests.batch import Slot
from .._requests.queue import UNNAMED, Queue
from .._transport.drivers import SyncDriver
from .._transport.effects import Blocking, Call, Steps, disconnect
from .._transport.reply import described
from .optimizer_state import name_all_state

_SEED, _OFFSET = f"{OWN_METADATA}dropout_seed", f"{OWN_METADATA}dropout_offset"


class Checkpoint(dict[str, Tensor[Mode]]):
    """The tensors that `Session.load` read, by their names in the file."""

    metadata: dict[str, str]
    """The file's metadata, without the keys that tensorwire reserves."""


def save(
    session: SessionCore[Mode],
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor[Mode]] | None,
    metadata: Mapping[str, str] | None,
) -> Steps[None]:
    queue = session._queue
    chosen = None if tensors is None else _checked_tensors(session, tensors)
    users_metadata = _checked_metadata({} if metadata is None else metadata)
    name_all_state(session)

    def receive(file: BinaryIO, seed: int, offset: int) -> Steps[None]:
        for tensor in (chosen or {}).values():
            if error := tensor._slot.outcome.error:  # the server may still hold an older value under its name
                raise error._copy()
        choice = {
            "tensors": None if chosen is None else {name: tensor._slot.name for name, tensor in chosen.items()},
            "metadata": users_metadata | {_SEED: str(seed), _OFFSET: str(offset)},
        }
        call = Call(
            "POST", f"{queue.path}/checkpoint", {"Content-Type": "application/json"}, json.dumps(choice).encode()
        )
        yield Blocking(partial(_download, queue, call, file))

    with AtomicFile(path) as output:
        yield from with_barrier(
            queue, lambda: receive(output.file, session._randomness.seed, session._randomness.offset)
        )
        yield Blocking(partial(_finish, output, needs_tensors=tensors is None))


def load(session: SessionCore[Mode], path: str | os.PathLike[str]) -> Steps[Checkpoint[Mode]]:
    queue = session._queue
    with open(path, "rb") as file:
        try:
            header = read_header(file)
            randomness = _randomness_in(header.metadata)
            slots = {entry.name: _slot_for(queue, entry) for entry in header.entries}
        except (InvalidArguments, MalformedRequest) as error:
            raise InvalidArguments(f"{os.fspath(path)}: {error.detail}") from None

        def send() -> Steps[Checkpoint[Mode]]:
            try:
                reply = yield from queue.endpoint.exchange(_upload(queue, _renamed(header, slots), file))
            except MalformedRequest as error:
                raise InvalidArguments(f"{os.fspath(path)}: {_with_keys(error.detail, slots)}") from None
            for stored in reply.fields["tensors"]:
                if (slot := by_name[stored["name"]]).name.startswith(UNNAMED):
                    slot.desc, slot.exists = described(stored), True
                else:
                    queue.found(slot.name, described(stored))
            session._state_names.loaded.update(slots)
            if randomness:
                session._randomness.reset(*randomness)
            return Checkpoint({name: Tensor(session, slot) for name, slot in slots.items()})

        by_name = {slot.name: slot for slot in slots.values()}
        name_all_state(session)
        yield from queue.wait(list(queue.streams.values()))  # lets the server drop the values that it holds for a retry
        checkpoint = yield from with_barrier(queue, send)
    checkpoint.metadata = {key: value for key, value in header.metadata.items() if not key.startswith(OWN_METADATA)}
    return checkpoint


def _checked_tensors(session: SessionCore[Mode], tensors: Mapping[str, Tensor[Mode]]) -> dict[str, Tensor[Mode]]:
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
    """Uses a blocking driver of its own, because an event loop must not wait for the disk."""
    driver = SyncDriver(queue.driver.address, file)
    try:
        driver.run(queue.endpoint.exchange(call))
    finally:
        driver.run(disconnect())


def _finish(output: AtomicFile, needs_tensors: bool) -> None:
    """Replaces the old file only if the new one is intact: a proxy may have damaged it, or answered something else."""
    output.file.seek(0)
    try:
        header = read_header(output.file)
        verify_values(output.file, header)
    except (InvalidArguments, MalformedRequest) as error:
        raise TensorwireError(f"the server's answer is no checkpoint: {error.detail}") from None
    if needs_tensors and not header.entries:
        remedy = 'upload them with name=, or choose them, as in save(path, {"w": w})'
        raise InvalidArguments(f"save takes the tensors that have a name, and there are none: {remedy}")
    output.sync()
    output.commit()


def _randomness_in(metadata: Mapping[str, str]) -> list[int] | None:
    """Dropout's seed and offset, or None if the file has neither."""
    if _SEED not in metadata and _OFFSET not in metadata:
        return None
    numbers = [metadata.get(key, "") for key in (_SEED, _OFFSET)]
    if not all(text.isdecimal() and len(text) <= 20 and int(text) < 2**64 for text in numbers):
        raise InvalidArguments(f"the file is damaged: its dropout seed and offset are {brief(numbers)}")
    return [int(text) for text in numbers]


def _slot_for(queue: Queue, entry: Entry) -> Slot:
    """A key that is not a valid tensor name gives an unnamed tensor."""
    desc = entry.desc()
    try:
        return queue.slot(desc, entry.name)
    except InvalidArguments:
        return queue.slot(desc)


def _renamed(header: Header, slots: Mapping[str, Slot]) -> Header:
    """The header that the server gets: the session's names, and the checksums as its only metadata."""
    renamed = Header([entry._replace(name=slots[entry.name].name) for entry in header.entries], {})
    if header.checksums is None:
        return renamed
    return renamed.with_checksums({slots[key].name: checksum for key, checksum in header.checksums.items()})


def _with_keys(message: str, slots: Mapping[str, Slot]) -> str:
    """Puts the file's keys in place of the generated names in a message from the server."""
    for key, slot in slots.items():
        message = message.replace(brief(slot.name), brief(key))
    return message


def _upload(queue: Queue, header: Header, file: BinaryIO) -> Call:
    """The call that sends `header`, and then the rest of the file."""
    start, first_value = header.encode(), file.tell()

    def pieces() -> Iterator[bytes]:
        yield start
        try:
            file.seek(first_value)
            yield from read_pieces(file, header.data_bytes)
        except OSError as error:  # or it would be taken for a network fault, and retried
            raise InvalidArguments(f"{file.name}: {error.strerror}") from None

    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(start) + header.data_bytes)}
    return Call("PUT", f"{queue.path}/checkpoint", headers, pieces)
