"""Operators that move and pick elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.primitives import Iota, Scatter
from tensorwire_engine.programs import functions as F

from .._values import Value
from .elementwise import scaled
from .table import rule, rules

_MEAN, _MAX = 1, 2
_COMBINATIONS: dict[str, Any] = {
    "overwrite": "overwrite", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul",
    "amax": "max", "amin": "min",
}  # fmt: skip

rules(
    {
        "alias clone": lambda x, *_: x,
        "detach": F.detach,
        "copy": lambda x, source, _: F.broadcast_to(F.cast_wrapping(source, x.dtype), x.dims),
        "view _unsafe_view": F.reshape,
        "unsqueeze": F.unsqueeze,
        "squeeze.dims": lambda x, axes: F.squeeze(x, axes) if x.dims else x,
        "permute": F.transpose,
        "flip": F.flip,
        "repeat": F.tile,
        "slice.Tensor": F.slice_axis,
        "select.int": lambda x, axis, index: F.index(x, (*_before(x, axis), index)),
        "split_with_sizes": F.split,
        "cat": lambda xs, axis: F.concat([x for x in xs if x.dims != (0,)] or xs, axis),
        "constant_pad_nd": lambda x, widths, value: F.pad(x, _pairs(widths), value=value),
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, widths: F.pad(x, _pairs(widths), "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, widths: F.pad(
            x, _pairs(widths), "replicate"
        ),
        "index.Tensor _unsafe_index.Tensor": lambda x, indices: F.index(x, _key(indices)),
        "index_select": lambda x, axis, indices: F.gather(x, F.flatten(indices), axis, wrap_negative=False),
        "gather": lambda x, axis, indices, _: F.take_along_axis(x, indices, axis, wrap_negative=False),
        "index_copy": lambda x, axis, indices, source: _put_slices(x, axis, indices, source, "overwrite"),
        "index_add": lambda x, axis, indices, source, alpha: _put_slices(
            x, axis, indices, scaled(source, alpha), "add"
        ),
    }
)


@rule("roll")
def _roll(x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    if len(shifts) != max(len(axes), 1):
        raise InvalidArguments("needs a shift for each axis")
    rolled = x if axes else F.flatten(x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        if start := -shift % max(rolled.dims[F.axis_of(rolled, axis)], 1):
            rolled = F.concat([F.slice_axis(rolled, axis, start, None), F.slice_axis(rolled, axis, 0, start)], axis)
    return F.reshape(rolled, x.dims)


@rule("expand")
def _expand(x: Value, dims: Sequence[int], _: bool) -> Value:
    x = F.with_rank(x, len(dims))
    return F.broadcast_to(x, [own if size == -1 else size for own, size in zip(x.dims, dims, strict=True)])


@rule("embedding")
def _embedding(weight: Value, indices: Value, padding_index: int, by_frequency: bool, _: bool) -> Value:
    if by_frequency:
        raise Unimplemented("with scale_grad_by_freq")
    rows = F.embedding(F.flatten(indices.compact()), weight, padding_index=None if padding_index < 0 else padding_index)
    return F.broadcast_to(F.reshape(rows, indices.core + weight.dims[1:]), indices.dims + weight.dims[1:])


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(weight: Value, indices: Value, offsets: Value, *options: Any) -> tuple[Value | None, ...]:
    by_frequency, mode, _, factors, has_end, padding_index = options
    if mode == _MAX:
        raise Unimplemented("with the mode max")
    counts = F.convert(F.not_equal(indices, padding_index), DType.S32)
    rows = _embedding(weight, indices, padding_index, by_frequency, False)
    rows = F.where(F.unsqueeze(counts, 1), F.multiply(rows, F.unsqueeze(factors, 1)) if factors else rows, 0)
    starts = F.scatter(F.full_like(offsets, 0, [indices.dims[0] + 1]), offsets, F.full_like(offsets, 1), combine="add")
    bags = F.subtract(F.slice_axis(F.cumsum(starts), 0, 0, -1), 1)

    def totals(values: Value) -> Value:
        sums = F.scatter(F.full_like(values, 0, offsets.dims + values.dims[1:]), bags, values, combine="add")
        return F.slice_axis(sums, 0, 0, -1) if has_end else sums

    result = F.divide(totals(rows), F.unsqueeze(F.maximum(totals(counts), 1), 1)) if mode == _MEAN else totals(rows)
    return result, None, None, None


@rule("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x = F.broadcast_to(x, F.broadcast_dims(x.dims, mask.dims))
    chosen = F.flatten(F.broadcast_to(mask, x.dims))
    if not math.prod(source.dims):
        F.require(F.logical_not(chosen), "masked_scatter has fewer elements in its source than its mask selects")
        return x
    places = F.where(chosen, F.cumsum(F.convert(chosen, DType.S64), exclusive=True), 0)
    return F.where(mask, F.reshape(F.gather(F.flatten(source), places), x.dims), x)


@rule("slice_scatter")
def _slice_scatter(x: Value, source: Value, axis: int, start: int | None, stop: int | None, step: int) -> Value:
    if step != 1:
        return _put(x, F.slice_axis(_positions(x), axis, start, stop, step), source)
    start, stop, _ = slice(start, stop).indices(x.dims[axis])
    parts = F.slice_axis(x, axis, 0, start), source, F.slice_axis(x, axis, max(start, stop), None)
    filled = [part for part in parts if part.dims[axis]] or [x]
    return F.concat(filled, axis) if len(filled) > 1 else filled[0]


@rule("select_scatter")
def _select_scatter(x: Value, source: Value, axis: int, index: int) -> Value:
    start = index % x.dims[axis]
    return _slice_scatter(x, F.unsqueeze(source, axis), axis, start, start + 1, 1)


@rule("index_put")
def _index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    *skipped, last = indices
    if last is None or last.dtype is not DType.BOOL:
        return _put(x, F.index(_positions(x), _key(indices)), values, "add" if accumulate else "overwrite")
    if any(skipped) or math.prod(values.dims) != 1:
        raise Unimplemented("with a mask, and more than one value or index")
    mask = F.reshape(last, last.dims + (1,) * (len(x.dims) - len(skipped) - len(last.dims)))
    value = F.reshape(values, ())
    return F.where(mask, F.add(x, value) if accumulate else value, x)


@rule("diagonal")
def _diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    pair = F.axes_of(x, (first, second))
    rows, columns = np.nonzero(np.eye(x.dims[first], x.dims[second], offset, dtype=bool))
    moved = F.transpose(x, [axis for axis in range(len(x.dims)) if axis not in pair] + pair)
    return F.index(moved, (..., x.constant(rows), x.constant(columns)))


@rule("diagonal_scatter")
def _diagonal_scatter(x: Value, source: Value, *place: int) -> Value:
    return _put(x, _diagonal(_positions(x), *place), F.cast_wrapping(source, x.dtype))


@rule("unfold")
def _unfold(x: Value, axis: int, size: int, step: int) -> Value:
    axis = F.axis_of(x, axis)
    windows = np.arange(0, x.dims[axis] - size + 1, step)[:, None] + np.arange(size)
    order = [place for place in range(len(x.dims) + 1) if place != axis + 1]
    return F.transpose(F.gather(x, x.constant(windows), axis), [*order, axis + 1])


@rule("scatter.src scatter.reduce")
def _scatter(x: Value, axis: int, indices: Value, source: Value, how: str = "overwrite", keeps: bool = True) -> Value:
    if 0 in indices.dims:
        return x
    rows, indices, source = (F.with_rank(own, 1) for own in (x, indices, source))
    updates = F.sliced(source, [slice(size) for size in indices.dims])
    return F.reshape(_combined(rows, indices, updates, "elements", axis, how, keeps), x.dims)


@rule("scatter.value scatter.value_reduce")
def _scatter_value(x: Value, axis: int, indices: Value, value: float, how: str = "overwrite") -> Value:
    return _scatter(x, axis, indices, F.full_like(x, value, indices.dims), how)


rules({"scatter_add": partial(_scatter, how="add"), "scatter_reduce.two": _scatter})


@rule("one_hot")
def _one_hot(indices: Value, classes: int) -> Value:
    is_class = F.logical_and(F.greater_equal(indices, 0), F.less(indices, classes))
    F.require(is_class, f"one_hot needs classes from 0 to {classes - 1}")
    return F.one_hot(indices, classes)


def _put_slices(x: Value, axis: int, indices: Value, source: Value, how: str, keeps: bool = True) -> Value:
    rows, source = F.with_rank(x, 1), F.with_rank(source, 1)
    if len(source.dims) != len(rows.dims):
        raise InvalidArguments(f"needs a source of the rank of dims {list(x.dims)}, got {list(source.dims)}")
    return F.reshape(_combined(rows, F.flatten(indices), source, "slices", axis, how, keeps), x.dims)


rule("index_reduce")(_put_slices)


def _combined(x: Value, indices: Value, updates: Value, algorithm: Any, axis: int, how: str, keeps: bool) -> Value:
    """`keeps` is PyTorch's `include_self`."""
    if how not in _COMBINATIONS:
        raise InvalidArguments(f"has no reduction {how!r}")
    fields: dict[str, Any] = {
        "combine": _COMBINATIONS[how],
        "include_src": keeps,
        "wrap_negative": False,
        "gradient_to_all": True,
    }
    descriptor = Scatter(algorithm=algorithm, axis=axis, **fields)
    return (F.scatter_mean if how == "mean" else F.scattered)(descriptor, x, updates, indices=indices)


def _positions(x: Value) -> Value:
    """The row-major index of each element."""
    return F.reshape(x._run(Iota(dst={"dims": [math.prod(x.dims)]}), {})["dst"], x.dims)


def _put(x: Value, positions: Value, values: Value, combine: Any = "overwrite") -> Value:
    values = F.reshape(values, values.dims[max(len(values.dims) - len(positions.dims), 0) :])
    descriptor, updates = Scatter(combine=combine, gradient_to_all=True), F.broadcast_to(values, positions.dims)
    return F.reshape(F.scattered(descriptor, F.flatten(x), updates, indices=positions), x.dims)


def _before(x: Value, axis: int) -> list[slice]:
    return [slice(None)] * F.axis_of(x, axis)


def _key(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    if any(index and index.dtype is DType.U8 for index in indices):
        raise Unimplemented("with a mask of uint8")
    return tuple(slice(None) if index is None else index for index in indices)


def _pairs(widths: Sequence[int]) -> list[Sequence[int]]:
    """PyTorch lists the last axis first."""
    return [widths[place : place + 2] for place in reversed(range(0, len(widths), 2))]
