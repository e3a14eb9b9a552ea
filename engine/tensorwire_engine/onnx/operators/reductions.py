"""Operators along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...core.dtypes import DType
from ...programs import functions as F
from ..values import Value
from .elementwise import rounded_once
from .indexing import positions
from .registry import operator
from .shapes import flatten

Reducer = Callable[[Value, list[int], bool], Value]


def _mean(x: Value, axes: list[int], keepdims: bool) -> Value:
    if x.dtype.is_floating:
        return F.mean(x, axes, keepdims)
    total = F.sum(x, axes, keepdims)
    return F.trunc_divide(total, max(math.prod(x.dims[axis] for axis in axes), 1))


def _extreme(function: Reducer, side: int) -> Reducer:
    """Over an empty axis, the maximum is the dtype's lowest value and the minimum its highest."""

    def reducer(x: Value, axes: list[int], keepdims: bool) -> Value:
        if all(x.dims[axis] for axis in axes):
            return function(x, axes, keepdims)
        if x.dtype.is_floating or x.dtype is DType.BOOL:
            bounds = (-math.inf, math.inf) if x.dtype.is_floating else (False, True)
        else:
            bounds = int(np.iinfo(x.dtype.numpy).min), int(np.iinfo(x.dtype.numpy).max)
        return F.full_like(x, bounds[side], F.sum(x, axes, keepdims).dims)

    return reducer


def _widened(x: Value) -> Value:
    return F.widened(x) if x.dtype.is_floating else F.convert(x, DType.S64)


def _as_float(x: Value) -> Value:
    """Integers become f64, which holds every s32."""
    return x if x.dtype.is_floating else F.convert(x, DType.F64)


def _reducing(reducer: Reducer) -> Callable[..., Value]:
    """Unlike other integer arithmetic, a reduction that overflows saturates, as in ONNX Runtime."""

    def reduce(x: Value, axes: list[int] | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        chosen = F.axes_of(x, axes or ([] if noop_with_empty_axes else None))
        y = reducer(x, chosen, bool(keepdims))
        return y if y.dtype is x.dtype else F.cast(y, x.dtype)

    return reduce


_REDUCERS: dict[str, Reducer] = {
    "Sum": F.sum,
    "Prod": lambda x, axes, keepdims: F.reduction("mul", x, axes, keepdims, x.dtype),
    "Mean": _mean,
    "Max": _extreme(F.max, 0),
    "Min": _extreme(F.min, 1),
    "L1": lambda x, *along: F.sum(F.abs(_widened(x)), *along),
    "L2": lambda x, *along: F.norm(_as_float(x), *along),
    "SumSquare": lambda x, *along: F.sum(F.square(_widened(x)), *along),
    "LogSum": lambda x, *along: F.log(F.sum(_widened(x), *along)),
    "LogSumExp": lambda x, *along: F.logsumexp(_as_float(x), *along),
}
for _name, _reducer in _REDUCERS.items():
    operator(f"Reduce{_name}")(_reducing(_reducer))


def _locating(locate: Callable[[Value, int, bool], Value]) -> Callable[..., Value]:
    def position(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        if select_last_index:
            return F.subtract(x.dims[axis] - 1, locate(F.flip(x, axis), axis, bool(keepdims)))
        return locate(x, axis, bool(keepdims))

    return position


def normalized(normalize: Callable[[Value, int], Value], x: Value, axis: int, opset: int) -> Value:
    if opset < 13 and F.axis_of(x, axis) < len(x.dims) - 1:  # then it spanned all axes from `axis` on
        return F.reshape(normalize(flatten(x, axis=axis), 1), x.dims)
    return normalize(x, axis)


def _normalizing(normalize: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def along(x: Value, *, axis: int, version: int) -> Value:
        return normalized(normalize, x, axis, version)

    return along


def _hardmax(x: Value, axis: int) -> Value:
    return F.convert(F.equal(F.argmax(x, axis, keepdims=True), positions(x.dims[axis], axis, len(x.dims))), x.dtype)


operator("ArgMax")(_locating(F.argmax))
operator("ArgMin")(_locating(F.argmin))
operator("Softmax")(_normalizing(F.softmax))
operator("LogSoftmax")(_normalizing(F.log_softmax))
operator("Hardmax")(_normalizing(_hardmax))


@operator("TopK", results=2)
def _top_k(x: Value, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    return F.top_k(x, k, axis, largest=bool(largest))


@operator("CumSum")
def _cumsum(x: Value, axis: int, *, exclusive: int, reverse: int) -> Value:
    return F.wrapped(F.cumsum(x, axis, reverse=bool(reverse), exclusive=bool(exclusive)), x.dtype)


@operator("CumProd")
def _cumprod(x: Value, axis: int, *, exclusive: int, reverse: int) -> Value:
    y, later_axes = F.flip(x, axis) if reverse else x, len(x.dims) - F.axis_of(x, axis) - 1
    y = F.cumprod(F.pad(y, [(1, -1), *[0] * later_axes], value=1) if exclusive else y, axis)
    return F.wrapped(F.flip(y, axis) if reverse else y, x.dtype)


@operator("LpNormalization")
@rounded_once
def _lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    norm = F.norm(x, axis, keepdims=True, p=p)
    return F.where(F.equal(norm, 0), 0, F.divide(x, norm))
