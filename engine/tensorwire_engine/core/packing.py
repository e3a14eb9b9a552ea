"""Converts arrays on the host between logical order and a layout's bytes."""

from __future__ import annotations

import math

import numpy as np

from .dtypes import Array, convert
from .layout import row_major
from .memory import MemoryDesc, is_padded, layout_of, tag_of


def pack(values: Array, desc: MemoryDesc) -> Array:
    """The bytes of `values`, of shape `desc.dims`, as `desc` lays them out. May share memory with `values`."""
    values = convert(values, desc.dtype)
    if not desc.size_bytes:
        return np.empty(0, np.uint8)
    if desc.strides is not None:
        raw = np.zeros(desc.size_bytes, np.uint8)
        _strided(raw, desc)[...] = values
        return raw
    extents, by_axis, padded_dims = _places(desc)
    if is_padded(desc):
        values = np.pad(values, [(0, padded - dim) for padded, dim in zip(padded_dims, desc.dims, strict=True)])
    physical = values.reshape([extents[place] for place in by_axis]).transpose(np.argsort(by_axis).tolist())
    return np.ascontiguousarray(physical).reshape(-1).view(np.uint8)


def unpack(raw: Array, desc: MemoryDesc) -> Array:
    """The values in `raw`, a tensor's bytes, as an array of shape `desc.dims`. May share memory with `raw`."""
    if not desc.size_bytes:
        return np.empty(desc.dims, desc.dtype.numpy)
    if desc.strides is not None:
        return _strided(raw, desc)
    if tag_of(desc) == row_major(len(desc.dims)):
        return raw.view(desc.dtype.numpy).reshape(desc.dims)
    extents, by_axis, padded_dims = _places(desc)
    padded = raw.view(desc.dtype.numpy).reshape(extents).transpose(by_axis).reshape(padded_dims)
    return padded[tuple(map(slice, desc.dims))] if is_padded(desc) else padded


def _strided(raw: Array, desc: MemoryDesc) -> Array:
    strides = [digits[0].stride * desc.dtype.itemsize if digits else 0 for digits in layout_of(desc).axes]
    return np.ndarray(desc.dims, desc.dtype.numpy, raw, strides=strides)


def _places(desc: MemoryDesc) -> tuple[list[int], list[int], list[int]]:
    """The physical shape, the permutation that groups its axes by logical axis, and the padded dims."""
    places = tag_of(desc).places(desc.dims)
    by_axis = sorted(range(len(places)), key=lambda place: places[place][0])
    padded_dims = [math.prod(extent for owner, extent in places if owner == axis) for axis in range(len(desc.dims))]
    return [extent for _, extent in places], by_axis, padded_dims
