"""Reshapes, transposes and slices as views: the source's memory under other dims and strides, with no copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.errors import InvalidArguments
from ...core.layout import Digit, Digits, by_stride, channels_last, regrouped_strides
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


def digits_after(op: Any, axes: Sequence[Digits]) -> Sequence[Digits] | None:
    """As `view_of` for a reshape or a transpose, but an axis may have several strides: heads merged with a batch."""
    if op.kind != "reshape" or 0 in op.dst.dims:
        return [axes[axis] for axis in op.permutation] if op.kind == "transpose" else None
    unused = [digit for digits in axes for digit in reversed(digits)]
    regrouped: list[Digits] = []
    for dim in reversed(op.dst.dims):
        digits: list[Digit] = []
        while dim > 1:
            extent, stride = unused.pop()
            while dim % extent and extent % dim and unused and unused[-1].stride == extent * stride:
                extent *= unused.pop().extent
            if dim % extent and extent % dim:
                return None
            if extent > dim:
                unused.append(Digit(extent // dim, stride * dim))
            taken = min(extent, dim)
            if digits and digits[-1].extent * digits[-1].stride == stride:
                digits[-1] = digits[-1]._replace(extent=digits[-1].extent * taken)
            else:
                digits.append(Digit(taken, stride))
            dim //= taken
        regrouped.insert(0, tuple(digits))
    return regrouped


def view_with(op: Any, axes: Sequence[Digits]) -> ViewLayout | None:
    """The op's result with these digits, if each axis has just one."""
    return _strided(op.dst, op.dst.dims, _single_strides(axes))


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
    return _single_strides(layout_of(desc).axes)


def _single_strides(axes: Sequence[Digits]) -> list[int] | None:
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
