"""One trace of a compiled function: when it still holds, and how a call binds its program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorwire_engine.core.dtypes import Array, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc

from .._core.scope import AnyTensor, Feed
from .._core.tensor import Tensor
from .._io.arrays import as_array, is_array
from .._io.trees import by_path, flatten, unflatten
from .._requests.batch import Batch, Reference, Slot
from .eager import Eager
from .guards import Surroundings
from .trace import Trace, Traced

if TYPE_CHECKING:
    from .._session.session import Session

_USE_ASSIGN = "which later calls would not do. Return the new tensor, or overwrite the old one with assign, += or -="


class Arguments:
    """Those of one call. Calls with equal keys share a program."""

    def __init__(self, session: Session[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.session = session
        self.leaves, self.structure = flatten((args, kwargs))
        self.slots: dict[int, Slot] = {}
        self.arrays: dict[int, tuple[Array, MemoryDesc]] = {}
        self.statics: dict[int, Any] = {}
        first_places: dict[Slot, int] = {}
        kinds: list[object] = []
        for place, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                slot = self.slots[place] = session._own(leaf)._slot
                kinds.append((slot.desc, first_places.setdefault(slot, place)))
            elif isinstance(leaf, float) or is_array(leaf):
                array = as_array(leaf)
                self.arrays[place] = array, MemoryDesc(array.shape, nearest_dtype(array.dtype))
                kinds.append(self.arrays[place][1])
            else:
                self.statics[place] = leaf
                kinds.append((type(leaf), _hashable(leaf)))
        self.key = self.structure, tuple(kinds)


def _hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


class _Outermost(Trace):
    """Notes the tensors that the function finds by itself, and not among its arguments."""

    def __init__(self, session: Session[Any]) -> None:
        super().__init__(Eager(session))
        self.found: set[Slot] = set()

    def stand_in(self, tensor: AnyTensor) -> Traced:
        own = super().stand_in(tensor)
        if own is not tensor:
            self.found.add(tensor._slot)
        return own


class Recording:
    def __init__(self, function: Callable[..., Any], arguments: Arguments, fields: Mapping[str, Any]) -> None:
        trace = _Outermost(arguments.session)
        leaves = list(arguments.leaves)
        for place in arguments.slots:
            leaves[place] = trace.stand_in(leaves[place])
        for place, (_, desc) in arguments.arrays.items():
            leaves[place] = trace.input(desc)
        trace.found.clear()
        self._names = {place: leaves[place]._symbol.name for place in (*arguments.slots, *arguments.arrays)}

        args, kwargs = unflatten(leaves, arguments.structure)
        given = {id(leaves[place]) for place in arguments.slots}
        tensors = {path: leaf for path, leaf in by_path((args, kwargs)).items() if id(leaf) in given}
        self._roots = {"the function": function} | {f"argument {n}": own for n, own in arguments.statics.items()}
        before = Surroundings(self._roots, lambda tensor: True)
        try:
            result = trace.call(lambda: function(*args, **kwargs))
        finally:
            leak = _undo_leaks(before)
        if leak:
            raise InvalidArguments(f"the compiled function stores a traced tensor in {leak}, {_USE_ASSIGN}")
        self._effect = before.first_effect()
        after = by_path((args, kwargs))
        if any(after.get(path) is not tensor for path, tensor in tensors.items()):
            raise InvalidArguments(f"the compiled function replaces a tensor within its arguments, {_USE_ASSIGN}")
        self._returned = trace.returned(result)

        passed = set(self._names.values())
        self._feeds = {name: own for name, own in trace.sources.items() if isinstance(own, Feed)}
        self._held = {
            name: own for name, own in trace.sources.items() if isinstance(own, Tensor) and name not in passed
        }
        self._held_slots = {name: tensor._slot for name, tensor in self._held.items()}
        self._held_descs = [slot.desc for slot in self._held_slots.values()]
        self._found = trace.found
        self._found_among_arguments = self._among_found(arguments)
        self._surroundings = Surroundings(self._roots, self._is_found)
        self.operation = trace.operation(constants=self._held, **fields)

    def change(self, arguments: Arguments) -> str | None:
        """What keeps this from serving a call with its key."""
        if self._among_found(arguments) != self._found_among_arguments:
            return "which arguments it also reaches by itself"
        if [slot.desc for slot in self._held_slots.values()] != self._held_descs:
            return "the dims, dtype or layout of a tensor that it uses"
        return self._effect or self._surroundings.first_change()

    def queue(self, primitive: Reference, arguments: Arguments) -> tuple[Any, Batch]:
        session, names = arguments.session, self._names
        queue, eager = session._queue, Eager(session)
        tensors = {names[place]: eager.constant(*given) for place, given in arguments.arrays.items()}
        tensors |= {name: eager.fed(feed) for name, feed in self._feeds.items()}
        tensors |= {name: Tensor(session, queue.slot(desc)) for name, desc in self.operation.outputs.items()}
        slots = self._held_slots | {names[place]: slot for place, slot in arguments.slots.items()}
        slots |= {name: tensor._slot for name, tensor in tensors.items()}
        batch = queue.execute(queue.default_lane, primitive, self.operation, slots)
        return self._returned.filled(tensors), batch

    def _among_found(self, arguments: Arguments) -> dict[int, Slot]:
        return {place: slot for place, slot in arguments.slots.items() if slot in self._found}

    def _is_found(self, tensor: AnyTensor) -> bool:
        return not isinstance(tensor, Traced) and tensor._slot in self._found


def _undo_leaks(before: Surroundings) -> str | None:
    """Puts back what a traced tensor has replaced, since that may be the only handle to a weight. Names the first."""
    leaks = [link for link in before.changed() if any(isinstance(own, Traced) for own in flatten(link.now())[0])]
    for link in leaks:
        link.holder[link.key] = link.value
    return leaks[0].path if leaks else None
