"""Python's operators on a tensor. They are the functions of `tw.ops`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from numpy.typing import DTypeLike

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor, Reorder
from tensorwire_engine.programs import functions
from tensorwire_engine.programs.functions import Axes, Scalar

from .._io.arrays import is_array
from .._io.trees import flatten, mapped
from .session import Dispatcher

Own = TypeVar("Own", bound="Operators")
Function = TypeVar("Function", bound=Callable[..., Any])


def unshared(function: Function) -> Function:
    """Copies any result that is one of the arguments. Otherwise `+=` would change both, but only for some shapes."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {id(leaf) for leaf in flatten((args, kwargs))[0]}
        results = function(*args, **kwargs)
        return mapped(lambda own: functions.apply(Reorder(), src=own) if id(own) in given else own, results)

    return cast(Function, call)


def _forward(function: Callable[[Any, Any], Any]) -> Callable[[Own, Any], Own]:
    return _with_operand(unshared(function))


def _with_operand(function: Callable[[Any, Any], Any]) -> Callable[[Own, Any], Own]:
    def method(self: Own, other: Any) -> Any:
        return function(self, self._scope.operand(other)) if _is_operand(other) else NotImplemented

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Own, Any], Own]:
    return _forward(lambda own, other: function(other, own))


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[Own, Any], Own]:
    def update(own: Own, other: Any) -> Own:
        own._scope.run_as_program(lambda: own._scope.assign(own, function(own, other)))
        return own

    return _with_operand(update)


def _is_operand(value: object) -> bool:
    return isinstance(value, Scalar) or is_array(value)


def _of_masks(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*values: Any) -> Any:
        if (dtype := functions.result_type(*values)) is not DType.BOOL:
            raise InvalidArguments(f"&, |, ^ and ~ take bool tensors, got {dtype}: there are no bitwise operations")
        return function(*values)

    return checked


def _matmul(a: Any, b: Any) -> Any:
    if isinstance(a, Scalar) or isinstance(b, Scalar):
        raise InvalidArguments("@ multiplies tensors: for a number, use *")
    return functions.matmul(a, b)


class Operators:
    __slots__ = ()
    __array_priority__ = 100  # so that `array + tensor` runs on the server too

    @property
    def desc(self) -> MemoryDesc:
        raise NotImplementedError

    @property
    def _scope(self) -> Dispatcher[Any]:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self.desc.dims

    @property
    def ndim(self) -> int:
        return len(self.desc.dims)

    @property
    def dtype(self) -> DType:
        return self.desc.dtype

    @property
    @unshared
    def T(self) -> Self:
        """With its axes in reverse order."""
        return functions.transpose(self)

    @unshared
    def reshape(self, *dims: Any) -> Self:
        """Takes the dims one by one, or as a sequence. One may be -1."""
        return functions.reshape(self, dims[0] if len(dims) == 1 else dims)

    @unshared
    def transpose(self, *axes: Any) -> Self:
        """NumPy's: it takes the new order of all axes. To exchange two, use `tw.ops.swapaxes`."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        if order and len(order) != self.ndim:
            rule = f"transpose needs an order of all {self.ndim} axes, got {list(order)}"
            raise InvalidArguments(f"{rule}; tw.ops.swapaxes exchanges two")
        return functions.transpose(self, order or None)

    @unshared
    def astype(self, dtype: DType | DTypeLike) -> Self:
        """Floats become integers by dropping their fraction. What is out of range saturates."""
        return functions.cast(self, DType(dtype))  # type: ignore[arg-type]

    @unshared
    def sum(self, axis: Axes | None = None, keepdims: bool = False) -> Self:
        return functions.sum(self, axis, keepdims)

    @unshared
    def mean(self, axis: Axes | None = None, keepdims: bool = False) -> Self:
        return functions.mean(self, axis, keepdims)

    @unshared
    def max(self, axis: Axes | None = None, keepdims: bool = False) -> Self:
        return functions.max(self, axis, keepdims)

    @unshared
    def min(self, axis: Axes | None = None, keepdims: bool = False) -> Self:
        return functions.min(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Self:
        return functions.argmax(self, axis, keepdims)

    def assign(self, value: Any) -> Self:
        """Overwrites this tensor. It keeps its dims, dtype and layout, and if the work fails, its values too."""
        self._scope.assign(self, value)
        return self

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    @unshared
    def __getitem__(self, key: Any) -> Self:
        entries = key if isinstance(key, tuple) else (key,)
        return functions.index(self, tuple(self._scope.operand(own) if is_array(own) else own for own in entries))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a part of a tensor cannot be assigned: use tw.ops.where or tw.ops.scatter, and then assign")

    def __neg__(self) -> Self:
        return functions.negative(self)

    @unshared
    def __abs__(self) -> Self:
        return functions.abs(self)

    def __invert__(self) -> Self:
        inverse: Self = _of_masks(functions.logical_not)(self)
        return inverse

    __add__, __radd__, __iadd__ = _forward(functions.add), _reflected(functions.add), _in_place(functions.add)
    __sub__, __rsub__ = _forward(functions.subtract), _reflected(functions.subtract)
    __mul__, __rmul__ = _forward(functions.multiply), _reflected(functions.multiply)
    __truediv__, __rtruediv__ = _forward(functions.divide), _reflected(functions.divide)
    __floordiv__, __rfloordiv__ = _forward(functions.floor_divide), _reflected(functions.floor_divide)
    __mod__, __rmod__ = _forward(functions.remainder), _reflected(functions.remainder)
    __pow__, __rpow__ = _forward(functions.power), _reflected(functions.power)
    __matmul__, __rmatmul__ = _forward(_matmul), _reflected(_matmul)
    __and__ = __rand__ = _forward(_of_masks(functions.logical_and))
    __or__ = __ror__ = _forward(_of_masks(functions.logical_or))
    __xor__ = __rxor__ = _forward(_of_masks(functions.logical_xor))
    __lt__, __le__ = _forward(functions.less), _forward(functions.less_equal)
    __gt__, __ge__ = _forward(functions.greater), _forward(functions.greater_equal)
    __eq__, __ne__ = _forward(functions.equal), _forward(functions.not_equal)  # type: ignore[assignment]
    __hash__ = object.__hash__

    __isub__, __imul__ = _in_place(functions.subtract), _in_place(functions.multiply)
    __itruediv__, __ifloordiv__ = _in_place(functions.divide), _in_place(functions.floor_divide)
    __imod__, __ipow__ = _in_place(functions.remainder), _in_place(functions.power)
    __iand__, __ior__ = _in_place(_of_masks(functions.logical_and)), _in_place(_of_masks(functions.logical_or))
    __ixor__ = _in_place(_of_masks(functions.logical_xor))

    def _run(self, descriptor: Descriptor, args: Mapping[str, Any], detach: bool = False) -> Mapping[str, Any]:
        return self._scope.run(descriptor, args, detach)

    def _dropout_arguments(self, probability: Any) -> Mapping[str, Any]:
        return self._scope.dropout_arguments(probability)
