"""Operators that pick or place elements by their indices."""

from __future__ import annotations

from typing import Literal

from ...core.dtypes import DType
from ...core.errors import Unimplemented
from ...primitives import Gather, Scatter
from ...primitives.kinds.gather import INDICES
from ...programs import functions as F
from ..values import Value
from .registry import operator
from .shapes import counting

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def positions(size: int, axis: int, rank: int) -> Value:
    """0, 1, 2... along `axis` of a tensor of this rank, whose other axes have size 1."""
    return F.reshape(counting(size), [size if place == axis % rank else 1 for place in range(rank)])


@operator("Gather")
def _gather(x: Value, indices: Value, *, axis: int) -> Value:
    if x.known is None and not indices.dims and indices.number is not None:  # a view, where a gather would copy
        return F.index(x, (*[slice(None)] * F.axis_of(x, axis), indices.number))
    return F.gather(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    if places := _of_whole_slices(x, indices, axis):
        return F.gather(x, places, axis)
    return F.take_along_axis(x, indices, axis)


def _of_whole_slices(x: Value, indices: Value, axis: int) -> Value | None:
    """The vector that an exporter has expanded to these `indices`, if they pick whole slices of `x`."""
    axis = F.axis_of(x, axis)
    if not indices.call or indices.call.operation.descriptor.kind != "broadcast":
        return None
    source, others = indices.call.args["src"], [place for place in range(len(x.dims)) if place != axis]
    if all(source.dims[place] == 1 and indices.dims[place] == x.dims[place] for place in others):
        return F.broadcast_to(F.flatten(source), indices.dims[axis])
    return None


@operator("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batches = [positions(x.dims[axis], axis, len(indices.dims) - 1) for axis in range(batch_dims)]
    return F.apply(Gather(), src=x, **_by_axis(batches, indices))


@operator("ScatterElements")
def _scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: Reduction = "none") -> Value:
    if places := _of_whole_slices(x, indices, axis):
        return _scattered(Scatter(axis=axis), reduction, x, updates, indices=places)
    return _scattered(Scatter(algorithm="elements", axis=axis), reduction, x, updates, indices=indices)


@operator("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return _scattered(Scatter(), reduction, x, updates, **_by_axis([], indices))


def _scattered(descriptor: Scatter, reduction: Reduction, x: Value, updates: Value, **indices: Value) -> Value:
    if reduction == "mean":
        return F.scatter_mean(descriptor, x, updates, **indices)
    combine = "overwrite" if reduction == "none" else reduction
    return F.scattered(descriptor.model_copy(update={"combine": combine}), x, updates, **indices)


@operator("TensorScatter")
def _tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: Literal["linear", "circular"]
) -> Value:
    rank = len(cache.dims)
    places = positions(update.dims[axis], axis, rank)
    places = F.add(places, F.unsqueeze(starts, range(1, rank))) if starts else places
    places = F.remainder(places, cache.dims[axis]) if mode == "circular" else places
    return F.put_along_axis(cache, F.broadcast_to(places, update.dims), update, axis)


def _by_axis(leading: list[Value], tuples: Value) -> dict[str, Value]:
    columns = [*leading, *(F.index(tuples, (..., column)) for column in range(tuples.dims[-1]))]
    if len(columns) > len(INDICES):
        raise Unimplemented(f"it indexes {len(columns)} axes at once, and at most {len(INDICES)} are supported")
    return dict(zip(INDICES, columns, strict=False))


@operator("OneHot")
def _one_hot(indices: Value, depth: int, values: Value, *, axis: int) -> Value:
    indices = F.unsqueeze(F.cast(indices, DType.S64), axis)
    classes = F.where(F.less(indices, 0), F.add(indices, depth), indices)
    return F.where(F.equal(classes, positions(depth, axis, len(indices.dims))), F.index(values, 1), F.index(values, 0))


@operator("Trilu")
def _trilu(x: Value, k: int | None = None, *, upper: int) -> Value:
    return F.triu(x, k or 0) if upper else F.tril(x, k or 0)


@operator("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    steps = positions(x.dims[time_axis], time_axis, len(x.dims))
    lengths = F.reshape(lengths, [size if axis == batch_axis else 1 for axis, size in enumerate(x.dims)])
    sources = F.where(F.less(steps, lengths), F.subtract(F.subtract(lengths, steps), 1), steps)
    return F.take_along_axis(x, F.broadcast_to(sources, x.dims), time_axis)
