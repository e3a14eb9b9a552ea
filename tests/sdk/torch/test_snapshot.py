"""A snapshot sees every change to what it covers."""

from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import pytest

from tensorwire.torch._snapshot import Snapshot


class Holder:
    def __init__(self):
        self.scale, self.unread, self._forward_hooks = 1, 0, OrderedDict()


@pytest.fixture
def state():
    own = SimpleNamespace(
        holder=Holder(), plain={"a": 1, "b": 1}, ordered=OrderedDict(a=1, b=2), default=defaultdict(dict), items=[1]
    )
    own.empty = {}
    entries = [(vars(own.holder), name) for name in ("scale", "absent", "_forward_hooks", "forward")]
    containers = [own.holder._forward_hooks, own.plain, own.empty, own.ordered, own.default, own.items]
    own.snapshot = Snapshot(entries, containers)
    return own


def hook_in_a_new_registry(state):
    state.holder._forward_hooks = OrderedDict()
    assert state.snapshot.holds()
    state.holder._forward_hooks[0] = print


def set_in_a_specialized_loop(state):
    for step in range(100):
        assert state.snapshot.holds()
        state.holder.scale = 1 + (step == 99)


CHANGES = {
    "an equal value of another type": lambda state: setattr(state.holder, "scale", 1.0),
    "a deleted attribute": lambda state: delattr(state.holder, "scale"),
    "a new attribute": lambda state: setattr(state.holder, "absent", 0),
    "a new forward": lambda state: setattr(state.holder, "forward", print),
    "a hook": lambda state: state.holder._forward_hooks.update({0: print}),
    "a hook in a new registry": hook_in_a_new_registry,
    "a store that the interpreter has specialized": set_in_a_specialized_loop,
    "an empty dict filled from another": lambda state: state.empty.update({"a": 1}),
    "a cleared dict": lambda state: state.plain.clear(),
    "a renamed key": lambda state: state.plain.update(c=state.plain.pop("b")),
    "a key moved to the end": lambda state: state.plain.update(a=state.plain.pop("a")),
    "a reordered OrderedDict": lambda state: state.ordered.move_to_end("a"),
    "a default that was read": lambda state: state.default["new"],
    "a longer list": lambda state: state.items.append(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_every_later_check(state, change):
    state.holder.unread += 1
    assert state.snapshot.holds()
    CHANGES[change](state)
    assert not state.snapshot.holds() and not state.snapshot.holds()


def test_a_change_that_was_undone_is_none(state):
    state.holder.scale = 2
    assert not state.snapshot.holds()
    state.holder.scale = 1
    assert state.snapshot.holds()
