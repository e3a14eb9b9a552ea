"""Takes immutable data apart into its sizes and all the rest, and builds it again with other sizes.

Data is made of tuples, lists, sets, dicts, dataclasses, pydantic models, memory descriptors and classes with slots.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import cache, partial
from operator import is_
from typing import Any, NamedTuple, cast

from .layout import Tag
from .memory import MemoryDesc, Model, tag_of
from .symbolic import IN_TEXT, Symbol

Maker = Callable[[list[Any]], Any]
"""Makes an object of its members."""

_NUMBER = re.compile(r"[1-9][0-9]{0,17}")
_COLLECTIONS = (tuple, list, set, frozenset)
_ATOMS = (str, bytes, int, float, type(None), Enum, Tag, type)


class Flat(NamedTuple):
    pattern: Hashable
    """Equal for data that differs only in `sizes`."""
    sizes: list[int]
    """Every int in the data, in order. So are the numbers in a message, which is text that has a space."""
    length: int
    """Roughly how many objects the data has."""


class Shared:
    """A base for immutable objects that occur many times in data. Their sizes count once, where they first occur."""

    _flat: Flat | None = None
    """Kept if the object holds no other shared one."""


def flatten(data: object) -> Flat:
    return _Flattener().flat([data])


class _Flattener:
    def __init__(self) -> None:
        self._serials: dict[int, tuple[int]] = {}
        self._shared_met = self._length = 0

    def flat(self, members: Sequence[Any]) -> Flat:
        pattern: list[Any] = []
        sizes: list[int] = []
        before = self._length
        self._add(members, pattern, sizes)
        self._length += len(pattern)
        hashed = frozenset([tuple(pattern)])  # unlike a tuple, a frozenset remembers its hash
        return Flat(hashed, sizes, self._length - before)

    def _add(self, members: Sequence[Any], pattern: list[Any], sizes: list[int]) -> None:
        for member in members:
            kind = type(member)
            if (kind is str and " " not in member) or member is None or kind is bool:
                pattern.append(member)
            elif kind is str:
                pattern.append((str, *_NUMBER.split(member)))
                sizes += map(int, _NUMBER.findall(member))
            elif kind is int:
                pattern.append(int)
                sizes.append(member)
            elif kind is MemoryDesc:
                strides = member.strides
                pattern += member.dtype, tag_of(member), strides is None
                sizes += member.dims if strides is None else member.dims + strides
            elif _is_subclass(kind, Shared):
                self._shared_met += 1
                if serial := self._serials.get(id(member)):
                    pattern.append(serial)
                else:
                    own = self._first(member)
                    pattern += kind, own.pattern
                    sizes += own.sizes
            elif _is_subclass(kind, _ATOMS):
                pattern += kind, repr(member)  # as text, −0 differs from 0 and NaN equals itself
            else:
                parts = _members(member)
                pattern += kind, len(parts)
                self._add(parts, pattern, sizes)

    def _first(self, shared: Shared) -> Flat:
        self._serials[id(shared)], met = (len(self._serials),), self._shared_met
        if shared._flat:
            self._length += shared._flat.length
            return shared._flat
        flat = self.flat(_members(shared))
        if met == self._shared_met:
            vars(shared)["_flat"] = flat
        return flat


def with_sizes(data: Any, sizes: Sequence[Any]) -> Any:
    """A copy of `data` with these in place of the sizes that `flatten` finds. It shares the parts that keep theirs."""
    source, copies = iter(sizes), {}

    def copy(member: Any) -> Any:
        if type(member) is int:
            size = next(source)
            return member if type(size) is int and size == member else size
        if type(member) is str and " " in member:
            text = _NUMBER.sub(lambda _: str(next(source)), member)
            return member if text == member else text
        if _is_subclass(type(member), _ATOMS):
            return member
        if not _is_subclass(type(member), Shared):
            return rebuilt(member)
        if id(member) not in copies:
            copies[id(member)] = rebuilt(member)
        return copies[id(member)]

    def rebuilt(member: Any) -> Any:
        old = _members(member)
        new = list(map(copy, old))
        return member if all(map(is_, old, new)) else _maker(member)(new)

    return copy(data)


class Blueprint:
    """Builds copies of data that holds symbols, with numbers for them. Parts without symbols are shared, not copied."""

    def __init__(self, data: Any, registers: int) -> None:
        """Symbols stand for the first `registers` objects. The parts of the data come after those."""
        self._first = registers
        self._objects: list[Any] = []
        self._steps: list[tuple[int, Maker, list[int]]] = []
        self._places: dict[int, tuple[Any, int, bool]] = {}
        """By id: an object, which this keeps alive, its place, and whether it holds a symbol."""
        self._values: dict[object, int] = {}
        self._result = self._place(data)[0]
        del self._places, self._values

    def __len__(self) -> int:
        return len(self._objects)

    def build(self, registers: list[Any]) -> Any:
        objects = registers + self._objects
        find = objects.__getitem__
        for place, make, members in self._steps:
            objects[place] = make(list(map(find, members)))
        return objects[self._result]

    def _place(self, member: Any) -> tuple[int, bool]:
        if type(member) is Symbol:
            return member.register, True
        if id(member) not in self._places:
            self._places[id(member)] = member, *self._add(member)
        return self._places[id(member)][1:]

    def _add(self, member: Any) -> tuple[int, bool]:
        if type(member) is str and (registers := IN_TEXT.findall(member)):
            place = self._append(None)
            self._steps.append((place, partial(_text, IN_TEXT.split(member)[::2]), list(map(int, registers))))
            return place, True
        if _is_subclass(type(member), _ATOMS):
            return self._append(member), False
        found = [self._place(own) for own in _members(member)]
        if not any(varies for _, varies in found):
            return self._append(member), False
        places = [place for place, _ in found]
        key = (type(member), *places) if isinstance(member, tuple | MemoryDesc) else id(member)
        if key not in self._values:
            self._values[key] = self._append(None)
            self._steps.append((self._values[key], _maker(member), places))
        return self._values[key], True

    def _append(self, member: Any) -> int:
        self._objects.append(member)
        return self._first + len(self._objects) - 1


def _members(data: Any) -> Sequence[Any]:
    kind: Any = type(data)
    if kind is dict:
        return [*data, *data.values()]
    if kind is MemoryDesc:
        return data.dims, data.dtype, tag_of(data) if data.strides is None else None, data.strides
    if _is_subclass(kind, _COLLECTIONS):
        return tuple(data)
    if _is_subclass(kind, Model):
        return tuple(vars(data).values())
    return [getattr(data, name) for name in _attributes(kind)]


def _maker(data: Any) -> Maker:
    kind: Any = type(data)
    if kind in _COLLECTIONS:
        return cast(Maker, kind)
    if kind is dict or kind is MemoryDesc:
        return _dict if kind is dict else _desc
    if _is_subclass(kind, tuple):
        return partial(tuple.__new__, kind)
    if _is_subclass(kind, Model):
        return partial(_model, kind, tuple(vars(data)))
    return partial(_object, kind, _attributes(kind))


_is_subclass: Callable[[Any, Any], bool] = cache(issubclass)  # pydantic's metaclass makes the test slow


@cache
def _attributes(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if kind.__bases__ == (object,) and "__slots__" in vars(kind):
        return tuple(vars(kind)["__slots__"])
    raise TypeError(f"cannot take a {kind.__name__} apart")


def _dict(members: list[Any]) -> dict[Any, Any]:
    return dict(zip(members, members[len(members) // 2 :], strict=False))


def _text(pieces: list[str], numbers: list[Any]) -> str:
    return "".join(f"{piece}{number}" for piece, number in zip(pieces, [*numbers, ""], strict=True))


def _desc(members: list[Any]) -> MemoryDesc:
    return MemoryDesc(*members)


def _model(kind: type[Model], names: tuple[str, ...], members: list[Any]) -> Model:
    return kind._unchecked(dict(zip(names, members, strict=True)))


def _object(kind: type, names: tuple[str, ...], members: list[Any]) -> object:
    made: object = object.__new__(kind)
    for name, member in zip(names, members, strict=True):
        object.__setattr__(made, name, member)
    return made
