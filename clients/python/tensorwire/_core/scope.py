"""Where an op goes: into the session's queue, or into the program that is being traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from tensorwire_engine.core.dtypes import DType, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.programs.functions import Scalar

from .._io.arrays import as_array
from .._io.trees import flatten
from .modes import TRACE
from .session import Dispatcher, SessionCore
from .tensor import Tensor

AnyTensor = Tensor[Any]

ONE_FLOAT, ONE_WHOLE = MemoryDesc([1]), MemoryDesc([1], DType.S64)


class Feed(NamedTuple):
    """An input whose value is asked for at every run."""

    desc: MemoryDesc
    value: Callable[[], Any]
    is_seed: bool = False


class Scope(Dispatcher[AnyTensor]):
    """`Eager` and `Trace` are its two implementations."""

    session: SessionCore[Any]

    def tensor(self, value: Any) -> AnyTensor:
        if isinstance(value, Tensor):
            return value
        array = as_array(value)
        return self.constant(array, MemoryDesc(array.shape, nearest_dtype(array.dtype)))

    def operand(self, value: Any) -> AnyTensor | Scalar:
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, Scalar) else self.tensor(value)

    def dropout_feeds(self) -> dict[str, Feed]:
        randomness = self.session._randomness
        return {
            "dropout_seed": Feed(ONE_WHOLE, lambda: (randomness.seed + 2**63) % 2**64 - 2**63, is_seed=True),
            "dropout_offset": Feed(ONE_WHOLE, randomness.take),
        }


def scope_of(name: str, arguments: Any) -> Scope:
    """The scope for a call to the function `name`: that of the first tensor among its arguments."""
    for leaf in flatten(arguments)[0]:
        if isinstance(leaf, Tensor):
            return cast(Scope, leaf._scope)
    if trace := TRACE.get():
        return cast(Scope, trace)
    rule = f"{name} needs at least one tensor, alone or in dicts, lists and tuples, to know the session"
    raise InvalidArguments(f"{rule}: make one with session.upload")
