"""The tensors that a bound call updates, such as a model's weights and moments, kept as one object between its steps.

A `Tensor` never changes once anyone can see it. While a state is *checked out*, nobody can see its tensors, so each
step may overwrite them. Any other use of one of their names first *releases* the state, which freezes all of them.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from ..core.errors import TensorwireError
from .pool import Block, Pool, Use
from .tensor import Tensor

_ONE_HOLDER = 2  # as `sys.getrefcount` counts: its own argument is the other reference


def is_unshared(tensors: Mapping[str, Tensor], names: Iterable[str]) -> bool:
    """Whether `tensors` alone holds these values: no request, download or snapshot does, and no other name."""
    return all(
        sys.getrefcount(tensors[name]) == _ONE_HOLDER and sys.getrefcount(tensors[name].block) == _ONE_HOLDER
        for name in names
    )


class State:
    """Each tensor is updated in place, or else alternates between two blocks: a step reads one and writes the other."""

    def __init__(self, names: frozenset[str], in_place: frozenset[str]) -> None:
        self.names, self.in_place = names, in_place
        self.side = 0
        """Which block of an alternating tensor has its value. Only a running step may use this."""
        self.cause: TensorwireError | None = None
        """Set if the device failed in the middle of an update in place."""
        self.use = Use()
        self.is_checked_out = False
        """Whether more steps may join. False again once it has been released."""
        self.lock = threading.RLock()
        self._blocks: dict[str, tuple[Block, Block]] = {}
        self._spares: dict[str, Block] = {}
        self._tensors: dict[str, Tensor] = {}
        self._last_step: threading.Event | None = None
        self._steps = 0

    @property
    def is_new(self) -> bool:
        return self._last_step is None

    def allocate(self, tensors: Mapping[str, Tensor], pool: Pool, take: Callable[[int], Block]) -> None:
        """Takes the second block of each alternating tensor. The pool may get them back by releasing the state."""
        for name in self.names - self.in_place:
            spare = self._spares[name] = take(tensors[name].desc.size_bytes)
            spare.last_use = self.use
            pool.allow_reclaim(spare, partial(_release, weakref.ref(self)))

    def check_out(self, tensors: dict[str, Tensor]) -> None:
        """Takes the blocks of unshared tensors. Their names get the tensors that the last step will have written."""
        for name in self.names:
            old = tensors[name]
            self._blocks[name] = old.block, self._spares.pop(name, old.block)
            tensors[name] = self._tensors[name] = Tensor(old.desc)
        self.is_checked_out = True

    def join(self, ended: threading.Event) -> threading.Event | None:
        """Adds a request, which must call `leave`. Returns the end of the one before it. The caller holds `lock`."""
        earlier, self._last_step = self._last_step, ended
        self._steps += 1
        return earlier

    def blocks(self, name: str) -> tuple[Block, Block]:
        """For the running step: the block with the old value, and the one for the new value."""
        return self._blocks[name][self.side], self._blocks[name][1 - self.side]

    def leave(self) -> None:
        with self.lock:
            self._steps -= 1
            self._hand_over()

    def release(self) -> None:
        with self.lock:
            if self.is_checked_out:
                self.is_checked_out = False
                for tensor in self._tensors.values():
                    tensor.written = self._last_step
                self._hand_over()

    def _hand_over(self) -> None:
        """Only after the last step is it known which blocks have the values, since a failed step does not swap them."""
        if not (self.is_checked_out or self._steps):
            for name, tensor in self._tensors.items():
                tensor.block, tensor.cause = self._blocks[name][self.side], self.cause
            self._tensors, self._blocks = {}, {}


def _release(reference: weakref.ref[State]) -> None:
    if state := reference():
        state.release()


class States:
    """A session's states, by the names of their tensors. Some may have been released by the pool."""

    def __init__(self) -> None:
        self._by_name: dict[str, State] = {}

    def holding_any(self, names: Collection[str]) -> set[State]:
        return set(filter(None, map(self._by_name.get, names))) if self._by_name else set()

    def add(self, state: State) -> None:
        self._by_name.update(dict.fromkeys(state.names, state))

    def release(self, states: Iterable[State]) -> None:
        for state in states:
            state.release()
            for name in state.names:
                if self._by_name.get(name) is state:
                    self._by_name.pop(name, None)

    def release_all(self) -> None:
        self.release(set(self._by_name.copy().values()))
