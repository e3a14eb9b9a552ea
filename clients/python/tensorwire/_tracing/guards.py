"""What a function reads besides its arguments: closures, globals, and their attributes and items.

A trace holds the values that these had. Checking them at each call keeps a program from running on stale ones.
"""

from __future__ import annotations

import dis
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np

from .._core.tensor import Tensor
from .._io.arrays import as_array
from .._io.trees import flatten

_LIBRARIES = sys.stdlib_module_names | {"numpy", "tensorwire", "tensorwire_engine", "torch"}
_LONGEST = 4096
"""A longer container holds data, not a model."""
_SCALARS = (int, float, str)
_ABSENT = (LookupError, AttributeError, ValueError)
"""What an item, a slot and a cell raise when they are empty."""
_GONE = object()
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}


class _Attributes:
    """As items, for what has no dict."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: Any) -> Any:
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self.owner, name, value)


class _Step(NamedTuple):
    holder: Any
    key: Any
    path: str
    is_read: bool
    """The code names it, and all that leads to it."""


class Link(NamedTuple):
    holder: Any
    key: Any
    value: Any
    path: str

    def now(self) -> Any:
        try:
            return self.holder[self.key]
        except _ABSENT:
            return _GONE


class _Contents(NamedTuple):
    """Of something that can change while it stays the same object."""

    read: Callable[[], object]
    before: object
    path: str


class Surroundings:
    """The links to all that the code of `roots` names, and to each tensor that `is_wanted`."""

    def __init__(self, roots: dict[str, Any], is_wanted: Callable[[Tensor[Any]], bool]) -> None:
        self._is_wanted = is_wanted
        self._names = {"__call__", "__wrapped__"}
        known = 0
        while known < len(self._names):  # each function that is found names further attributes
            known = len(self._names)
            self._links: list[Link] = []
            self._arrays: list[tuple[Any, str]] = []
            self._generators: list[tuple[Any, str]] = []
            self._iterators: list[str] = []
            self._containers: list[tuple[Any, str]] = []
            self._seen: dict[tuple[int, bool], bool] = {}
            for path, root in roots.items():
                self._visit(root, path, is_read=True)
        self._values = _contents(self._arrays, _values_of)
        self._states = _contents(self._generators, _state_of)
        self._lengths = _contents(self._containers, len)

    def changed(self) -> Iterator[Link]:
        for link in self._links:
            if (now := link.now()) is not link.value and not _is_same_scalar(now, link.value):
                yield link

    def first_change(self) -> str | None:
        """What makes a trace from that time stale."""
        return self._first_change(self._values + self._lengths)

    def first_effect(self) -> str | None:
        """Asked just after a trace: what the function has done that its program would not repeat."""
        if self._iterators and "next" in self._names:  # an iterator does not show its state
            return self._iterators[0]
        return self._first_change(self._values + self._states)

    def _first_change(self, contents: list[_Contents]) -> str | None:
        for link in self.changed():
            return link.path
        return next((path for read, before, path in contents if read() != before), None)

    def _visit(self, value: Any, path: str, is_read: bool) -> bool:
        """Says whether it leads to a wanted tensor."""
        if isinstance(value, Tensor):
            return self._is_wanted(value)
        if value is None or isinstance(value, _SCALARS):
            return False
        visit = id(value), is_read
        if visit in self._seen:
            return self._seen[visit]
        leads = self._seen[visit] = False
        if is_read and _can_be_refilled(value):
            self._arrays.append((value, path))
        elif is_read and isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append((value, path))
        elif is_read and isinstance(value, Iterator):
            self._iterators.append(path)
        for holder, key, own_path, is_named in self._steps(value, path, is_read):
            with suppress(*_ABSENT):
                child = holder[key]
                own_leads = self._visit(child, own_path, is_named)
                if (own_leads or (is_named and not isinstance(child, Tensor))) and type(holder) is not tuple:
                    self._links.append(Link(holder, key, child, own_path))
                leads |= own_leads
        if (leads or is_read) and isinstance(value, dict | list | deque | set):
            self._containers.append((value, path))
        self._seen[visit] = leads
        return leads

    def _steps(self, value: Any, path: str, is_read: bool) -> list[_Step]:
        if isinstance(value, dict | list | tuple | deque):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            return [_Step(value, key, f"{path}[{key!r}]", is_read) for key in keys] if len(value) <= _LONGEST else []
        if fields := _WRAPPERS.get(type(value)):
            parts = tuple(getattr(value, field) for field in fields)
            return [_Step(parts, place, path, is_read) for place in range(len(parts))]
        if isinstance(value, FunctionType) and not _is_library(value.__globals__.get("__name__")):
            return list(self._steps_of_function(value)) if is_read else []
        return list(self._steps_of_object(value, path, is_read))

    def _steps_of_function(self, function: FunctionType) -> Iterator[_Step]:
        global_names, names = _names_in(function.__code__)
        self._names |= names | (global_names & {"next", "getattr"})
        for name in global_names:
            yield _Step(function.__globals__, name, name, True)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield _Step(_Attributes(cell), "cell_contents", name, True)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            yield _Step((defaults,), 0, f"a default of {function.__name__}", True)

    def _steps_of_object(self, value: Any, path: str, is_read: bool) -> Iterator[_Step]:
        kind = value if isinstance(value, type) else type(value)
        classes = [own for own in kind.__mro__ if not _is_library(own.__module__)]
        attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        if is_read and "getattr" in self._names:  # it may ask for one that is not there yet
            self._containers.append((attributes, path))
        for name in list(attributes):
            if (is_named := is_read and name in self._names) or classes:
                yield _Step(attributes, name, f"{path}.{name}", is_named)
        for own in classes:
            for name, member in vars(own).items():
                is_named = is_read and name in self._names
                if isinstance(member, MemberDescriptorType):
                    yield _Step(_Attributes(value), name, f"{path}.{name}", is_named)
                elif is_named and name not in attributes:
                    yield _Step(vars(own), name, f"{path}.{name}", True)


def _contents(found: list[tuple[Any, str]], read: Callable[[Any], object]) -> list[_Contents]:
    return [_Contents(functools.partial(read, value), read(value), path) for value, path in found]


def _can_be_refilled(value: object) -> bool:
    torch = sys.modules.get("torch")
    return value.flags.writeable if isinstance(value, np.ndarray) else bool(torch and isinstance(value, torch.Tensor))


def _values_of(array: Any) -> object:
    array = array if isinstance(array, np.ndarray) else as_array(array)
    return array.shape, array.tobytes()


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    state = generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state()
    return [np.asarray(part).tolist() for part in flatten(state)[0]]


def _is_same_scalar(now: object, before: object) -> bool:
    return type(now) is type(before) and isinstance(now, _SCALARS) and now == before


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it reads, and its attributes."""
    loads = [(load.opname, load.argval) for load in dis.get_instructions(code) if load.opname.startswith("LOAD_")]
    global_names = {name for operation, name in loads if operation == "LOAD_GLOBAL"}
    names = {name for operation, name in loads if operation.endswith(("_ATTR", "_METHOD"))}
    if "getattr" in global_names:
        names |= {constant for constant in code.co_consts if isinstance(constant, str)}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            own_globals, own_names = _names_in(inner)
            global_names, names = global_names | own_globals, names | own_names
    return frozenset(global_names), frozenset(names)
