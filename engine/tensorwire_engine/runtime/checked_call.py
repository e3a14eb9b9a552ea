"""A bound call that has been checked against a primitive and against the tensors that its names had at the time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from operator import attrgetter, call

from ..compiler.device import Addresses, Buffers, Memory, Queue
from ..compiler.primitive import Primitive, previous
from .pool import Use
from .state import State
from .tensor import Tensor

_serial = attrgetter("serial")


class CheckedCall:
    """Lets later ops skip the check. It keeps no tensor or primitive alive: `arguments` finds out if it is stale."""

    def __init__(
        self, primitive: Primitive, bound: Mapping[str, str], args: Mapping[str, str], state: State | None
    ) -> None:
        """`bound` has the call's arguments, and `args` the op's own."""
        inputs, written = primitive.operation.inputs, primitive.operation.written
        self.primitive = weakref.ref(primitive)
        self.state = weakref.ref(state) if state else None
        self.own_arguments = frozenset(args)
        self.inputs = [(own, previous(own) if own in written else own, inputs[own]) for own in args if own in inputs]
        """Each input among the op's own arguments, with the buffer that it is read as and its descriptor."""
        self.updates = {own: name for own, name in bound.items() if own in inputs and own in written}
        self.outputs = {own: name for own, name in bound.items() if own not in inputs}
        self.written = {own: desc for own, desc in written.items() if own not in self.updates}
        """What each op makes new tensors for."""
        self.read_buffers = [own for own in bound if own not in written]
        """The bound inputs, and once it is complete, the prepared constants after them."""
        self.read_names = [bound[own] for own in self.read_buffers]
        self.use = Use()
        self.is_complete = False
        self.is_valid = False
        """Whether all that it reads is known to have been written without a failure."""
        self.seconds = math.inf
        """How long its last request ran."""
        self.addresses: list[Addresses] = [(), ()]
        """Those of the bound buffers, for each side of the state."""
        self._serials: list[int] = []
        self._prepared: list[weakref.ref[Tensor]] = []

    def complete(self, reads: Mapping[str, Tensor]) -> None:
        """`reads` has the bound inputs, followed by the prepared constants."""
        tensors, count = list(reads.values()), len(self.read_names)
        self.read_buffers = list(reads)
        self._serials = list(map(_serial, tensors[:count]))
        self._prepared = list(map(weakref.ref, tensors[count:]))
        self.is_complete = True

    def arguments(self, tensors: Mapping[str, Tensor], state: State | None) -> BoundArguments | None:
        """None if a name has another tensor by now, or a prepared constant was reclaimed. Runs no Python loop."""
        try:
            reads = list(map(tensors.__getitem__, self.read_names))
        except KeyError:
            return None
        prepared: list[Tensor] = list(map(call, self._prepared))  # type: ignore[arg-type]
        is_current = list(map(_serial, reads)) == self._serials and all(prepared)
        return BoundArguments(self, reads + prepared, state) if is_current else None


class BoundArguments:
    """The tensors that one op gets from its bound call. They stay alive until the op has run."""

    __slots__ = ("_memories", "checked", "state", "tensors")

    def __init__(self, checked: CheckedCall, tensors: list[Tensor], state: State | None) -> None:
        self.checked, self.tensors, self.state = checked, tensors, state
        self._memories: Buffers | None = None

    def reads(self) -> dict[str, Tensor]:
        return dict(zip(self.checked.read_buffers, self.tensors, strict=True))

    def complete(self, reads: Mapping[str, Tensor]) -> None:
        self.checked.complete(reads)
        self.tensors = list(reads.values())

    def memories(self) -> Buffers:
        """By buffer. Only while the op runs."""
        if self._memories is None:
            memories = dict(zip(self.checked.read_buffers, map(attrgetter("block.memory"), self.tensors), strict=True))
            if self.state:
                for argument, name in self.checked.updates.items():
                    old, new = self.state.blocks(name)
                    memories[previous(argument)], memories[argument] = old.memory, new.memory
            self._memories = memories
        return self._memories

    def addresses(self, primitive: Primitive, queue: Queue) -> Addresses:
        """For the native loop. They are looked up once for each side of the state."""
        state = self.state
        side = state.side if state else 0
        if not (addresses := self.checked.addresses[side]):
            if state:
                for name in state.names - state.in_place:
                    state.blocks(name)[1].cleared(queue)
            addresses = self.checked.addresses[side] = primitive.replay.addresses(self.memories())
        return addresses


class Frame(dict[str, Memory]):
    """One step's buffers. It lists those that are not bound, and finds the others for launches that run in Python."""

    __slots__ = ("_bound",)

    def __init__(self, bound: BoundArguments | None, buffers: Buffers) -> None:
        super().__init__(buffers)
        self._bound = bound

    def __missing__(self, buffer: str) -> Memory:
        return (self._bound.memories() if self._bound else {})[buffer]
