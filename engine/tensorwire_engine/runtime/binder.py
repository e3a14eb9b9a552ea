"""Resolves the ops that use bound calls, so that a repeated one costs the same however many weights it binds.

This is only a shortcut. An op that cannot take it is expanded to all its arguments, and goes the ordinary way.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping

from ..compiler.primitive import Primitive
from ..core.errors import brief, invalid
from ..primitives.contract.operation import WORKSPACE
from ..programs.binding import check_arguments
from ..wire.request import Op
from .calls import BoundCall, CallTable
from .checked_call import BoundArguments, CheckedCall
from .host_memory import HostShare
from .state import State, States, is_unshared
from .tensor import Tensor

_MOST_CHECKED_ARGUMENTS = 2**19  # in a session's checked calls; each takes about 100 bytes
_LEAST_WEIGHT = 64  # in arguments, of one checked call
_QUICK_ARGUMENTS = _QUICK_LAUNCHES = 512

_Key = tuple[int, int]
"""A call's serial, and the `id` of a primitive."""


class TakesLong(Exception):
    """A large call must be checked, and the caller has asked for a quick admission."""


class StateInUse(Exception):
    """Something holds the tensors to update. If it is one of the stream's earlier requests, waiting saves a copy."""


class StateConflict(Exception):
    """The request updates a state, and also uses one of its tensors in another way."""


class Binder:
    """A session's bound calls, checked calls and states. Only one request is being admitted at a time."""

    def __init__(self, share: HostShare) -> None:
        self.calls = CallTable(share)
        self.states = States()
        self._checked: OrderedDict[_Key, CheckedCall] = OrderedDict()
        self._weight = 0

    def checked(self, call: BoundCall, primitive: Primitive) -> CheckedCall | None:
        if (checked := self._checked.get(key := (call.serial, id(primitive)))) and checked.primitive() is primitive:
            self._checked.move_to_end(key)
            return checked
        return None

    def remember(self, key: _Key, checked: CheckedCall) -> None:
        """Forgets the least recently used ones if there are too many."""
        if earlier := self._checked.pop(key, None):
            self._weight -= _weight(earlier)
        self._weight += _weight(checked)
        while self._checked and self._weight > _MOST_CHECKED_ARGUMENTS:
            self._weight -= _weight(self._checked.popitem(last=False)[1])
        self._checked[key] = checked

    def clear(self) -> None:
        self.calls.clear()
        self.states.release_all()


def _weight(checked: CheckedCall) -> int:
    return _LEAST_WEIGHT + len(checked.read_buffers) + 2 * len(checked.updates) + len(checked.own_arguments)


class Binding:
    """One attempt to bind a request's ops. Until `commit`, it may release states, but changes nothing else."""

    def __init__(
        self, binder: Binder, tensors: dict[str, Tensor], *, in_place: bool, is_quick: bool, may_wait: bool
    ) -> None:
        self.tensors = tensors
        self.written: dict[str, Tensor] = {}
        """The new tensors of the request's inputs, and of its ops so far."""
        self.states: list[State] = []
        """Those that its ops so far update."""
        self._binder = binder
        self._in_place, self._is_quick, self._may_wait = in_place, is_quick, may_wait
        self._new_calls: dict[str, BoundCall] = {}
        self._new_states = States()
        self._new_checked: dict[_Key, BoundArguments] = {}
        self._has_new_states = False

    def call_of(self, op: Op) -> BoundCall | None:
        if op.call is None:
            return None
        if op.bind is not None:
            self._new_calls[op.call] = BoundCall(op.bind)
        call = self._new_calls.get(op.call) or self._binder.calls.get(op.call)
        if twice := next(filter(call.args.__contains__, op.args), None):
            raise invalid(brief(twice)[1:-1], f"the call {brief(op.call)} binds this argument already")
        return call

    def expanded(self, call: BoundCall, args: dict[str, str]) -> dict[str, str]:
        if self._is_quick and len(call.args) > _QUICK_ARGUMENTS:
            raise TakesLong
        return call.args | args

    def use_names(self, names: Collection[str]) -> None:
        """Call it before these names are looked up, written or freed. Releases the states that hold any of them."""
        held = self._binder.states.holding_any(names)
        if (held and not held.isdisjoint(self.states)) or self._new_states.holding_any(names):
            raise StateConflict
        self._binder.states.release(held)

    def bind(self, call: BoundCall, primitive: Primitive, args: dict[str, str]) -> BoundArguments | None:
        """Checks all the op's arguments, and returns the bound ones. None if the op must be expanded."""
        bound = self._reused(call, primitive, args) or self._checked_anew(call, primitive, args)
        if bound:
            self.use_names([*args.values(), *bound.checked.outputs.values()])
        return bound

    def commit(self) -> bool:
        """Call it under the session's lock and those of the states. False if a state has become unusable meanwhile."""
        new = [state for state in self.states if state.is_new]
        if not all(is_unshared(self.tensors, own.names) if own.is_new else own.is_checked_out for own in self.states):
            return False
        for state in new:
            state.check_out(self.tensors)
            self._binder.states.add(state)
        for name, call in self._new_calls.items():
            self._binder.calls.add(name, call)
        for key, bound in self._new_checked.items():
            # A constant that this request prepares is not shared yet: were the request to fail, others would too.
            if all(tensor.written for tensor in bound.tensors[len(bound.checked.read_names) :]):
                self._binder.remember(key, bound.checked)
        return True

    def _reused(self, call: BoundCall, primitive: Primitive, args: dict[str, str]) -> BoundArguments | None:
        checked = None if self._has_new_states else self._binder.checked(call, primitive)
        if not (checked and self._fits(checked, args)):
            return None
        state = checked.state() if checked.state else None
        if checked.state and not (self._in_place and state and state.is_checked_out):
            return None
        if not call.names.isdisjoint(self.written) or not (bound := checked.arguments(self.tensors, state)):
            return None
        if state and state not in self.states:
            self.states.append(state)
        return bound

    def _fits(self, checked: CheckedCall, args: dict[str, str]) -> bool:
        """Whether the op's own arguments are right. If not, the full check says why."""
        if args.keys() != checked.own_arguments:
            return False
        for argument, _, desc in checked.inputs:
            tensor = self.written.get(name := args[argument]) or self.tensors.get(name)
            if tensor is None or (tensor.desc is not desc and tensor.desc != desc):
                return False
        names = [*(args[argument] for argument in checked.written if argument in args), *checked.outputs.values()]
        return len(set(names)) == len(names)

    def _checked_anew(self, call: BoundCall, primitive: Primitive, args: dict[str, str]) -> BoundArguments | None:
        if self._is_quick and len(primitive.launches) > _QUICK_LAUNCHES:
            raise TakesLong
        operation, expanded = primitive.operation, self.expanded(call, args)
        sources = {source for own in primitive.outline.preparations for source in own.sources.values()}
        if WORKSPACE in operation.arguments or operation.unchanged or not sources.issubset(call.args):
            return None
        check_arguments(operation, expanded, self._find_all(expanded.values()))
        updates = {own: name for own, name in call.args.items() if own in operation.inputs and own in operation.written}
        state = self._state_for(updates, primitive) if updates and self._in_place else None
        if updates and not state:
            return None
        checked = CheckedCall(primitive, call.args, args, state)
        self.use_names(checked.read_names)
        bound = BoundArguments(
            checked, [self.written.get(name) or self.tensors[name] for name in checked.read_names], state
        )
        self._new_checked[call.serial, id(primitive)] = bound
        return bound

    def _find_all(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: own for name in names if (own := self.written.get(name) or self.tensors.get(name))}

    def _state_for(self, updates: Mapping[str, str], primitive: Primitive) -> State | None:
        """Programs that update the same tensors in the same way, such as those for different lengths, share a state."""
        names = frozenset(updates.values())
        in_place = frozenset(updates[argument] for argument in primitive.in_place.arguments if argument in updates)
        if not names.isdisjoint(self.written):
            return None
        some = [next(iter(names))]
        for state in self._new_states.holding_any(some) or self._binder.states.holding_any(some):
            if (state.is_new or state.is_checked_out) and (state.names, state.in_place) == (names, in_place):
                self.states += [] if state in self.states else [state]
                return state
        self.use_names(names)
        if not is_unshared(self.tensors, names):
            if self._may_wait:
                raise StateInUse
            return None
        if any(self.tensors[name].cause for name in names):
            return None
        self.states.append(state := State(names, in_place))
        self._new_states.add(state)
        self._has_new_states = True
        return state
