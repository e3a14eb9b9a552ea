"""The `Operand` protocol that every function works on, and the shared rules for dtypes and axes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from ...core.dtypes import DType, accumulator
from ...core.errors import InvalidArguments, brief
from ...core.memory import MemoryDesc
from ...primitives import Check, Descriptor, Fill

Scalar = bool | int | float
Axes = int | Sequence[int]

_WHOLE = (DType.BOOL, DType.U8, DType.S8, DType.S32, DType.S64)


class Operand(Protocol):
    """A value in a program that is being written, or a tensor on a server."""

    @property
    def desc(self) -> MemoryDesc: ...

    def _run(self, descriptor: Descriptor, args: Mapping[str, Any], detach: bool = False) -> Mapping[str, Self]:
        """Runs an op wherever this operand lives, and gives its outputs and `inout` arguments."""

    def _dropout_arguments(self, probability: Any) -> Mapping[str, Any]:
        """The probability, with a seed and an offset that no other op has."""


X = TypeVar("X", bound=Operand)


def run(descriptor: Descriptor, /, **args: X | None) -> Mapping[str, X]:
    """Runs an op, and returns all its results. Arguments that are None are left out."""
    given = {name: value for name, value in args.items() if value is not None}
    return operand_among(*given.values())._run(descriptor, given)


def apply(descriptor: Descriptor, /, **args: X | None) -> X:
    return run(descriptor, **args)["dst"]


def require(condition: Operand, message: str) -> None:
    """Fails the request with `CheckFailed` and this message if any element of `condition` is 0."""
    run(Check(message=message), src=condition)


def full_like(x: X, value: Scalar, dims: Sequence[int] | None = None, dtype: DType | str | None = None) -> X:
    """A tensor filled with `value`. It has the dims and the dtype of `x` unless they are given."""
    dst = MemoryDesc(x.desc.dims if dims is None else dims, dtype or x.desc.dtype)
    return x._run(Fill(value=as_element(value, dst.dtype), dst=dst), {})["dst"]


def as_element(value: Scalar, dtype: DType) -> int | float:
    """A number for a tensor of this dtype. As in PyTorch, an integer dtype drops its fraction, and must hold it."""
    if dtype.is_floating:
        return float(value)
    if dtype is DType.BOOL:
        return int(value != 0)
    bounds = np.iinfo(dtype.numpy)
    if not bounds.min - 1 < value < bounds.max + 1:
        raise InvalidArguments(f"{dtype} cannot hold {brief(value)}")
    return int(value)


def operand_among(*values: X | Scalar | None) -> X:
    for value in values:
        if value is not None and not isinstance(value, Scalar):
            return value
    raise InvalidArguments(f"needs at least one tensor, got {brief(values)}")


def rank_of(x: Operand | Scalar) -> int:
    return 0 if isinstance(x, Scalar) else len(x.desc.dims)


def axis_of(x: Operand, axis: int, extra: int = 0) -> int:
    """Counted from the front, among the axes of `x` and `extra` new ones."""
    rank = rank_of(x) + extra
    if not -rank <= operator.index(axis) < rank:
        raise InvalidArguments(f"axis {axis} is outside dims {list(x.desc.dims)}")
    return operator.index(axis) % rank


def axes_of(x: Operand, axes: Axes | None, extra: int = 0) -> list[int]:
    """None stands for all."""
    if axes is None:
        return list(range(rank_of(x)))
    found = [axis_of(x, axis, extra) for axis in listed(axes)]
    if len(set(found)) < len(found):
        raise InvalidArguments(f"axes {brief(axes)} name an axis twice")
    return found


def listed(entries: Axes) -> list[int]:
    return [operator.index(entry) for entry in (entries if isinstance(entries, Iterable) else [entries])]


def result_type(*values: Operand | Scalar) -> DType:
    """PyTorch's promotion: a tensor of rank 0, and then a Python number, count only if they are of a higher kind."""
    tensors = [value.desc for value in values if not isinstance(value, Scalar)]
    numbers = [value for value in values if isinstance(value, Scalar)]
    tiers = (
        [desc.dtype for desc in tensors if desc.dims],
        [desc.dtype for desc in tensors if not desc.dims],
        [DType.BOOL if isinstance(n, bool) else DType.S64 if isinstance(n, int) else DType.F32 for n in numbers],
    )
    return max((reduce(promoted, tier) for tier in tiers if tier), key=_kind)


def promoted(first: DType, second: DType) -> DType:
    if first is second or _kind(first) != _kind(second):
        return max(first, second, key=_kind)
    if first.is_floating:
        return accumulator(first, second)
    return DType.S32 if {first, second} == {DType.U8, DType.S8} else max(first, second, key=_WHOLE.index)


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_floating else DType.F32


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_floating else int(dtype is not DType.BOOL)
