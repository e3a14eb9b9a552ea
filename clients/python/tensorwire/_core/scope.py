"""Where an op goes: into the session's queue, or into the program that is being traced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorwire_engine.core.dtypes import DType, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs.functions import Scalar

from .._io.arrays import as_array
from .._io.trees import flatten
from .modes import TRACE
from .tensor import Tensor

if TYPE_CHECKING:
    from .._session.session import Session

AnyTensor = Tensor[Any]

ONE_FLOAT, ONE_WHOLE = MemoryDesc([1]), MemoryDesc([1], DType.S64)


class Feed(NamedTuple):
    """An input whose value is asked for at every run."""

    desc: MemoryDesc
    value: Callable[[], Any]


class Scope(ABC):
    session: Session[Any]

    @abstractmethod
    def run(self, op: Descriptor | Operation, args: Mapping[str, Any], detach: bool = False) -> dict[str, AnyTensor]:
        """Gives the outputs and the `inout` arguments."""

    @abstractmethod
    def constant(self, values: Any, desc: MemoryDesc) -> AnyTensor: ...

    @abstractmethod
    def fed(self, feed: Feed) -> AnyTensor: ...

    @abstractmethod
    def dropout_arguments(self, probability: float | AnyTensor) -> dict[str, AnyTensor]: ...

    @abstractmethod
    def assign(self, target: Any, value: Any) -> None: ...

    @abstractmethod
    def together(self, body: Callable[[], Any]) -> Any:
        """Calls `body`, whose ops are then within one program."""

    def tensor(self, value: Any) -> AnyTensor:
        if isinstance(value, Tensor):
            return value
        array = as_array(value)
        return self.constant(array, MemoryDesc(array.shape, nearest_dtype(array.dtype)))

    def operand(self, value: Any) -> AnyTensor | Scalar:
        """A number stays one, since it then takes the dtype of the tensor beside it."""
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, Scalar) else self.tensor(value)

    def dropout_feeds(self) -> dict[str, Feed]:
        randomness = self.session._randomness
        return {
            "dropout_seed": Feed(ONE_WHOLE, lambda: np.uint64(randomness.seed).view(np.int64)),
            "dropout_offset": Feed(ONE_WHOLE, randomness.take),
        }


def scope_of(name: str, arguments: Any) -> Scope:
    """That of the tensors among the arguments of a call to `name`."""
    for leaf in flatten(arguments)[0]:
        if isinstance(leaf, Tensor):
            return leaf._scope
    if trace := TRACE.get():
        return trace
    rule = f"{name} needs at least one tensor, alone or in dicts, lists and tuples, to know the session"
    raise InvalidArguments(f"{rule}: make one with session.upload")
