"""Allowlists of the types and functions that guards cannot inspect, but may trust. Anything else is distrusted."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import bisect
import builtins
import cmath
import collections
import functools
import heapq
import itertools
import logging
import math
import operator
import re
import sys
import types
import warnings
from collections.abc import Iterable

import numpy as np

_IMMUTABLE_TYPE_FLAG = 1 << 8
"""The flag that Python sets on classes written in C."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, types.EllipsisType})
_CONSTANTS = SCALARS | {
    types.NotImplementedType,
    types.GenericAlias,
    types.UnionType,
    types.MemberDescriptorType,
    re.Pattern,
    type(sys.float_info),
    type(vars(collections.namedtuple("Pair", "first")).get("first")),
}

CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)
"""The container classes that guards inspect, with each subclass before its base."""
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
}
"""C classes whose state is in these attributes."""
HOLDERS: frozenset[type] = frozenset(
    {
        types.MappingProxyType,
        operator.itemgetter,
        type(functools.cache(len)),
        *map(type, (globals().keys(), globals().values(), globals().items())),
    }
)
"""C classes whose state is the objects that they refer to."""
TRANSPARENT = frozenset(
    {object, type, types.FunctionType, types.ModuleType, types.SimpleNamespace, np.ndarray}
    | {*SCALARS, *CONTAINERS, *PARTS, *HOLDERS}
)
"""The C classes whose instances have no state that the guards miss."""

_LOGGING = ("debug", "info", "warning", "error", "critical", "exception", "log")
WRITERS: dict[type, tuple[str, ...]] = {
    list: ("append",),
    collections.deque: ("append",),
    logging.Logger: _LOGGING,
    logging.RootLogger: _LOGGING,
}
"""Write-only methods, which reveal nothing of their object's state."""

REFLECTIVE_FUNCTIONS = (getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller)
REFLECTIVE_ATTRIBUTES = frozenset(
    {"__dict__", "__dir__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
)
"""Code that uses one of these, or one of the functions, may read any attribute."""
INTROSPECTIVE_ATTRIBUTES = frozenset(
    {"__builtins__", "__closure__", "__code__", "__defaults__", "__globals__", "__kwdefaults__", "__subclasses__"}
    | {"ag_frame", "cr_frame", "gi_frame", "tb_frame"}
)
"""Code that uses one of these may read anything at all."""
IMPLICIT_ATTRIBUTES = ("__wrapped__", "_make", "_member_map_", "_missing_", "_value_", "fget", "keys")
"""Trusted code reads these from the objects that it is given."""

_SDK = ("tensorwire.", "tensorwire_engine.")
_SDK_WITH_OUTSIDE_STATE = ("tensorwire._demo.", "tensorwire._session.connect.", "tensorwire.torch.")
_CLASS_MACHINERY = ("abc", "enum", "typing")
_IMPURE_BUILTINS = ("__import__", "__loader__", "breakpoint", "eval", "exec", "globals", "input", "locals", "open")
_NUMPY_CONSTRUCTORS = (
    *("arange", "array", "asanyarray", "asarray", "ascontiguousarray", "dtype", "errstate", "eye", "finfo", "full"),
    *("identity", "iinfo", "indices", "isscalar", "ndarray", "ndindex", "ones", "tri", "tril_indices", "triu_indices"),
    *("empty", "zeros"),
)


def _is_c_callable(value: object) -> bool:
    if isinstance(value, type):
        return bool(value.__flags__ & _IMMUTABLE_TYPE_FLAG)
    return isinstance(value, types.BuiltinFunctionType)


def _pure_callables() -> Iterable[object]:
    for module in (builtins, math, cmath, operator, itertools, bisect, heapq, _abc):
        members = vars(module).items()
        yield from (own for name, own in members if _is_c_callable(own) and name not in _IMPURE_BUILTINS)
    yield from (functools.reduce, types.GenericAlias, warnings.warn, *TRANSPARENT)
    yield from (getattr(logging, name) for name in _LOGGING)
    yield from (getattr(np, name) for name in _NUMPY_CONSTRUCTORS)
    for own in (*vars(np).values(), *vars(np.linalg).values()):
        is_number_type = isinstance(own, type) and issubclass(own, np.number | np.bool_)
        if is_number_type or isinstance(own, np.ufunc | type(np.sum)):  # np.sum's class is that of all array functions
            yield own


_PURE = {id(own): own for own in _pure_callables()}


def is_pure(value: object) -> bool:
    """Whether this function or class has results that depend only on its arguments. It may have effects, like
    `print`.
    """
    return id(value) in _PURE


def attributes_read_by(function: object) -> tuple[str, ...]:
    """What a pure function may read from an argument: `np.size(x)` and `np.sum(x)` first try `x.size` and `x.sum`."""
    is_numpy = isinstance(function, np.ufunc | type(np.sum))
    return (function.__name__, "dtype", "shape") if is_numpy else ()  # type: ignore[attr-defined]


def is_constant(value: object) -> bool:
    """Whether this can never change, and refers to nothing that can."""
    kind = type(value)
    return kind in _CONSTANTS or (is_pure(kind) and issubclass(kind, np.generic)) or issubclass(kind, np.dtype)


def is_sdk(module: object) -> bool:
    """Whether this names a module of the SDK, whose code turns all mutable state into program inputs or guards."""
    prefix = f"{module}."
    return prefix.startswith(_SDK) and not prefix.startswith(_SDK_WITH_OUTSIDE_STATE)


def is_trusted(function: types.FunctionType) -> bool:
    """Whether a function needs no guards. The `enum` module only looks up members, which `IMPLICIT_ATTRIBUTES`
    covers.
    """
    module = function.__globals__.get("__name__")
    return is_sdk(module) or module == "enum"


def is_sdk_validation(frame: types.FrameType | None) -> bool:
    """Whether the frame is pydantic validating the SDK's descriptors, as opposed to a user's pydantic model."""
    in_pydantic = False
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("pydantic", "abc"):
        frame, in_pydantic = frame.f_back, True
    return in_pydantic and frame is not None and is_sdk(frame.f_globals.get("__name__"))


def untrusted_classes(cls: type) -> list[type]:
    """The classes in the method resolution order of `cls` whose members need guards."""
    sdk_bases = {base for own in cls.__mro__ if is_sdk(own.__module__) for base in own.__mro__}
    return [own for own in cls.__mro__ if not (is_pure(own) or own in sdk_bases or own.__module__ in _CLASS_MACHINERY)]
