"""Guards: checks that what a traced function read still has the value that it had during the trace."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

from .._core.tensor import Tensor
from .._io.trees import flatten
from .._requests.batch import Slot
from .purity import SCALARS, is_constant
from .trace import Traced

ABSENT: Any = object()
"""The value of a variable, an attribute or an item that does not exist."""
EVERY_NAME = "*"
"""In a set of attribute names: the code may read any attribute."""

Comparison = Callable[[Any, Any], bool]
"""Says whether a new object (the first) can take the place of an old one without changing the trace."""


class Guard:
    """Remembers a value when it is made. `path` is how a message names that value, such as `model.layers[0].gain`."""

    path: str

    def holds(self, is_equivalent: Comparison) -> bool:
        raise NotImplementedError

    @classmethod
    def in_bulk(cls, guards: Sequence[Any]) -> Callable[[], bool]:
        """A quick check that nothing has been touched, for any number of guards of this class. Its loops are in C."""
        raise NotImplementedError

    def undo_leak(self) -> str | None:
        """Puts back a value that the function replaced with a traced tensor, and returns its path."""
        return None


class Binding(Guard):
    """A variable or an attribute still refers to the same object."""

    def __init__(self, path: str, read: Callable[[], Any], write: Callable[[Any], object] | None = None) -> None:
        """`read` may raise `AttributeError` or `ValueError`, as it does for an empty slot or an empty cell."""
        self._read_present, self._write = read, write
        self.path, self.value = path, self._read()

    @classmethod
    def in_bulk(cls, guards: Sequence[Binding]) -> Callable[[], bool]:
        reads = [guard._read if guard.value is ABSENT else guard._read_present for guard in guards]
        values = [guard.value for guard in guards]

        def hold() -> bool:
            try:
                return all(map(operator.is_, map(operator.call, reads), values))
            except (AttributeError, ValueError):
                return False

        return hold

    def holds(self, is_equivalent: Comparison) -> bool:
        return (now := self._read()) is self.value or is_equivalent(now, self.value)

    def undo_leak(self) -> str | None:
        if not (self._write and _is_leak(self._read(), self.value)):
            return None
        self._write(self.value)
        return self.path

    def _read(self) -> Any:
        try:
            return self._read_present()
        except (AttributeError, ValueError):
            return ABSENT


class Items(Guard):
    """A container still has the same objects in the same order. A dict has two `views`: its keys and its values."""

    def __init__(self, path: str, container: Any, *views: Callable[[Any], Iterable[Any]]) -> None:
        self._container, self._views = container, [partial(view, container) for view in views]
        self.path, self.items = path, self._read()

    @classmethod
    def in_bulk(cls, guards: Sequence[Items]) -> Callable[[], bool]:
        views = [view for guard in guards for view in guard._views]
        lengths = [len(guard.items) // len(guard._views) for guard in guards for _ in guard._views]
        items = [item for guard in guards for item in guard.items]

        def hold() -> bool:
            now = list(map(tuple, map(operator.call, views)))
            return list(map(len, now)) == lengths and all(map(operator.is_, chain.from_iterable(now), items))

        return hold

    def holds(self, is_equivalent: Comparison) -> bool:
        now = self._read()
        if len(now) != len(self.items):
            return False
        return all(map(operator.is_, now, self.items)) or all(
            new is old or is_equivalent(new, old) for new, old in zip(now, self.items, strict=True)
        )

    def entries(self) -> Iterable[tuple[Any, Any]]:
        """The key or index of each remembered value, and that value."""
        return self._entries(self.items)

    def path_of(self, key: object) -> str:
        return f"{self.path}[{repr(key) if type(key) in SCALARS else '...'}]"

    def undo_leak(self) -> str | None:
        if self.holds(operator.is_) or not isinstance(self._container, MutableMapping | MutableSequence):
            return None
        now = dict(self._entries(self._read()))
        leaks = [(key, old) for key, old in self.entries() if _is_leak(now.get(key), old)]
        for key, old in leaks:
            self._container[key] = old
        return self.path_of(leaks[0][0]) if leaks else None

    def _read(self) -> tuple[Any, ...]:
        return tuple(chain.from_iterable(view() for view in self._views))

    def _entries(self, items: tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
        if isinstance(self._container, dict):
            return zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)
        return enumerate(items)


class AttributeNames(Guard):
    """An object has neither gained nor lost a special method, or an attribute that is among the `used` names."""

    def __init__(self, path: str, attributes: Mapping[str, Any], used: Collection[str]) -> None:
        self.path = f"the set of attributes of {path}"
        self._now, self._before, self._used = attributes.keys(), set(attributes), used

    @classmethod
    def in_bulk(cls, guards: Sequence[AttributeNames]) -> Callable[[], bool]:
        return partial(operator.eq, [guard._now for guard in guards], [guard._before for guard in guards])

    def holds(self, is_equivalent: Comparison) -> bool:
        if self._now == self._before:
            return True
        names = self._now ^ self._before
        return EVERY_NAME not in self._used and not any(name in self._used or is_special(name) for name in names)


class Contents(Guard):
    """A summary of something that changes in place, such as an array's bytes, is still equal to what it was."""

    def __init__(self, path: str, read: Callable[[], object]) -> None:
        self.path, self._read, self._before = path, read, read()

    def holds(self, is_equivalent: Comparison) -> bool:
        return self._read() == self._before

    @classmethod
    def in_bulk(cls, guards: Sequence[Contents]) -> Callable[[], bool]:
        reads, before = [guard._read for guard in guards], [guard._before for guard in guards]
        return lambda: all(map(operator.eq, map(operator.call, reads), before))


class TensorDesc(Contents):
    """A tensor still has its dims, dtype and layout."""

    def __init__(self, path: str, tensor: Tensor[Any]) -> None:
        super().__init__(f"the dims, dtype or layout of {path}", lambda: tensor.desc)

    @classmethod
    def in_bulk(cls, guards: Sequence[Contents]) -> Callable[[], bool]:
        compare, checked_at = super().in_bulk(guards), -1

        def hold() -> bool:
            nonlocal checked_at
            if (now := Slot.redefinitions) != checked_at and compare():
                checked_at = now
            return now == checked_at

        return hold


class Guards:
    """The guards of one trace. Together they prove that tracing again would give the same program."""

    def __init__(self) -> None:
        self._unprovable: str | None = None
        """Why the guards prove nothing, if that is so."""
        self._guards: dict[Guard, None] = {}
        self._quick_checks: list[Callable[[], bool]] = []
        self._tensors: dict[int, Tensor[Any]] = {}
        self._references: Counter[int] = Counter()
        self._unused_tensors: set[int] = set()

    def __len__(self) -> int:
        return len(self._guards)

    def add(self, guard: Guard) -> None:
        self._guards[guard] = None

    def add_tensor(self, tensor: Tensor[Any], path: str) -> None:
        """Its values are an input of the program, but its dims, dtype and layout are part of the trace."""
        self._references[id(tensor)] += 1
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor
            self.add(TensorDesc(path, tensor))

    def give_up(self, reason: str) -> None:
        """Makes every later call trace again. `reason` completes "the function was traced again because"."""
        self._unprovable = self._unprovable or reason

    def undo_leaks(self) -> str | None:
        """Puts back each value that a traced tensor replaced, as it may be a weight's only handle. Names the first."""
        leaks = [path for guard in self._guards if (path := guard.undo_leak())]
        return leaks[0] if leaks else None

    def finish(self, used: Collection[Slot]) -> None:
        """Call this just after the trace, with the tensors that the program reads or updates."""
        if path := self._first_change():
            self.give_up(f"{path} changed")  # the function changed it, which its program would not do again
        self._unused_tensors = {
            key for key, tensor in self._tensors.items() if self._references[key] == 1 and tensor._slot not in used
        }
        kinds = dict.fromkeys(type(guard) for guard in self._guards)
        self._quick_checks = [kind.in_bulk([guard for guard in self._guards if type(guard) is kind]) for kind in kinds]

    def failure(self) -> str | None:
        """Why the trace cannot be reused now, or None if it can."""
        if self._unprovable or all(map(operator.call, self._quick_checks)):
            return self._unprovable
        return (path := self._first_change()) and f"{path} changed"

    def _first_change(self) -> str | None:
        substitutes: set[int] = set()

        def is_equivalent(new: Any, old: Any) -> bool:
            if id(old) not in self._unused_tensors:
                return is_same_value(new, old)
            # The last loss may sit in one dict with the weights. The trace depends only on its descriptor, its name,
            # and that it is none of the other tensors.
            is_distinct = id(new) not in self._tensors and id(new) not in substitutes
            substitutes.add(id(new))
            is_alike = type(new) is Tensor and new._session is old._session and new.desc == old.desc
            return is_distinct and is_alike and new.name == old.name

        return next((guard.path for guard in self._guards if not guard.holds(is_equivalent)), None)


def is_same_value(new: Any, old: Any) -> bool:
    """Stricter than `==`: 1 differs from 1.0, 0.0 from -0.0, and a mutable object from every other."""
    kind = type(old)
    if new is old or type(new) is not kind:
        return new is old
    if is_constant(old):
        return bool(new == old) and (kind in (int, str, bytes) or repr(new) == repr(old))
    if kind is frozenset:
        return new == old and all(type(item) in (int, str) for item in (*new, *old))
    if (old_parts := _immutable_parts(old)) is None:
        return False
    new_parts = _immutable_parts(new) or ()
    return len(new_parts) == len(old_parts) and all(map(is_same_value, new_parts, old_parts))


def is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _immutable_parts(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    attributes = getattr(value, "__dict__", {}) if issubclass(kind, tuple) or dataclasses.is_dataclass(kind) else {}
    if issubclass(kind, tuple):
        return None if attributes else tuple(tuple.__iter__(value))
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is slice:
        return value.start, value.stop, value.step
    if dataclasses.is_dataclass(kind) and value.__dataclass_params__.frozen:
        fields = (getattr(value, field.name, ABSENT) for field in dataclasses.fields(value))
        return *fields, *attributes, *attributes.values()
    return None


def _is_leak(new: Any, old: Any) -> bool:
    return new is not old and old is not ABSENT and _has_traced(new) and not _has_traced(old)


def _has_traced(value: Any) -> bool:
    return any(type(leaf) is Traced for leaf in flatten(value)[0])
