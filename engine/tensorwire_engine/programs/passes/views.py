"""Reshapes, transposes and slices as views: the source's memory under other dims and strides, with no copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.errors import InvalidArguments
from ...core.layout import by_stride, channels_last, regrouped_strides
from ...core.memory import MemoryDesc, layout_of, unblocked

KINDS = ("reshape", "transpose", "slice")


class ViewLayout(NamedTuple):
    desc: MemoryDesc
    offset: int = 0
    """In bytes."""


def is_view(op: Any) -> bool:
    return op.kind in KINDS and op.prop.startswith("forward") and op.src.dtype == op.dst.dtype


def view_of(op: Any, src: MemoryDesc) -> ViewLayout | None:
    """The op's result as a view of a source with the layout `src`, or None if strides cannot express it."""
    if op.kind == "reshape":
        return _strided(src, op.dst.dims, regrouped_strides(layout_of(src).axes, op.dst.dims))
    strides = _strides(src)
    if strides is None:
        return None
    if op.kind == "transpose":
        return _strided(src, op.dst.dims, [strides[axis] for axis in op.permutation])
    taken = list(zip(op._indices(src.dims), strides, strict=True))
    start = sum(indices.start * stride for indices, stride in taken)
    return _strided(src, op.dst.dims, [indices.step * stride for indices, stride in taken], start)


def source_for(op: Any, dst: MemoryDesc) -> MemoryDesc | None:
    """The inverse of `view_of`: the source layout whose view has exactly the layout `dst`."""
    if op.kind == "reshape":
        view = _strided(dst, op.src.dims, regrouped_strides(layout_of(dst).axes, op.src.dims))
    elif op.kind == "transpose" and (strides := _strides(dst)) is not None:
        view = _strided(dst, op.src.dims, [stride for _, stride in sorted(zip(op.permutation, strides, strict=True))])
    else:
        return None
    return view.desc if view else None


def canonical(desc: MemoryDesc) -> MemoryDesc:
    """One format tag for equal layouts. With axes of size 1 several tags fit, and later ops would inherit them."""
    dims, dtype = desc.dims, desc.dtype
    spellings = (MemoryDesc(dims, dtype), MemoryDesc(dims, dtype, channels_last(len(dims))), unblocked(desc))
    return next((spelled for spelled in spellings if spelled == desc), desc)


def _strides(desc: MemoryDesc) -> list[int] | None:
    axes = layout_of(desc).axes
    return None if any(len(digits) > 1 for digits in axes) else [digits[0].stride if digits else 0 for digits in axes]


def _strided(
    whole: MemoryDesc, dims: Sequence[int], strides: Sequence[int] | None, start: int = 0
) -> ViewLayout | None:
    if strides is None or 0 in dims:
        return None
    try:
        desc = MemoryDesc(dims, whole.dtype, strides=strides)
    except InvalidArguments:  # a memory descriptor takes no negative strides
        return None
    dense = MemoryDesc(dims, whole.dtype, by_stride(strides))
    return ViewLayout(canonical(dense) if dense == desc else desc, start * whole.dtype.itemsize)
