"""The open loops of a nest under construction. Each value is computed once, in the outermost loop that can know it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from .code import Code, Value, Variable

Result = TypeVar("Result")


class Turn(NamedTuple):
    """One iteration of a loop."""

    first: Value
    done: Value
    """The elements that earlier turns covered. This exceeds `first` in a last turn that overlaps the one before."""


@dataclass
class _Scope:
    block: Any
    """Where its next instruction goes. While an inner loop is open, that is just before the inner loop."""
    known: dict[Hashable, Any] = field(default_factory=dict)


class Scopes:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._open = [_Scope(code.builder.block)]
        self.turns: dict[int, Turn] = {}
        """Of the open loops, by axis, the outermost first."""

    @contextmanager
    def loop(self, axis: int, stop: Value, step: int, is_ragged: bool) -> Iterator[None]:
        """Covers `stop` elements, `step` at a time. In a ragged loop, the last turn steps back to end at `stop`."""
        code, builder, parent = self._code, self._code.builder, self._open[-1]
        counter, body, after = Variable(code.constant(0)), builder.append_basic_block(), builder.append_basic_block()
        parent.block = builder.block
        builder.position_at_end(body)
        done = counter.get()
        self.turns[axis] = Turn(done.at_most(stop - step) if is_ragged else done, done)
        self._open.append(_Scope(body))
        yield
        del self.turns[axis], self._open[-1]
        counter.set(following := done + step)
        builder.cbranch((following < stop).raw, body, after)
        builder.position_at_end(parent.block)
        builder.branch(body)
        builder.position_at_end(after)

    def find(self, key: Hashable, axes: Collection[int]) -> Any:
        """What `hoisted` has made for this key, if it is still valid here. Otherwise None."""
        return self._open[self._level(axes)].known.get(key)

    def hoisted(self, key: Hashable, axes: Collection[int], make: Callable[[], Result]) -> Result:
        """Emits `make`'s code once, inside the loops over `axes` and outside any loop within those."""
        builder, every, turns = self._code.builder, self._open, self.turns
        scope = every[level := self._level(axes)]
        if key not in scope.known:
            every[-1].block = builder.block
            self._open, self.turns = every[: level + 1], dict(list(turns.items())[:level])
            builder.position_at_end(scope.block)
            scope.known[key] = make()
            scope.block, self._open, self.turns = builder.block, every, turns
            builder.position_at_end(every[-1].block)
        result: Result = scope.known[key]
        return result

    def _level(self, axes: Collection[int]) -> int:
        return max([level for level, axis in enumerate(self.turns, 1) if axis in axes], default=0)
