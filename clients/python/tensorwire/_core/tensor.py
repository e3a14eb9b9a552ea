"""`Tensor`: a handle to memory on the server."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.memory import MemoryDesc

from .._io.trees import mapped
from .._requests.queue import UNNAMED
from .._transport.effects import Steps
from .modes import Mode, io, refuse_in_trace
from .operators import Operators
from .session import Dispatcher, TensorHandle


class Tensor(Operators, TensorHandle[Mode]):
    """Memory on the server. One without a name is freed when Python drops it."""

    __slots__ = ()

    @property
    def desc(self) -> MemoryDesc:
        """The dims, dtype and layout."""
        return self._slot.desc

    @property
    def name(self) -> str | None:
        """The name that it was given, if any."""
        return None if self._slot.name.startswith(UNNAMED) else self._slot.name

    @io
    def numpy(self) -> Steps[Array]:
        """Runs what is queued, and gives the values as a new row-major array in logical order."""
        return (yield from self._queue.fetch([self._slot]))[0]

    @io
    def item(self) -> Steps[Any]:
        """The value of a tensor of one element, as a Python number."""
        if math.prod(self.shape) != 1:
            raise TypeError(f"only a tensor of one element is a number, not {self}")
        return (yield from self._queue.fetch([self._slot]))[0].item()

    @io
    def free(self) -> Steps[None]:
        """Frees the memory now. A tensor that has a name lasts until this is called, or its session ends."""
        yield from self._queue.free(self._slot)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        self._check_readable()
        if copy is False:
            raise ValueError("a tensor lives on the server, so it cannot become an array without a copy")
        values: Array = self._queue.driver.run(self._queue.fetch([self._slot]))[0]
        return values if dtype is None else values.astype(dtype, copy=False)

    def __array_function__(self, function: Callable[..., Any], types: object, args: Any, kwargs: Any) -> Any:
        """NumPy's functions work on the values. Else `np.mean` would call the method of that name."""
        args, kwargs = mapped(lambda leaf: np.asarray(leaf) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
        return function(*args, **kwargs)

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else repr(self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value: choose with tw.ops.where, or test what numpy() gives")

    def __del__(self) -> None:
        if self._slot.name.startswith(UNNAMED):
            self._queue.sender.garbage.append(self._slot)

    def __repr__(self) -> str:
        return f"<Tensor {self.desc}>" if self.name is None else f"<Tensor {self.name!r} {self.desc}>"

    @property
    def _scope(self) -> Dispatcher[Any]:
        return self._session._scope

    def _check_readable(self) -> None:
        refuse_in_trace(self, f"reading {self}", "compute with tw.ops, and return what you want to read")
        if not self._queue.driver.blocks:
            raise TypeError("the tensor of an async session is read with `await tensor.numpy()`")

    def _number(self) -> Any:
        self._check_readable()
        return self.item()  # type: ignore[arg-type]
