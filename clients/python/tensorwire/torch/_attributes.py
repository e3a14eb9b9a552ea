"""Guards an export against changes to the Python state that the model read while it was traced.

That state is the attributes that were read from modules and from the objects that they lead to, and the closures,
defaults and globals of the user's functions. Hooks are attributes of their modules. Reads from the user's classes and
Python modules cannot be recorded, so every member of theirs that the user's code names is guarded.
"""

from __future__ import annotations

import gc
import io
import os
import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from enum import Enum
from functools import cache, cached_property, partial  # noqa: TID251 (users' models have it)
from itertools import repeat
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tensorwire_engine.core.errors import Unimplemented

from .._tracing.bytecode import STORED, names_in
from .._tracing.guards import is_special
from ._export import Function
from ._results import unmark
from ._snapshot import HOOKS, REGISTRIES, Snapshot
from ._tracing import state_of

_GLOBAL_HOOKS = [f"_global{name}" for name in HOOKS]
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, torch.dtype, torch.device)
_OPAQUE = (torch.Tensor, type, ModuleType, Enum)
_OPAQUE_PACKAGES = ("builtins", "logging", "threading", "typing", "torch._", "tensorwire.")
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(torch.__file__)) + os.sep + "torch" + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<frozen",
)
_IN_PLACE = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv")}
_WRAPPERS = {
    property: "fget",
    cached_property: "func",
    classmethod: "__func__",
    staticmethod: "__func__",
    type(cache(len)): "__wrapped__",
}
"""For each kind of decorated function, the attribute that holds the function."""
_IMMUTABLE_TYPE = 1 << 8
_MISSING = object()


class OutsideState(Unimplemented):
    """Ends a trace that has met a module, a parameter or a changing tensor that must first be added to the model."""


class Reads:
    """Records what one export reads."""

    def __init__(self, root: torch.nn.Module, function: Function) -> None:
        self.function = function
        self.attributes: dict[int, tuple[object, dict[str, None]]] = {}
        """Each object, with the names that were read from it."""
        self.inside = {id(vars(module)) for module in root.modules()}
        self.outside: list[torch.nn.Module | torch.Tensor] = []
        """What caused `OutsideState`."""
        self.constants: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        """The real tensors that were used, other than the model's parameters and buffers."""
        self.effect: str | None = None
        """Python state that the run itself changed."""
        self._state = set(map(id, state_of(root).values()))

    def recorded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function. Meanwhile the classes of interest have a `__getattribute__` that takes notes."""
        self._end_if_outside()
        self.attributes = {}  # an export may make a second attempt
        self._thread: int | None = None
        self._walk = _Walk(self._follow)
        self._followed: dict[int, object] = {}
        self._temporary: dict[int, object] = {}
        self._spied: set[type] = set()
        with ExitStack() as self._patches:
            self._spy_on(torch.nn.Module)
            self._walk.describe(self.function)
            self._thread = threading.get_ident()
            with _RealTensors(self._note_tensors):
                result = self.function(args, kwargs)
        self._end_if_outside()
        self.effect = self._walk.first_effect()
        del self._walk, self._followed, self._temporary
        return result

    def _end_if_outside(self) -> None:
        if self.outside:
            raise OutsideState("the model uses a module or a tensor that it does not hold")

    def _follow(self, value: object) -> None:
        self._followed[id(value)] = value
        if not isinstance(value, torch.nn.Module):
            self._spy_on(type(value))

    def _spy_on(self, cls: Any) -> None:
        if cls in self._spied:
            return
        self._spied.add(cls)
        original = cls.__getattribute__

        def spy(owner: Any, name: str) -> Any:
            if self._thread == threading.get_ident():
                self._thread = None  # or the notes would record their own reads
                try:
                    self._note_attribute(owner, name)
                finally:
                    self._thread = threading.get_ident()
            return original(owner, name)

        if "__getattribute__" in vars(cls):
            self._patches.callback(type.__setattr__, cls, "__getattribute__", original)
        else:
            self._patches.callback(type.__delattr__, cls, "__getattribute__")
        type.__setattr__(cls, "__getattribute__", spy)

    def _note_attribute(self, owner: Any, name: str) -> None:
        is_module = issubclass(type(owner), torch.nn.Module)
        if not (is_module or id(owner) in self._followed) or id(owner) in self._temporary:
            return
        key = id(vars(owner))  # which the proxies that an export makes of modules share with them
        if is_module and key not in self.inside and key not in self.attributes:
            if "_modules" not in vars(owner):  # the traced code is constructing it
                self._temporary[id(owner)] = owner
                return
            if any(self._is_outside(tensor) for tensor in state_of(owner).values()):
                self.outside.append(owner)
                self._end_if_outside()  # before a trace changes its real buffers
        _, names = self.attributes.setdefault(key, (owner, {}))
        if name not in names and not (key in self.inside and name in ("training", *REGISTRIES)):
            names[name] = None
            self._walk.attribute(owner, name)

    def _note_tensors(self, name: str, operands: Sequence[Any]) -> None:
        for tensor in filter(self._is_outside, operands):
            is_new_parameter = isinstance(tensor, torch.nn.Parameter) and id(tensor) not in self.constants
            if is_new_parameter and id(tensor) in self._walk.seen:
                self.outside.append(tensor)
            self.constants[id(tensor)] = unmark(tensor)  # an export takes no subclass
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and operands and self._is_outside(operands[0]) and id(operands[0]) in self._walk.seen:
            self.outside.append(operands[0])
            self._end_if_outside()

    def _is_outside(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor) and id(value) not in self._state


class _RealTensors(TorchFunctionMode):
    def __init__(self, note: Callable[[str, Sequence[Any]], None]) -> None:
        self._note = note

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._note(getattr(func, "__name__", ""), pytree.tree_leaves((args, kwargs)))
        return func(*args, **kwargs or {})


class AttributeGuard:
    """Says whether all that an export read still has the values that it had."""

    def __init__(self, reads: Reads) -> None:
        self._function, self._attributes = reads.function, list(reads.attributes.values())
        self.accept()

    def accept(self) -> None:
        """Takes the present values as the expected ones."""
        self._expect(*self._walked())

    def holds(self) -> bool:
        """Quick if no object has been replaced. Otherwise it compares values, since an equal one will do."""
        walk = self._walk
        if (
            self._snapshot.holds()
            and all(map(is_, map(getattr, walk.classes, walk.class_names, repeat(None)), walk.class_values))
            and all(array.tobytes() == contents for array, contents in walk.arrays)
        ):
            return True
        walk, description = self._walked()
        if is_equal := description == self._description:
            self._expect(walk, description)
        return is_equal

    def _expect(self, walk: _Walk, description: list[object]) -> None:
        self._walk, self._description = walk, description  # the walk keeps alive what is described by its id
        self._snapshot = Snapshot(walk.entries, walk.containers)

    def _walked(self) -> tuple[_Walk, list[object]]:
        walk = _Walk(lambda _: None)
        description = [walk.describe(self._function)]
        description += [walk.entry(vars(torch.nn.modules.module), name) for name in _GLOBAL_HOOKS]
        description += [walk.attribute(owner, name) for owner, names in self._attributes for name in names]
        return walk, description


class _Walk:
    """Describes values so that equal descriptions mean equal behaviour, and lists where each was found."""

    def __init__(self, on_object: Callable[[object], None]) -> None:
        """`on_object` is told of each object whose attributes count only if they are read."""
        self.entries: list[tuple[dict[str, Any], str]] = []
        self.containers: list[object] = []
        self.arrays: list[tuple[np.ndarray[Any, Any], bytes]] = []
        self.classes: list[type] = []
        self.class_names: list[str] = []
        self.class_values: list[object] = []
        self.seen: dict[int, tuple[int, object]] = {}
        self._on_object = on_object
        self._class_attributes: set[tuple[type, str]] = set()
        self._namespaces: dict[int, dict[str, Any]] = {}
        """The members of the user's classes and Python modules that were met."""
        self._member_names = {"forward"}
        """The attribute names in the user's functions that were met."""
        self._counters: list[tuple[str, Callable[[], object], object]] = []
        self._note_counter("draws from random", random.getstate)
        self._note_counter("draws from numpy.random", lambda: _generator_state(np.random))

    def first_effect(self) -> str | None:
        """Names a number or a random generator that has changed since the walk met it."""
        now = ((what, read(), before) for what, read, before in self._counters)
        return next((what for what, value, before in now if type(value) is type(before) and value != before), None)

    def attribute(self, owner: object, name: str) -> object:
        return self.describe(type(owner)), self._attribute(owner, name)

    def _attribute(self, owner: object, name: str) -> object:
        cls, own = type(owner), vars(owner)
        is_module = isinstance(owner, torch.nn.Module)
        if name == "__dict__":
            return None if is_module else self.describe(own)  # a module reads it to find its parameters
        if name in own:
            if issubclass(type(own[name]), Iterator) and not issubclass(type(own[name]), io.IOBase):
                self._note_counter(f"reads the iterator {name}", object)  # its position is hidden, so assume it moves
            return self.entry(own, name)
        if is_module and any(name in own[registry] for registry in REGISTRIES):
            return None
        inherited = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _MISSING)
        is_users = isinstance(inherited, FunctionType) and (name == "forward" or not _is_library(inherited))
        if hasattr(inherited, "__get__") and not is_users:  # what a method or a property reads is recorded by itself
            return None
        if inherited is not _MISSING and (cls, name) not in self._class_attributes:
            self._class_attributes.add((cls, name))
            self.classes.append(cls)
            self.class_names.append(name)
            self.class_values.append(inherited)
        return self.entry(own, name), self.describe(inherited)

    def entry(self, holder: dict[str, Any], name: str) -> object:
        self.entries.append((holder, name))
        if type(holder.get(name)) in (int, float):
            self._note_counter(f"changes {name}", partial(holder.get, name))
        return self.describe(holder.get(name, _MISSING))

    def describe(self, value: Any) -> object:
        cls = type(value)
        if issubclass(cls, _PLAIN):
            return cls, repr(value)  # by which NaN equals NaN, and 0.0 differs from -0.0
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        if issubclass(cls, dict | list | tuple | set | frozenset | deque):
            if not issubclass(cls, tuple | frozenset):
                self.containers.append(value)
            items = [own for pair in value.items() for own in pair] if issubclass(cls, dict) else value
            return cls, *map(self.describe, items)
        if issubclass(cls, np.ndarray):
            self.arrays.append((value, value.tobytes()))
            return value.dtype, value.shape, self.arrays[-1][1]
        if cls is FunctionType:
            return value.__code__, id(value.__code__), *self._captured_by(value)
        if cls is MethodType:
            return self.describe(value.__func__), self.describe(value.__self__)
        if issubclass(cls, partial):
            return tuple(map(self.describe, (value.func, value.args, value.keywords)))
        if cls in _WRAPPERS:
            return cls, self.describe(getattr(value, _WRAPPERS[cls]))
        if issubclass(cls, type):
            own_classes = (own for own in value.__mro__ if _is_users_module(sys.modules.get(own.__module__)))
            # `vars` gives a read-only proxy of a class's dict, and a snapshot needs the dict.
            return id(value), *(self._members(gc.get_referents(vars(own))[0]) for own in own_classes)
        if issubclass(cls, ModuleType) and _is_users_module(value):
            return id(value), self._members(vars(value))
        if cls is SimpleNamespace:
            return cls, self.describe(vars(value))
        if issubclass(cls, random.Random | np.random.RandomState | np.random.Generator):
            self._note_counter(f"draws from a {cls.__name__}", partial(_generator_state, value))
        elif not (issubclass(cls, _OPAQUE) or cls.__module__.startswith(_OPAQUE_PACKAGES)):
            if cls.__flags__ & _IMMUTABLE_TYPE:
                return cls, id(value)
            if not cls.__dictoffset__:  # it has slots
                self.containers.append(value)
                return cls, *map(self.describe, gc.get_referents(value))
            self._on_object(value)
            return id(value), self.describe(cls)
        return cls, id(value)

    def _captured_by(self, function: FunctionType) -> Iterator[object]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.containers.append(cell)
            if type(_contents(cell)) in (int, float):
                self._note_counter(f"changes {name}", partial(_contents, cell))
            yield self.describe(_contents(cell))
        if _is_library(function):
            return
        yield self.describe(function.__defaults__), self.describe(function.__kwdefaults__)
        names = names_in(function.__code__)
        variables, attributes = (
            {name for name, chain in uses if chain is not STORED} for uses in (names.globals, names.attributes)
        )
        new, self._member_names = attributes - self._member_names, self._member_names | attributes
        yield [self._entries_among(namespace, new) for namespace in list(self._namespaces.values())]
        yield [self.entry(function.__globals__, name) for name in sorted(variables)]
        yield [self.describe(sys.modules.get(name)) for name in sorted(names.imports)]
        if not {"environ", "getenv"}.isdisjoint(variables | attributes):
            yield self.describe(vars(os.environ)["_data"])

    def _members(self, namespace: dict[str, Any]) -> object:
        """Describes the members that the user's code names, and the special methods, which syntax calls unnamed."""
        if id(namespace) in self._namespaces:
            return None
        self._namespaces[id(namespace)] = namespace
        special = {name for name, own in namespace.items() if is_special(name) and type(own) is FunctionType}
        return self._entries_among(namespace, self._member_names | special - {"__init__"})

    def _entries_among(self, namespace: dict[str, Any], names: Iterable[str]) -> object:
        return [(name, self.entry(namespace, name)) for name in sorted(namespace.keys() & names)]

    def _note_counter(self, what: str, read: Callable[[], object]) -> None:
        self._counters.append((what, read, read()))


def _contents(cell: CellType) -> object:
    return next(iter(gc.get_referents(cell)), _MISSING)


def _generator_state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    is_modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    return [np.asarray(own).tolist() for own in pytree.tree_leaves(state)]


def _is_library(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_LIBRARIES)


def _is_users_module(module: ModuleType | None) -> bool:
    """A notebook's `__main__` has no file, and neither have Python's built-in modules."""
    members = vars(module) if module else {}
    return members.get("__name__") == "__main__" or not (members.get("__file__") or "<frozen").startswith(_LIBRARIES)
