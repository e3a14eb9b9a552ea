"""Finds everything that a function can read while it is traced, and makes a guard for each.

Python code can get an object only from a global, a closure, a default, an argument or an import, or as an attribute or
an item of an object that it already has. `ReadTracker` follows those routes from the compiled function. Just before
the code of a function that it has reached starts to run, it guards the variables which that code names, and the
attributes of those names on every object reached so far. So the guards always remember a value before it is read, and
code that never runs costs nothing. Library code is treated like the user's own.

C code cannot be followed. Unless `purity` lists it, reaching it makes the trace unprovable: a clock, a file, a random
generator and an iterator all end there.
"""

from __future__ import annotations

import gc
import operator
import sys
from abc import ABCMeta, get_cache_token
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, cast

import numpy as np

from .._core.modes import Handle
from .._core.tensor import Tensor
from .._io.arrays import as_array
from .._requests.queue import Queue
from . import purity
from .bytecode import LITERAL_LOOKUP, STORED, Chain, names_in
from .guards import ABSENT, EVERY_NAME, AttributeNames, Binding, Contents, Guards, Items, is_special
from .trace import Traced

_MOST_GUARDS = 100_000
"""Checking more than these would cost about as much as tracing again."""
_C_MEMBERS = (MethodDescriptorType, ClassMethodDescriptorType, WrapperDescriptorType, GetSetDescriptorType)
_BOOKKEEPING = ("__dict__", "__weakref__", "_abc_impl")
_CALL_HOOKS = ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile))


class ReadTracker:
    """Makes the guards of one trace. `add_root` the function and its static arguments, then call it in `watching`."""

    def __init__(self, queue: Queue) -> None:
        self.guards = Guards()
        self._queue = queue
        self._to_visit: deque[tuple[Any, str]] = deque()
        self._visited: dict[int, Any] = {}
        self._not_yet_run: dict[int, list[FunctionType]] = defaultdict(list)
        """The functions that were reached, by the `id` of their code."""
        self._attributes: dict[str, list[Binding]] = defaultdict(list)
        """The attributes of all the objects that were reached, by name. Only those that code names become guards."""
        self._attribute_uses: dict[str, set[Chain]] = defaultdict(set)
        self._used_names: set[str] = set()
        self._for_reflection: list[Binding] = []
        self._modules: list[str] = []
        self._variables: dict[tuple[int, str], Binding] = {}
        self._followed: set[tuple[Binding, Chain]] = set()
        self._append_only: dict[int, Items] = {}
        self._torch_generator: Contents | None = None
        self._has_abc_guard = False
        for name in purity.IMPLICIT_ATTRIBUTES:
            self._use_attribute(name, ())

    def add_root(self, value: Any, path: str) -> None:
        self._reach(value, path)
        self._visit_all()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Has Python report each call in this thread, through a hook that no debugger or profiler is using."""
        get_hook, set_hook = next((pair for pair in _CALL_HOOKS if pair[0]() is None), (None, None))
        if get_hook is None or set_hook is None:
            self.guards.give_up("a debugger and a profiler are both active, so what it reads cannot be watched")
            yield
            return
        not_yet_run = self._not_yet_run

        def hook(frame: FrameType, event: str, _: object) -> None:
            if id(frame.f_code) in not_yet_run and not purity.is_sdk_validation(frame):
                self._before_running(not_yet_run.pop(id(frame.f_code)))

        set_hook(hook)
        try:
            yield
        finally:
            if get_hook() is hook:
                set_hook(None)
            else:
                self.guards.give_up("a debugger or a profiler started while it was traced")
        if self._modules and EVERY_NAME in self._used_names:
            self._distrust(f"attributes of the module {self._modules[0]} by computed names")
        if self._torch_generator and not self._torch_generator.holds(lambda *_: False):
            self._distrust(self._torch_generator.path)

    def _distrust(self, what: str) -> None:
        self.guards.give_up(f"it uses {what}, which cannot be checked for changes")

    # From code to the objects that it names

    def _before_running(self, functions: list[FunctionType]) -> None:
        names = names_in(functions[0].__code__)
        for function in functions:
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                binding = Binding(f"{function.__name__}.{part}", partial(getattr, function, part))
                self._follow(binding, STORED if part == "__code__" else ())
            for name, chain in names.globals:
                self._follow(binding := self._variable(function.__globals__, name, name), chain)
                if binding.value is ABSENT:
                    self._follow(self._variable(cast(Any, function).__builtins__, name, name), chain)
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            for name, chain in names.cells:
                if name in cells:
                    self._follow(self._cell(cells[name], name), chain)
        for name, chain in names.attributes:
            self._use_attribute(name, chain)
        for name in names.imports:
            for module in (name, name.partition(".")[0]):
                self._follow(self._variable(sys.modules, module, module), ())
            if name not in sys.modules:
                self._distrust(f"the import of {name}")
        self._visit_all()

    def _variable(self, namespace: dict[str, Any], name: str, path: str) -> Binding:
        if (key := (id(namespace), name)) not in self._variables:
            read, write = partial(namespace.get, name, ABSENT), partial(namespace.__setitem__, name)
            self._variables[key] = Binding(path, read, write)
        return self._variables[key]

    def _cell(self, cell: Any, name: str) -> Binding:
        if (key := (id(cell), name)) not in self._variables:
            read = partial(getattr, cell, "cell_contents")
            self._variables[key] = Binding(name, read, partial(setattr, cell, "cell_contents"))
        return self._variables[key]

    def _use_attribute(self, name: str, chain: Chain) -> None:
        if chain in self._attribute_uses[name]:
            return
        self._attribute_uses[name].add(chain)
        self._used_names.add(name)
        if name in purity.INTROSPECTIVE_ATTRIBUTES:
            self._distrust(name)
        if name in purity.REFLECTIVE_ATTRIBUTES:
            self._use_every_attribute()
        for binding in self._attributes[name]:
            self._follow(binding, chain)

    def _use_every_attribute(self) -> None:
        self._used_names.add(EVERY_NAME)
        while self._for_reflection:
            self._follow(self._for_reflection.pop(), ())

    def _follow(self, binding: Binding, chain: Chain) -> None:
        """Guards a variable or an attribute, and as much of its value as code can get at by way of `chain`."""
        if (binding, chain) in self._followed:
            return
        self._followed.add((binding, chain))
        self.guards.add(binding)
        value, path, kind = binding.value, binding.path, type(binding.value)
        if value is ABSENT or chain is STORED or (chain is LITERAL_LOOKUP and (value is getattr or value is hasattr)):
            return
        if chain and kind in (ModuleType, SimpleNamespace) and chain[0] in vars(value):
            self._follow(self._variable(vars(value), chain[0], f"{path}.{chain[0]}"), chain[1:])
        elif len(chain) == 1 and chain[0] in purity.WRITERS.get(kind, ()):
            if kind in purity.CONTAINERS and id(value) not in self._append_only:
                self._append_only[id(value)] = Items(path, value, iter)  # in case code that runs later reads it
        else:
            self._reach(value, path)

    # From an object to those that it refers to

    def _reach(self, value: Any, path: str) -> None:
        kind = type(value)
        if kind in purity.SCALARS or kind is Traced:
            return
        if issubclass(kind, Handle) and value._queue is not self._queue:
            self._distrust(f"{path} of another session")
        elif kind is Tensor:
            self.guards.add_tensor(value, path)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._to_visit.append((value, path))

    def _visit_all(self) -> None:
        while self._to_visit:
            value, path = self._to_visit.popleft()
            if len(self.guards) > _MOST_GUARDS:
                self._distrust(f"a structure of over {_MOST_GUARDS:,} objects")
                self._to_visit.clear()
                return
            try:
                self._visit(value, path)
            except Exception:  # the function itself may never touch this object, so it must not fail because of it
                self._distrust(path)

    def _visit(self, value: Any, path: str) -> None:
        kind = type(value)
        if any(value is function for function in purity.REFLECTIVE_FUNCTIONS):
            self._use_every_attribute()
        elif purity.is_pure(value) or purity.is_constant(value):
            for name in purity.attributes_read_by(value):
                self._use_attribute(name, ())
        elif kind in (BuiltinFunctionType, MethodWrapperType):
            self._visit_c_function(value, path)
        elif kind in _C_MEMBERS:
            self._use_attribute(value.__name__, ())
            if not purity.is_pure(value.__objclass__):
                self._distrust(path)
        elif issubclass(kind, type):
            self._visit_class(value, path)
        elif (torch := sys.modules.get("torch")) and kind in (torch.Tensor, torch.nn.Parameter):
            self.guards.add(Contents(path, lambda: (_summary(value), value.grad is None or _summary(value.grad))))
            self._torch_generator = self._torch_generator or Contents(
                "PyTorch's random numbers", lambda: _summary(torch.get_rng_state())
            )
            self._add_attributes(vars(value), path, value)
        else:
            self._visit_instance(value, path)

    def _visit_c_function(self, function: Any, path: str) -> None:
        """A method is as safe as its object. A function that `purity` does not list could read anything."""
        owner, name = function.__self__, function.__name__
        if purity.is_pure(owner):
            return
        if isinstance(owner, str) and name in ("format", "format_map"):  # the template may name attributes
            self._use_every_attribute()
        method = getattr(type(owner), name, None)
        if type(method) not in _C_MEMBERS or isinstance(owner, type | ModuleType):
            self._distrust(path)
        else:
            self._reach(method, path)
            self._follow(Binding(path, lambda: owner), (name,))

    def _visit_class(self, cls: type, path: str) -> None:
        self._reach(type(cls), path)
        if isinstance(cls, ABCMeta) and not self._has_abc_guard:
            self._has_abc_guard = True
            self.guards.add(Contents("the classes registered with abstract base classes", get_cache_token))
        self._follow(Binding(f"the bases of {cls.__name__}", partial(getattr, cls, "__mro__")), STORED)
        if not (classes := purity.untrusted_classes(cls)):
            return
        for base in classes:
            self._reach(base, path)
        if classes[0] is cls:
            members = vars(cls)
            in_c = (own for name, own in members.items() if type(own) in _C_MEMBERS and name not in _BOOKKEEPING)
            if any(member.__objclass__ is cls for member in in_c):
                self._distrust(path)
                return
            self._add_attributes(members, cls.__name__, cls)
            self._add_c_attributes(cls, cls.__name__, ("__name__", "__qualname__"))
            for name, member in members.items():
                if type(member) is FunctionType:  # trusted code may call a method that no untrusted code names
                    self._reach(member, f"{cls.__name__}.{name}")

    def _visit_instance(self, value: Any, path: str) -> None:
        kind = type(value)
        self._reach(kind, path)
        if not purity.is_pure(kind):
            self.guards.add(Binding(f"the class of {path}", partial(type, value)))
        for base in kind.__mro__:
            if purity.is_pure(base) and base not in purity.TRANSPARENT:  # such as a zip, which is an iterator
                self._distrust(path)
            for part in purity.PARTS.get(base, ()):
                self._follow(Binding(path, partial(vars(base)[part].__get__, value)), ())
        for base in purity.untrusted_classes(kind):
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType and name not in _BOOKKEEPING:
                    read, write = partial(slot.__get__, value), partial(slot.__set__, value)
                    self._add_attribute(name, Binding(f"{path}.{name}", read, write), is_reflected=True)
        if (attributes := _own_attributes(value)) is not ABSENT:
            self.guards.add(Binding(f"{path}.__dict__", partial(object.__getattribute__, value, "__dict__")))
            self._add_attributes(attributes, path, value)

        if kind is FunctionType and not purity.is_trusted(value):
            self._not_yet_run[id(value.__code__)].append(value)
            self._add_c_attributes(
                value, path, ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
            )
        elif issubclass(kind, np.ndarray):
            if kind is not np.ndarray or value.dtype.hasobject:
                self._distrust(path)
            else:
                self.guards.add(Contents(path, partial(_summary, value)))
                self._add_c_attributes(value, path, ("base", "strides", "flags"))
        elif kind in purity.HOLDERS:
            self._add_items(Items(path, value, _referents))
        elif container := next((base for base in purity.CONTAINERS if issubclass(kind, base)), None):
            self._add_items(self._append_only.get(id(value)) or Items(path, value, *_views(container)))

    def _add_items(self, guard: Items) -> None:
        self.guards.add(guard)
        for key, item in guard.entries():
            if type(key) not in purity.SCALARS:
                self._reach(key, f"a key of {guard.path}")
            if type(item) not in purity.SCALARS:
                self._reach(item, guard.path_of(key))

    def _add_attributes(self, attributes: Any, path: str, owner: Any) -> None:
        kind = type(owner)
        is_module = issubclass(kind, ModuleType)
        write = partial(type.__setattr__, owner) if issubclass(kind, type) else partial(operator.setitem, attributes)
        is_sdk = purity.is_sdk(owner.__name__ if is_module else kind.__module__)
        if is_module and not is_sdk:  # all of a module's attributes would lead to all of Python
            self._modules.append(path)
        # A path's class refers to modules, but a path is only text until a method, which is watched, uses it.
        is_path_class = issubclass(kind, type) and owner.__module__.partition(".")[0] == "pathlib"
        hides_from_reflection = is_path_class or (is_module and not is_sdk)
        is_bag = issubclass(kind, SimpleNamespace)  # its == and repr are C code that reads every attribute
        self.guards.add(AttributeNames(path, attributes, {EVERY_NAME} if is_bag else self._used_names))
        for name, value in list(attributes.items()):
            if name in _BOOKKEEPING or (is_sdk and name.startswith("_") and not is_special(name)):
                continue
            binding = Binding(f"{path}.{name}", partial(attributes.get, name, ABSENT), partial(write, name))
            is_machinery = is_special(name) and type(value) not in purity.SCALARS
            self._add_attribute(name, binding, is_reflected=not (hides_from_reflection or is_machinery))
            if name == "__array_interface__":  # NumPy reads memory through the address in it
                self._distrust(path)
            if is_bag or (is_special(name) and (callable(value) or hasattr(type(value), "__get__"))):
                self._follow(binding, ())  # syntax calls special methods without naming them

    def _add_c_attributes(self, owner: Any, path: str, names: tuple[str, ...]) -> None:
        """Adds attributes that can change, but are in no `__dict__`."""
        for name in names:
            self._add_attribute(name, Binding(f"{path}.{name}", partial(getattr, owner, name)), is_reflected=False)

    def _add_attribute(self, name: str, binding: Binding, is_reflected: bool) -> None:
        self._attributes[name].append(binding)
        for chain in list(self._attribute_uses.get(name, ())):
            self._follow(binding, chain)
        if is_reflected and EVERY_NAME in self._used_names:
            self._follow(binding, ())
        elif is_reflected:
            self._for_reflection.append(binding)


def _own_attributes(value: object) -> Any:
    with suppress(AttributeError):
        if type(value).__dictoffset__:
            return object.__getattribute__(value, "__dict__")
    return ABSENT


def _views(base: Any) -> tuple[Callable[[Any], Any], ...]:
    """Reads through the methods of `base`, since those of a subclass could hide something."""
    return (base.keys, base.values) if issubclass(base, dict) else (base.__iter__,)


def _referents(holder: object) -> tuple[Any, ...]:
    attributes = _own_attributes(holder)
    return tuple(own for own in gc.get_referents(holder) if own is not attributes)


def _summary(array: Any) -> object:
    values = array if isinstance(array, np.ndarray) else as_array(array)
    return values.shape, values.dtype, values.tobytes()
