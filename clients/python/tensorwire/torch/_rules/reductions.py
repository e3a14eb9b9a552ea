"""Operators along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.programs import functions as F

from .._values import Value
from .elementwise import cast
from .table import rule, rules


def _axes(x: Value, axes: Any) -> Any:
    """For PyTorch, no axes mean all, and a tensor of rank 0 has an axis 0."""
    return None if not x.dims or axes == [] else axes


def _along(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axes=None, keepdims=False, dtype=None: function(cast(x, dtype), _axes(x, axes), keepdims)


def _with_index(find: Callable[..., Value]) -> Callable[..., tuple[Value, Value]]:
    """For `max` and `min` along an axis. The gradient goes to the element at the index; `amax` shares it among ties."""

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
def _std(x: Value, *options: Any) -> Value:
    return _root(_var(F.widened(x), *options))


def _root(x: Value, p: float = 2) -> Value:
    """The root that ends a norm or a distance. PyTorch gives it the gradient 0 at 0, where a plain root's is NaN."""
    is_zero = F.less_equal(x, 0)
    safe = F.where(is_zero, 1, x)
    return F.where(is_zero, 0 if p > 0 else math.inf, F.sqrt(safe) if p == 2 else F.power(safe, 1 / p))


def _ranked(x: Value, axis: int, descending: bool, k: int | None = None) -> list[Value]:
    """The first `k` values in order, or all of them, and their indices."""
    rows = F.with_rank(x, 1)
    results = F.top_k(rows, rows.dims[axis] if k is None or not x.dims else k, axis, largest=descending)
    return [own if x.dims else F.reshape(own, ()) for own in results]


rules(
    {
        "sum.dim_IntList": _along(F.sum),
        "mean.dim": _along(F.mean),
        "prod.dim_int": _along(F.prod),
        "sum": lambda x, dtype: F.sum(cast(x, dtype)),
        "mean": lambda x, dtype: F.mean(cast(x, dtype)),
        "prod": lambda x, dtype: F.prod(cast(x, dtype)),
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
        "cumsum": lambda x, axis, dtype: F.cumsum(cast(x, dtype), axis),
        "_softmax": lambda x, axis, _: F.softmax(x, axis),
        "_log_softmax": lambda x, axis, _: F.log_softmax(x, axis),
        "topk": lambda x, k, axis, largest, _: _ranked(x, axis, largest, k),
        "sort": _ranked,
        "sort.stable": lambda x, _, axis, descending: _ranked(x, axis, descending),
    }
)


@rule("_safe_softmax")
def _safe_softmax(x: Value, axis: int, dtype: torch.dtype | None) -> Value:
    """A row of nothing but −∞ gives zeros, and has no gradient."""
    x = cast(x, dtype)
    is_hidden = F.all(F.equal(x, -math.inf), _axes(x, axis), True)
    return F.where(is_hidden, 0, F.softmax(F.where(is_hidden, 0, x), axis))


@rule("bucketize.Tensor")
def _bucketize(x: Value, bounds: Value, _: bool, right: bool) -> Value:
    if len(bounds.dims) != 1:
        raise InvalidArguments(f"needs a vector of boundaries, got dims {list(bounds.dims)}")
    is_before = (F.less if right else F.less_equal)(F.unsqueeze(x, -1), bounds)
    return F.sum(F.logical_not(is_before), -1)


@rule("_cdist_forward")
def _distances(a: Value, b: Value, p: float, _: object) -> Value:
    return _norm(F.subtract(F.unsqueeze(a, -2), F.unsqueeze(b, -3)), p, [-1], False, None)


@rule("_euclidean_dist")
def _euclidean_distances(a: Value, b: Value) -> Value:
    """For more than 25 rows, PyTorch expands |a − b|² into a matrix product."""
    a, b = F.widened(a), F.swapaxes(F.widened(b), -1, -2)
    squares = F.add(F.sum(F.square(a), -1, True), F.sum(F.square(b), -2, True))
    return _root(F.add(F.multiply(F.matmul(a, b), -2), squares))


@rule("linalg_vector_norm")
def _norm(x: Value, p: float, axes: Any, keepdims: bool, dtype: torch.dtype | None) -> Value:
    x, axes = cast(x, dtype), _axes(x, axes)
    if p >= 1:
        return F.norm(x, axes, keepdims, p=p)
    if p == -math.inf:
        return F.min(F.abs(x), axes, keepdims)
    if not p:
        return F.sum(F.not_equal(x, 0), axes, keepdims)
    return _root(F.sum(_root(F.abs(F.widened(x)), 1 / p), axes, keepdims), p)
