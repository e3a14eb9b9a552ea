"""Operators along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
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


@rule("cumprod")
def _cumprod(x: Value, axis: int, dtype: torch.dtype | None) -> Value:
    return F.cumprod(cast(x, dtype), axis)


def _running_extreme(is_as_good: Callable[..., Value]) -> Callable[..., list[Value]]:
    """For `cummax` and `cummin`. The last of equal elements wins, and so does NaN."""

    def better(earlier: list[Value], later: list[Value]) -> list[Value]:
        is_later = F.logical_or(is_as_good(later[0], earlier[0]), F.not_equal(later[0], later[0]))
        return [F.where(is_later, *pair) for pair in zip(later, earlier, strict=True)]

    def scan(x: Value, axis: int) -> list[Value]:
        rows = F.with_rank(x, 1)
        places = F.counting(x, [rows.dims[axis]] + [1] * (len(rows.dims) - F.axis_of(rows, axis) - 1))
        indices = F.running(better, [rows, F.broadcast_to(places, rows.dims)], axis)[1]
        return [F.reshape(own, x.dims) for own in (F.take_along_axis(rows, indices, axis), indices)]

    return scan


rules({"cummax": _running_extreme(F.greater_equal), "cummin": _running_extreme(F.less_equal)})


@rule("logcumsumexp")
def _logcumsumexp(x: Value, axis: int) -> Value:
    def added(earlier: list[Value], later: list[Value]) -> list[Value]:
        return [F.logsumexp(F.stack([*earlier, *later]), 0)]

    return F.reshape(F.running(added, [F.with_rank(F.widened(x), 1)], axis)[0], x.dims)


def _of_rank(x: Value, axis: int, keepdims: bool, rank: Callable[[Value], Value]) -> list[Value]:
    """The element at a position in ascending order, where NaN is last, and its index. `rank` gets the rows."""
    rows = F.with_rank(x, 1)
    if not rows.dims[axis]:
        raise Unimplemented("along an empty axis")
    order = _ranked(rows, axis, False)[1]
    index = F.take_along_axis(order, F.broadcast_to(rank(rows), F.slice_axis(rows, axis, 0, 1).dims), axis)
    results = F.take_along_axis(rows, index, axis), index
    return [own if keepdims and x.dims else F.squeeze(own, axis) for own in results]


@rule("kthvalue")
def _kth_value(x: Value, k: int, axis: int, keepdims: bool) -> list[Value]:
    if not 1 <= k <= F.with_rank(x, 1).dims[axis]:
        raise InvalidArguments(f"k is {k}, which is out of range for axis {axis} of dims {list(x.dims)}")
    return _of_rank(x, axis, keepdims, lambda _: F.full_like(x, k - 1, (), "s64"))


def _median(skips_nan: bool, x: Value, axis: int, keepdims: bool) -> list[Value]:
    """The lower of two middle elements. Unless NaN is skipped, the first NaN wins."""

    def middle(rows: Value) -> Value:
        numbers = F.sum(F.equal(rows, rows), axis, True)
        lower = F.floor_divide(F.maximum(F.subtract(numbers, 1), 0), 2)
        return lower if skips_nan else F.where(F.less(numbers, rows.dims[axis]), numbers, lower)

    return _of_rank(x, axis, keepdims, middle)


def _median_of_all(skips_nan: bool, x: Value) -> Value:
    """Equal elements share the gradient."""
    middle = F.detach(_median(skips_nan, F.flatten(x), 0, False)[0])
    if not x.dtype.is_floating:
        return middle
    is_tied = F.logical_and(F.equal(x, middle), F.less(F.abs(x), math.inf))
    zero = F.sum(F.where(is_tied, F.subtract(x, F.detach(x)), 0))
    return F.add(middle, F.divide(zero, F.maximum(F.sum(is_tied), 1)))


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    rules({f"{_name}.dim": partial(_median, _skips_nan), _name: partial(_median_of_all, _skips_nan)})


@rule("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(bounds: Value, x: Any, _: bool, right: bool, side: str | None, order: Value | None) -> Value:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise InvalidArguments(f"side needs left or right, and must agree with right={right}; got {side}")
    dtype = F.result_type(bounds, x)
    x = F.convert(x, dtype) if isinstance(x, Value) else F.full_like(bounds, x, (), dtype)
    bounds = F.take_along_axis(bounds, order, wrap_negative=False) if order else bounds
    return F.searchsorted(F.convert(bounds, dtype), x, right=right or side == "right")


@rule("histc")
def _histogram(x: Value, bins: int, low: Any, high: Any) -> Value:
    """It also takes integers, as on CUDA. Equal bounds stand for the data's own range."""
    if bins < 1 or not -math.inf < low <= high < math.inf:
        raise InvalidArguments(f"needs at least one bin and a finite range, got {bins} from {low} to {high}")
    x = F.flatten(F.widened(x))
    if low == high and x.dims[0]:
        F.require(F.less(F.abs(x), math.inf), "histc needs a finite range")
        low, high = F.min(x), F.max(x)
        low, high = F.subtract(low, is_point := F.equal(low, high)), F.add(high, is_point)
    width = F.subtract(high, low) if isinstance(high, Value) else high - low
    is_inside = F.logical_and(F.greater_equal(x, low), F.less_equal(x, high))
    places = F.cast(F.where(is_inside, F.divide(F.multiply(F.subtract(x, low), bins), width), 0), "s64")
    return F.scatter(F.full_like(places, 0, [bins]), F.minimum(places, bins - 1), is_inside, combine="add")
