"""Gives each optimizer its own state tensors, under names by which a checkpoint or a later client finds them.

The newest optimizer over a tensor `w` has the plain names, such as `w.exp_avg`. The one before it has `w.exp_avg.1`,
and so on. An older optimizer is usually about to be dropped, so its state first moves to unnamed tensors, which go
with it. They get their numbered names when it steps again, or when the session saves or loads a checkpoint.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tensorwire_engine import primitives
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import resolve

from .._core.scope import AnyTensor
from .._core.session import SessionCore
from .._core.state_names import Holder
from .._core.tensor import Tensor
from .._requests.batch import Slot
from .._tracing.eager import Eager

_CHOICE = "say resume=True to go on from it, or resume=False to start anew"


class Wanted(NamedTuple):
    """One tensor of state. It has a name if the parameter that it belongs to has one."""

    desc: MemoryDesc
    parameter: AnyTensor
    field: str

    @property
    def name(self) -> str | None:
        return self.parameter.name and f"{self.parameter.name}.{self.field}"


def allocate(session: SessionCore[Any], wanted: Sequence[Wanted], resume: bool | None) -> list[AnyTensor]:
    """The state of a new optimizer: what the session holds under its names if it resumes, and otherwise zeros."""
    queue, record = session._queue, session._state_names
    names = {own.name for own in wanted if own.name}
    if resume is None:
        resume = _finds_its_state(session, wanted)
    if resume and not all(own.name for own in wanted):
        raise InvalidArguments("resume needs params that have names, since their state is found by those")

    queue.seal(queue.default_stream)
    for name in names & record.holders.keys():
        _make_room(session, name)
    if resume:
        state = [Tensor(session, queue.found(str(own.name), own.desc)) for own in wanted]
    else:
        state = [Tensor(session, queue.slot(own.desc, own.name)) for own in wanted]
        for tensor, own in zip(state, wanted, strict=True):
            Eager(session).execute(resolve(primitives.Fill(dst=own.desc)), {"dst": tensor._slot})
        record.loaded -= names
        record.written |= names
    queue.seal(queue.default_stream)  # or a first step that fails would invalidate the state too
    for tensor, own in zip(state, wanted, strict=True):
        if own.name:
            record.holders.setdefault(own.name, []).insert(0, Holder(weakref.ref(tensor), is_as_found=resume))
    return state


def prepare_step(session: SessionCore[Any], state: Collection[AnyTensor], names: Collection[str]) -> None:
    """Call this before an optimizer updates `state`, which it allocated under `names`."""
    own = set(map(id, state))
    for name in names:
        for numbered, holder, tensor in _live_holders(session, name):
            if id(tensor) in own:
                holder.is_as_found = False
                session._state_names.written.add(numbered)
                if tensor.name is None:
                    _move(session, tensor, numbered)


def name_all_state(session: SessionCore[Any]) -> None:
    """Call this before saving or loading a checkpoint, so that it covers every optimizer that still exists."""
    for name in list(session._state_names.holders):
        for numbered, _, tensor in _live_holders(session, name):
            if tensor.name is None:
                _move(session, tensor, numbered)


def _finds_its_state(session: SessionCore[Any], wanted: Sequence[Wanted]) -> bool:
    """Whether an earlier client left this optimizer's state in the session. Refuses where that is in doubt."""
    record = session._state_names
    if loaded := record.loaded.intersection(own.name for own in wanted):
        fault = f"a checkpoint has loaded this optimizer's state, such as {brief(min(loaded))}"
        raise InvalidArguments(f"{fault}: {_CHOICE}")
    left = [own for own in wanted if _was_left(session, own.name, own.desc) and not _was_uploaded(own.parameter._slot)]
    if not left:
        return False
    if len(left) < len(wanted):
        fault = f"the session holds only a part of this optimizer's state, such as {brief(left[0].name)}"
        raise InvalidArguments(f"{fault}: give it the earlier params and options, or say resume=False to start anew")
    for own in left:
        if own.parameter._slot.writer or own.parameter.name in record.loaded:
            fault = f"the session holds this optimizer's state from before {brief(own.parameter.name)} was changed"
            raise InvalidArguments(f"{fault}: {_CHOICE}")
    return True


def _was_left(session: SessionCore[Any], name: str | None, desc: MemoryDesc) -> bool:
    record = session._state_names
    return name is not None and record.listed.get(name) == desc and name not in record.written


def _was_uploaded(slot: Slot) -> bool:
    """Whether its value is one that this client uploaded: new weights, to which no earlier state belongs."""
    return slot.writer is not None and slot.outcome is slot.writer.uploaded


def _live_holders(session: SessionCore[Any], name: str, first: int = 0) -> Iterator[tuple[str, Holder, AnyTensor]]:
    """The optimizers that still hold state for `name`, each with its numbered name if the newest is number `first`."""
    for number, holder in enumerate(session._state_names.holders[name], first):
        if (tensor := holder.tensor()) is not None:
            yield f"{name}.{number}" if number else name, holder, tensor


def _make_room(session: SessionCore[Any], name: str) -> None:
    """Takes `name` away from the optimizers that exist, since a newer one is being made."""
    record = session._state_names
    for numbered, holder, tensor in _live_holders(session, name, first=1):
        if holder.is_as_found and (numbered in record.loaded or _was_left(session, numbered, tensor.desc)):
            # A resumed run is making its optimizers again in their old order, and this one was not the last.
            _switch(tensor, session._queue.found(numbered, tensor.desc))
        elif tensor.name is not None:
            _move(session, tensor, None)
    holders = record.holders[name]
    while holders and holders[-1].tensor() is None:
        holders.pop()


def _move(session: SessionCore[Any], tensor: AnyTensor, name: str | None) -> None:
    """Copies the tensor's value to another name on the server, which the handle then stands for."""
    queue, source = session._queue, tensor._slot
    target = queue.slot(source.desc, name)
    if source.outcome.error:  # it was freed, or is invalid
        target.outcome = source.outcome
    else:
        queue.seal(queue.default_stream)
        Eager(session).execute(resolve(primitives.Reorder(src=source.desc)), {"src": source, "dst": target})
        queue.seal(queue.default_stream)
    _switch(tensor, target)


def _switch(tensor: AnyTensor, slot: Slot) -> None:
    Tensor(tensor._session, tensor._slot)  # a last handle, whose end frees the old value if it has no name
    tensor._slot = slot
    tensor._queue.note_redefinition()
