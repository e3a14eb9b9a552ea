"""Operators along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.programs import functions as F

from .._dtypes import stored_as
from .._values import Value
from .table import rule, rules


def _axes(x: Value, axes: Any) -> Any:
    """For PyTorch, no axes mean all, and a tensor of rank 0 has an axis 0."""
    return None if not x.dims or axes == [] else axes


def _as(x: Value, dtype: torch.dtype | None) -> Value:
    return x if dtype is None or stored_as(dtype) is x.dtype else F.cast(x, stored_as(dtype))


def _along(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axes=None, keepdims=False, dtype=None: function(_as(x, dtype), _axes(x, axes), keepdims)


def _with_index(find: Callable[..., Value]) -> Callable[..., tuple[Value, Value]]:
    """The gradient goes to the one element that is named, where `amax` shares it among ties."""

    def both(x: Value, axis: int, keepdims: bool) -> tuple[Value, Value]:
        wide = F.with_rank(x, 1)
        index = find(wide, axis, True)
        value = F.take_along_axis(wide, index, axis)
        return (value, index) if keepdims and x.dims else (F.squeeze(value, axis), F.squeeze(index, axis))

    return both


def _with_mean(spread: Callable[..., Value]) -> Callable[..., tuple[Value, Value]]:
    return lambda x, axes, less, keep: (spread(x, axes, less, keep), F.mean(x, _axes(x, axes), keep))


@rule("var.correction")
def _var(x: Value, axes: Any, correction: float | None, keepdims: bool) -> Value:
    return F.var(x, _axes(x, axes), keepdims, correction=1 if correction is None else correction)


@rule("std.correction")
def _std(*args: Any) -> Value:
    """Of equal elements its gradient is 0, where that of a root would be NaN."""
    variance = _var(*args)
    is_flat = F.equal(variance, 0)
    return F.where(is_flat, 0, F.sqrt(F.where(is_flat, 1, variance)))


rules(
    {
        "sum.dim_IntList": _along(F.sum),
        "mean.dim": _along(F.mean),
        "prod.dim_int": _along(F.prod),
        "sum": lambda x, dtype: F.sum(_as(x, dtype)),
        "mean": lambda x, dtype: F.mean(_as(x, dtype)),
        "prod": lambda x, dtype: F.prod(_as(x, dtype)),
        "max amax": _along(F.max),
        "min amin": _along(F.min),
        "any any.dim any.dims": _along(F.any),
        "all all.dim all.dims": _along(F.all),
        "argmax": _along(F.argmax),
        "argmin": _along(F.argmin),
        "logsumexp": _along(F.logsumexp),
        "max.dim": _with_index(F.argmax),
        "min.dim": _with_index(F.argmin),
        "std_mean.correction": _with_mean(_std),
        "var_mean.correction": _with_mean(_var),
        "cumsum": lambda x, axis, dtype: F.cumsum(_widened(_as(x, dtype)), axis),
        "_softmax": lambda x, axis, _: F.softmax(x, axis),
        "_log_softmax": lambda x, axis, _: F.log_softmax(x, axis),
        "topk": lambda x, k, axis, largest, _: F.top_k(x, k, axis, largest=largest),
        "sort": lambda x, axis, descending: F.top_k(x, x.dims[axis], axis, largest=descending),
        "sort.stable": lambda x, _, axis, descending: F.top_k(x, x.dims[axis], axis, largest=descending),
    }
)


@rule("bucketize.Tensor")
def _bucketize(x: Value, bounds: Value, _: bool, right: bool) -> Value:
    is_before = (F.less if right else F.less_equal)(F.unsqueeze(x, -1), bounds)
    return F.sum(F.logical_not(is_before), -1)


@rule("_cdist_forward")
def _distances(a: Value, b: Value, p: float, _: object) -> Value:
    return _norm(F.subtract(F.unsqueeze(a, -2), F.unsqueeze(b, -3)), p, [-1], False, None)


@rule("linalg_vector_norm")
def _norm(x: Value, p: float, axes: Any, keepdims: bool, dtype: torch.dtype | None) -> Value:
    x, axes = _as(x, dtype), _axes(x, axes)
    if p >= 1:
        return F.norm(x, axes, keepdims, p=p)
    if p == -math.inf:
        return F.min(F.abs(x), axes, keepdims)
    return (
        F.power(F.sum(F.power(F.abs(x), p), axes, keepdims), 1 / p) if p else F.sum(F.not_equal(x, 0), axes, keepdims)
    )


def _widened(x: Value) -> Value:
    return x if x.dtype.is_floating else F.convert(x, DType.S64)
