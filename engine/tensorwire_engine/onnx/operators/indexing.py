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

_COMBINE: dict[str, Literal["overwrite", "add"]] = {"none": "overwrite", "add": "add"}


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
    return F.take_along_axis(x, indices, axis)


@operator("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batches = [positions(x.dims[axis], axis, len(indices.dims) - 1) for axis in range(batch_dims)]
    return F.apply(Gather(), src=x, **_by_axis(batches, indices))


@operator("ScatterElements")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: Literal["none", "add"] = "none"
) -> Value:
    return F.put_along_axis(x, indices, updates, axis, combine=_COMBINE[reduction])


@operator("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Literal["none", "add"] = "none") -> Value:
    return F.scattered(Scatter(combine=_COMBINE[reduction]), x, updates, **_by_axis([], indices))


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
