"""What an exported graph's tensors are while it is being written as ops.

Reshapes and broadcasts are put off. So the ops between two linear layers work on the same rows, where the planner can
fuse them, and a mask stays as small as it began.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from tensorwire_engine.core.dtypes import Array, DType, convert, nearest_dtype
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor, Fill
from tensorwire_engine.programs import functions

from .._core.scope import AnyTensor
from .._io.arrays import as_array
from .._tracing.eager import Eager
from ._sizes import Dims

if TYPE_CHECKING:
    from .._session.session import Session


class Constants:
    """Folded tensors on the server. Programs share equal ones, which go when the last of those does."""

    def __init__(self, session: Session[Any]) -> None:
        self.session = session
        self._uploaded: WeakValueDictionary[object, AnyTensor] = WeakValueDictionary()

    def tensor(self, array: Array, desc: MemoryDesc) -> AnyTensor:
        key = desc, hashlib.sha256(array.tobytes()).digest()
        if (tensor := self._uploaded.get(key)) is None:
            tensor = self._uploaded[key] = Eager(self.session).constant(array, desc)
            self.session._queue.seal(self.session._queue.default_lane)  # or a refused call would take it along
        return tensor


class Value:
    """A tensor that is reshaped to `core`, and then broadcast to `dims`. It is an operand of `graph.functions`."""

    def __init__(self, constants: Constants, stored: AnyTensor, core: Dims | None = None, dims: Dims | None = None):
        self._constants, self._stored = constants, stored
        self.core: Dims = stored.shape if core is None else core
        self.dims: Dims = self.core if dims is None else dims
        self.dtype: DType = stored.dtype

    @cached_property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.dims, self.dtype)

    @cached_property
    def tensor(self) -> AnyTensor:
        return functions.broadcast_to(self._as(self.core), self.dims)

    def compact(self) -> Value:
        """Before its broadcast."""
        return self._seen(self.core, self.core)

    def copy(self) -> Value:
        """One that an update of either leaves alone. No gradient passes."""
        return Value(self._constants, functions.detach(self.tensor))

    def constant(self, values: Any) -> Constant:
        """Another operand of the same program."""
        return Constant(self._constants, values)

    def _as(self, dims: Dims) -> AnyTensor:
        """The elements of `core`."""
        return functions.reshape(self._stored, dims)

    def _seen(self, core: Dims, dims: Dims) -> Value:
        return Value(self._constants, self._stored, core, dims)

    def _reshaped(self, dims: Dims) -> Value:
        if self.core == self.dims:
            return self._seen(dims, dims)
        if [size for size in dims if size != 1] != [size for size in self.dims if size != 1]:
            return Value(self._constants, self.tensor, dims)
        kept = (own for own, size in zip(self.core, self.dims, strict=True) if size != 1)
        return self._seen(tuple(1 if size == 1 else next(kept) for size in dims), dims)

    @property
    def _is_in_rows(self) -> bool:
        return len(self.core) > 2 and self._stored.shape == _rows(self.core)

    def _run(self, descriptor: Descriptor, args: Mapping[str, Value], detach: bool = False) -> Mapping[str, Value]:
        op: Any = descriptor
        if op.kind == "reshape":
            return {"dst": args["src"]._reshaped(tuple(op.dst.dims))}
        if op.kind == "broadcast":
            return {"dst": args["src"]._seen(args["src"].core, tuple(op.dst.dims))}
        if op.kind == "fill":
            number = np.array(float(op.value) if op.dst.dtype.is_floating else op.value)
            return {"dst": self.constant(np.broadcast_to(convert(number, op.dst.dtype), op.dst.dims))}
        if op.kind in ("eltwise", "binary", "reorder") and not (op.dropout and args["src"].core != args["src"].dims):
            return {"dst": self._run_on_cores(descriptor, args, detach)}
        results = self._constants.session._scope.run(op, {name: own.tensor for name, own in args.items()}, detach)
        return {name: Value(self._constants, tensor) for name, tensor in results.items()}

    def _run_on_cores(self, descriptor: Descriptor, args: Mapping[str, Value], detach: bool) -> Value:
        sources = [value for name, value in args.items() if name.startswith("src")]
        core = functions.broadcast_dims(*(value.core for value in sources))
        in_rows = any(value._is_in_rows and value.core == core for value in sources) and all(
            value.core == core or math.prod(value.core[:-1]) == 1 for value in sources
        )
        tensors = {
            name: own._as(_rows(own.core) if in_rows and own in sources else own.core) for name, own in args.items()
        }
        result = self._constants.session._scope.run(descriptor, tensors, detach)["dst"]
        return Value(self._constants, result, core, functions.broadcast_dims(*(value.dims for value in sources)))

    def _dropout_arguments(self, probability: Any) -> Mapping[str, Value]:
        arguments = self._constants.session._scope.dropout_arguments(probability)
        return {name: Value(self._constants, tensor) for name, tensor in arguments.items()}


class Constant(Value):
    """Values that are known here. They go to the server if an op reads them, less what repeats along an axis."""

    def __init__(self, constants: Constants, values: Any) -> None:
        self._constants = constants
        array = as_array(values)
        self.dims, self.dtype = array.shape, nearest_dtype(array.dtype)
        for axis in range(array.ndim if array.size else 0):
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if not array.strides[axis] or (array == first).all() else array
        self.array: Array = convert(array, self.dtype)
        self.core = array.shape

    def _as(self, dims: Dims) -> AnyTensor:
        desc = MemoryDesc(dims, self.dtype)
        if self.array.size > 1:
            return self._constants.tensor(self.array.reshape(dims), desc)
        number = (float if self.dtype.is_floating else int)(self.array.item() if self.array.size else 0)
        return self._constants.session._scope.run(Fill(value=number, dst=desc), {})["dst"]

    def _seen(self, core: Dims, dims: Dims) -> Value:
        return self.constant(np.broadcast_to(self.array.reshape(core), dims))

    def _reshaped(self, dims: Dims) -> Value:
        return self.constant(np.broadcast_to(self.array, self.dims).reshape(dims))

    @property
    def _is_in_rows(self) -> bool:
        return False


def _rows(dims: Dims) -> Dims:
    return math.prod(dims[:-1]), dims[-1]
