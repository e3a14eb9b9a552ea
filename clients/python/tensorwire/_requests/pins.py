"""Builds primitives on the server, and keeps each pinned there for as long as this client can still run it.

A pin that goes missing costs only a rebuild. That happens when the session is at `max_primitives` and the server unpins
the least recently used, or when another client of the session unpins the same id. The server then refuses the request
that names the id, and the sender calls `restore` and sends it again.
"""

from __future__ import annotations

import json
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from tensorwire_engine.core.errors import PrimitiveNotFound
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.primitives.contract.operation import Operation

from .._transport.effects import Call, Steps
from .._transport.retry import Endpoint
from .batch import Reference

_HEADERS = {"Content-Type": "application/json", "Tensorwire-Evict": "true", "Prefer": "return=minimal"}


@dataclass(frozen=True, eq=False)
class Built:
    """The server's description of a built primitive."""

    id: str
    implementation: str
    scratchpad_bytes: int
    reference: Reference


class Pins:
    """A primitive is unpinned once nothing holds its `Operation`, its `Built` or its `Reference`.

    A queued batch holds its references until it is answered, so an unpin never overtakes queued work or a retry.
    """

    def __init__(self, endpoint: Endpoint, session_path: str) -> None:
        self.built: weakref.WeakValueDictionary[str, Built] = weakref.WeakValueDictionary()
        """By the key of the operation."""
        self._held: weakref.WeakKeyDictionary[Operation, Built] = weakref.WeakKeyDictionary()
        self._newest: Built | None = None
        """Stays pinned until the next build, so that a loop which compiles the same function anew sends it once."""
        self._dropped: deque[tuple[str, str]] = deque()
        """Keys and ids. Finalizers append here, on any thread and at any moment, so they take no lock."""
        self._endpoint = endpoint
        self._path = f"{session_path}/primitives"

    def build(self, operation: Operation) -> Steps[Built]:
        """Costs a request only if the primitive is not pinned already."""
        if (built := self._held.get(operation)) is None:
            built = self._held[operation] = self.built.get(operation.key) or (yield from self._build(operation))
        return built

    def restore(self, references: Iterable[Reference]) -> Steps[None]:
        """Pins these again."""
        for reference in references:
            assert reference.descriptor
            yield from self._pin(reference.descriptor)

    def unpin_dropped(self, endpoint: Endpoint) -> Steps[None]:
        while True:
            try:
                key, id = self._dropped.popleft()
            except IndexError:
                return
            try:
                if key not in self.built:  # else it has been built again since
                    with suppress(PrimitiveNotFound):
                        yield from endpoint.ask("DELETE", f"{self._path}/{id}")
            except BaseException:
                self._dropped.append((key, id))
                raise

    def _build(self, operation: Operation) -> Steps[Built]:
        yield from self.unpin_dropped(self._endpoint)
        answer = yield from self._pin(operation.descriptor)
        id, launches = answer["id"], answer.get("built_launches", 0)
        reference = Reference(id, len(json.dumps(id)), answer["work"], launches, operation.descriptor)
        weakref.finalize(reference, self._dropped.append, (operation.key, id)).atexit = False
        built = self.built[operation.key] = Built(id, answer["implementation"], answer["scratchpad_bytes"], reference)
        self._newest = built
        return built

    def _pin(self, descriptor: Descriptor) -> Steps[Any]:
        call = Call("POST", self._path, _HEADERS, to_json(descriptor._to_short_json()))
        return (yield from self._endpoint.exchange(call)).fields
