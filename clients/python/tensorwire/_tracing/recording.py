"""One trace of a function, and how a call binds its arguments to the traced program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc

from .._core.bound import BoundProgram
from .._core.scope import AnyTensor, Feed
from .._core.session import SessionCore
from .._core.tensor import Tensor
from .._io.arrays import as_array, default_desc, is_array
from .._io.trees import Branch, by_path, flatten, unflatten
from .._requests.batch import Batch, Reference, Slot
from .eager import Eager
from .trace import Trace, Traced

USE_ASSIGN = "which later calls would not do. Return the new tensor, or overwrite the old one with assign, += or -="


class Arguments:
    """The arguments of one call, flattened. A leaf's index among them is its place.

    Tensors (`tensors`), and arrays and floats (`arrays`), become inputs of the program. Everything else (`statics`) is
    passed to the function as it is. Calls with different `key`s need different traces.
    """

    def __init__(self, session: SessionCore[Any], leaves: list[Any], structure: Branch | None) -> None:
        """Takes what `flatten((args, kwargs))` gives."""
        self.session, self.leaves, self.structure = session, leaves, structure
        self.tensors: dict[int, AnyTensor] = {}
        self.arrays: dict[int, tuple[Array, MemoryDesc]] = {}
        self.statics: dict[int, Any] = {}
        first_places: dict[Slot, int] = {}
        kinds: list[object] = []
        for place, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                self.tensors[place], slot = leaf, session._own(leaf)._slot
                kinds.append((slot.desc, first_places.setdefault(slot, place)))
            elif isinstance(leaf, float) or is_array(leaf):
                array = as_array(leaf)
                self.arrays[place] = array, default_desc(array.shape, array.dtype)
                kinds.append(self.arrays[place][1])
            else:
                self.statics[place] = leaf
                kinds.append((type(leaf), _hashable(leaf)))
        self.key = self.structure, tuple(kinds)

    @classmethod
    def positional(cls, session: SessionCore[Any], leaves: list[Any]) -> Arguments:
        return cls(session, leaves, _positional_structure(len(leaves)))


@lru_cache(64)
def _positional_structure(count: int) -> Branch | None:
    return flatten(((None,) * count, {}))[1]


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


class _Outermost(Trace):
    """Notes in `captured` the tensors that the function gets from closures, globals and attributes."""

    def __init__(self, session: SessionCore[Any]) -> None:
        super().__init__(Eager(session))
        self.captured: set[Slot] = set()

    def stand_in(self, tensor: AnyTensor) -> Traced:
        own = super().stand_in(tensor)
        if own is not tensor:
            self.captured.add(tensor._slot)
        return own


class Recording:
    """Traces `function` into `operation`, a program with the options `fields`. `bind` makes it callable."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, fields: Mapping[str, Any]) -> None:
        trace = _Outermost(arguments.session)
        leaves = list(arguments.leaves)
        for place in arguments.tensors:
            leaves[place] = trace.stand_in(leaves[place])
        for place, (_, desc) in arguments.arrays.items():
            leaves[place] = trace.input(desc)
        trace.captured.clear()
        self._names = {place: leaves[place]._symbol.name for place in (*arguments.tensors, *arguments.arrays)}

        args, kwargs = unflatten(leaves, arguments.structure)
        given = {id(leaves[place]) for place in arguments.tensors}
        tensors = {path: leaf for path, leaf in by_path((args, kwargs)).items() if id(leaf) in given}
        result = trace.call(lambda: function(*args, **kwargs))
        after = by_path((args, kwargs))
        if any(after.get(path) is not tensor for path, tensor in tensors.items()):
            raise InvalidArguments(f"the compiled function replaces a tensor within its arguments, {USE_ASSIGN}")
        self.returned = trace.returned(result)

        passed = set(self._names.values())
        self._feeds = {name: own for name, own in trace.sources.items() if isinstance(own, Feed)}
        self.draws = any(feed.is_seed for feed in self._feeds.values())
        """Whether the program, or one inside it, draws random numbers."""
        self._held = {
            name: own for name, own in trace.sources.items() if isinstance(own, Tensor) and name not in passed
        }
        self._checked_at = Slot.redefinitions
        self._held_slots = [tensor._slot for tensor in self._held.values()]
        self._held_descs = [slot.desc for slot in self._held_slots]
        self._array_names = [self._names[place] for place in arguments.arrays]
        self.captured, self.settings_read = trace.captured, trace.settings_read
        self._captured_arguments = self._captured_among(arguments)
        self.operation = trace.operation(constants=self._held, **fields)
        trace.release()

    def mismatch(self, arguments: Arguments) -> str | None:
        """Why the program's inputs do not fit this call, although it has the same key. None if they do."""
        if self._captured_among(arguments) != self._captured_arguments:
            return "another of its arguments is also a tensor that it captures"
        if (now := Slot.redefinitions) == self._checked_at:
            return None
        slots = [tensor._slot for tensor in self._held.values()]
        if slots != self._held_slots:
            return "a newer optimizer took the names of its optimizer's state"
        if [slot.desc for slot in slots] != self._held_descs:
            return "the dims, dtype or layout of a tensor that it uses changed"
        self._checked_at = now
        return None

    def bind(self, session: SessionCore[Any], primitive: Reference) -> BoundProgram:
        return BoundProgram(session, self.operation, primitive, self._held, self._feeds, self._array_names)

    def queue(self, program: BoundProgram, arguments: Arguments) -> tuple[Any, Batch]:
        """Queues one run. Returns the function's result, with new tensors, and the batch that will compute them."""
        batch, outputs, _ = program.queue(*self.inputs(arguments))
        return self.returned.filled(outputs), batch

    def inputs(self, arguments: Arguments) -> tuple[dict[str, AnyTensor], dict[str, Array]]:
        """A call's tensors and arrays, by the program's names for them."""
        names = self._names
        tensors = {names[place]: tensor for place, tensor in arguments.tensors.items()}
        return tensors, {names[place]: array for place, (array, _) in arguments.arrays.items()}

    def _captured_among(self, arguments: Arguments) -> dict[int, Slot]:
        return {place: tensor._slot for place, tensor in arguments.tensors.items() if tensor._slot in self.captured}
