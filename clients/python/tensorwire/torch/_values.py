"""The values that stand for an exported graph's tensors while it is written as ops.

Reshapes and broadcasts are deferred until an op needs their result. The elementwise ops between two linear layers
therefore run on the layers' own matrices, where the planner can fuse them, and a broadcast mask is never expanded.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from tensorwire_engine.core.cached import cached_property
from tensorwire_engine.core.dtypes import Array, DType, convert
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor, Fill
from tensorwire_engine.programs import functions

from .._core.scope import AnyTensor
from .._io.arrays import as_array
from .._tracing.eager import Eager
from ._dtypes import stored_as
from ._sizes import Dims

if TYPE_CHECKING:
    from .._session.session import Session


class Constants:
    """The uploaded constants. Programs share equal ones, and a constant is freed with the last program that uses it."""

    def __init__(self, session: Session[Any]) -> None:
        self.session = session
        self._uploaded: WeakValueDictionary[object, AnyTensor] = WeakValueDictionary()

    def tensor(self, array: Array, desc: MemoryDesc) -> AnyTensor:
        key = desc, hashlib.sha256(array.tobytes()).digest()
        if (tensor := self._uploaded.get(key)) is None:
            tensor = self._uploaded[key] = Eager(self.session).constant(array, desc)
            self.session._queue.seal(self.session._queue.default_stream)  # so that a refused call does not cancel it
        return tensor


class Value:
    """A tensor that is reshaped to `core`, and then broadcast to `dims`. It is an operand of `programs.functions`."""

    expanded: AnyTensor | None = None
    """The tensor with `dims`, once an op has needed it."""

    def __init__(self, constants: Constants, stored: AnyTensor, core: Dims | None = None, dims: Dims | None = None):
        self._constants, self._stored = constants, stored
        self.core: Dims = stored.shape if core is None else core
        self.dims: Dims = self.core if dims is None else dims
        self.dtype: DType = stored.dtype

    @cached_property
    def desc(self) -> MemoryDesc:
        return MemoryDesc(self.dims, self.dtype)

    @property
    def tensor(self) -> AnyTensor:
        if self.expanded is None:
            self.expanded = functions.broadcast_to(self._as(self.core), self.dims)
        return self.expanded

    @property
    def tensors(self) -> list[AnyTensor]:
        """Those that it holds so far, the stored one first."""
        return [self._stored] if self.expanded is None else [self._stored, self.expanded]

    def over(self, stored: AnyTensor, expanded: AnyTensor | None = None) -> Value:
        """A value like this one, of other tensors."""
        value = Value(self._constants, stored, self.core, self.dims)
        value.expanded = expanded
        return value

    def compact(self) -> Value:
        """The same value without its deferred broadcast."""
        return self._seen(self.core, self.core)

    def copy(self) -> Value:
        """A copy that an op may update in place. No gradient passes through it."""
        return Value(self._constants, functions.detach(self.tensor))

    def constant(self, values: Any, dtype: DType | None = None) -> Constant:
        """A constant in the same program."""
        return Constant(self._constants, values, dtype)

    def _as(self, dims: Dims) -> AnyTensor:
        """The stored elements, reshaped to `dims`."""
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
        if op.kind == "check" and isinstance(known := args["src"], Constant):
            if not known.array.all():
                raise InvalidArguments(op.message)
            return {}
        if op.kind == "check":
            args = {"src": args["src"].compact()}
        if op.kind == "reorder" and isinstance(known := args["src"], Constant) and known.dtype is DType.F64 and op.dst:
            return {"dst": self.constant(np.broadcast_to(known.array, known.dims), op.dst.dtype)}  # needs no f64 device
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
    """Values that the client knows. They are uploaded only if an op reads them, and without axes that only repeat."""

    def __init__(self, constants: Constants, values: Any, dtype: DType | None = None) -> None:
        self._constants = constants
        array = as_array(values)
        self.dims, self.dtype = array.shape, dtype or stored_as(getattr(torch, array.dtype.name))
        bits = f"i{array.itemsize}"  # compared as numbers, 0 and −0 would be equal
        for axis in range(array.ndim if array.size else 0):
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if not array.strides[axis] or (array.view(bits) == first.view(bits)).all() else array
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
