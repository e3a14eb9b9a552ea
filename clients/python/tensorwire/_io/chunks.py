"""Moves arrays to and from a layout's bytes a piece at a time, so that neither way makes a whole copy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.memory import MemoryDesc, like, tag_of
from tensorwire_engine.core.packing import pack, unpack

PIECE_BYTES = 2**20


def pieces_of(values: Array, desc: MemoryDesc) -> Iterator[memoryview]:
    """The bytes of `values` as `desc` lays them out."""
    is_as_stored = values.dtype == desc.dtype.numpy and values.flags.c_contiguous and _is_row_major(desc)
    for slab, slab_desc in [(values, desc)] if is_as_stored else _slabs(values, desc, tag_of(desc).order):
        raw = (slab.reshape(-1).view(np.uint8) if is_as_stored else pack(slab, slab_desc)).data
        for start in range(0, len(raw), PIECE_BYTES):
            yield raw[start : start + PIECE_BYTES]


def windows_into(values: Array, desc: MemoryDesc) -> Iterator[memoryview]:
    """Fill each with the next bytes of a tensor of `desc`, and its values end up in the row-major `values`."""
    if _is_row_major(desc):
        yield values.reshape(-1).view(np.uint8).data
        return
    for slab, slab_desc in _slabs(values, desc, tag_of(desc).order):
        raw = np.empty(slab_desc.size_bytes, np.uint8)
        yield raw.data
        slab[...] = unpack(raw, slab_desc)


@lru_cache(1024)
def _is_row_major(desc: MemoryDesc) -> bool:
    return desc == MemoryDesc(desc.dims, desc.dtype)


def _slabs(values: Array, desc: MemoryDesc, axes: Sequence[int]) -> Iterator[tuple[Array, MemoryDesc]]:
    """Views that follow each other in memory, each a small tensor in the same layout. Cuts the outermost axis first."""
    if desc.size_bytes <= PIECE_BYTES or desc.strides is not None or not axes:
        yield values, desc
        return
    axis, *inner_axes = axes
    block = math.prod(size for blocked, size in tag_of(desc).blocks if blocked == axis)
    bytes_a_block = desc.size_bytes // -(-desc.dims[axis] // block)
    step = max(1, PIECE_BYTES // bytes_a_block) * block
    for start in range(0, desc.dims[axis], step):
        slab = values[(slice(None),) * axis + (slice(start, start + step),)]
        yield from _slabs(slab, like(desc, slab.shape), inner_axes)
