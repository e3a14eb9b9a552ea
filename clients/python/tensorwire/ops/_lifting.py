"""Lets a function over operands take what users hold: arrays, lists and NumPy's scalars."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any, cast

import numpy as np

from tensorwire_engine.core.errors import InvalidArguments, brief

from .._core.operators import Function, unshared
from .._core.scope import Scope, scope_of
from .._core.tensor import Tensor


def lifted(function: Function) -> Function:
    """The parameters whose annotations name `X`, the type of an operand, are those that take tensors."""
    signature = inspect.signature(function)
    types = {name: set(re.findall(r"\w+", own.annotation)) for name, own in signature.parameters.items()}

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        scope = scope_of(function.__name__, (args, kwargs))
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}({', '.join(types)}): {error}") from None
        return function(**{name: _argument(scope, name, types[name], value) for name, value in given.items()})

    public.__module__ = "tensorwire.ops"
    return cast(Function, unshared(public))


def _argument(scope: Scope, name: str, types: set[str], value: Any) -> Any:
    if "X" not in types:
        if isinstance(value, Tensor):
            hint = "a compiled function gets floats and lists as tensors, so give it this through a closure or a tuple"
            raise InvalidArguments(f"{name} is a setting, and cannot be {brief(value)}; {hint}")
        return value.item() if isinstance(value, np.generic) else value
    if value is None and "None" in types:
        return None
    if "Sequence" in types:
        return [scope.tensor(entry) for entry in value]
    return scope.operand(value) if types & {"Scalar", "float"} else scope.tensor(value)
