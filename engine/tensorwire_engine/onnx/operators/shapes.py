"""Operators that make or move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...core.dtypes import Array, DType
from ...core.errors import InvalidArguments
from ...core.layout import Dims
from ...primitives import Iota
from ...programs import functions as F
from ..structure import ELEMENT_TYPES
from ..values import Value, known
from .registry import ANY_NUMBER, operator

_PADDING = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def counting(count: int, start: float = 0, step: float = 1, dtype: DType = DType.S64) -> Value:
    return known(0)._run(Iota(start=start, step=step, dst={"dims": [count], "dtype": dtype}), {})["dst"]


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return known(np.array(x.dims[start:end], np.int64))


@operator("Size")
def _size(x: Value) -> Value:
    return known(math.prod(x.dims))


@operator("ConstantOfShape")
def _constant_of_shape(dims: list[int], *, value: Value | None = None) -> Value:
    value = value or known(0, DType.F32)
    return F.full_like(value, value.number, dims)


@operator("Range")
def _range(start: Array, limit: float, delta: float) -> Value:
    first, dtype = start.item(), DType(start.dtype.name)
    count = math.ceil((limit - first) / delta) if dtype.is_floating else -((first - limit) // delta)
    return counting(max(int(count), 0), first, delta, dtype)


@operator("EyeLike")
def _eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    rows, columns = x.dims
    is_diagonal = F.equal(F.unsqueeze(counting(rows, k), 1), counting(columns))
    return F.convert(is_diagonal, x.dtype if dtype is None else ELEMENT_TYPES[dtype])


@operator("Reshape")
def _reshape(x: Value, dims: list[int], *, allowzero: int = 0) -> Value:
    return F.reshape(x, [size if size or allowzero else x.dims[axis] for axis, size in enumerate(dims)])


@operator("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    return F.reshape(x, [math.prod(x.dims[:axis]), math.prod(x.dims[axis:])])


@operator("Squeeze")
def _squeeze(x: Value, axes: list[int] | None = None) -> Value:
    if any(x.dims[axis] != 1 for axis in axes or ()):
        raise InvalidArguments(f"axes {axes} of dims {list(x.dims)} are not all of size 1")
    return F.squeeze(x, axes or None)


@operator("Unsqueeze")
def _unsqueeze(x: Value, axes: list[int]) -> Value:
    return F.unsqueeze(x, axes)


@operator("Transpose")
def _transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return F.transpose(x, perm)


@operator("Expand")
def _expand(x: Value, dims: list[int]) -> Value:
    return F.broadcast_to(x, F.broadcast_dims(x.dims, dims))


@operator("Tile")
def _tile(x: Value, repeats: list[int]) -> Value:
    return F.tile(x, repeats)


@operator("Concat")
def _concat(*xs: Value, axis: int) -> Value:
    return F.concat([x for x in xs if 0 not in x.dims] or xs, axis)  # exporters give empty ones any dims


@operator("Split", results=ANY_NUMBER)
def _split(x: Value, split: list[int] | None = None, *, axis: int, outputs: int, num_outputs: int = 0) -> list[Value]:
    size, count = x.dims[axis], num_outputs or outputs
    part = -(-size // count)
    return F.split(x, split or [max(min(part, size - index * part), 0) for index in range(count)], axis)


@operator("Slice")
def _slice(
    x: Value, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Value:
    return F.sliced(x, slices_of(x.dims, starts, ends, axes, steps))


def slices_of(
    dims: Dims, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> list[slice]:
    slices = [slice(None)] * len(dims)
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = dims[axis]
        if step < 0 and end in (2**31 - 1, 2**63 - 1):  # ONNX Runtime reads these as "to the end", in either direction
            end = -size - 1
        taken = range(size)[max(start, -size) : end : step]  # Python would give nothing backwards from before the axis
        stop = None if taken.stop < 0 else taken.stop
        slices[axis] = slice(taken.start, stop, max(-size, min(step, size))) if taken else slice(0, 0)
    return slices


@operator("Pad")
def _pad(
    x: Value,
    pads: list[int],
    value: float | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Value:
    widths, half = [(0, 0)] * len(x.dims), len(pads) // 2
    for axis, before, after in zip(F.axes_of(x, axes), pads[:half], pads[half:], strict=True):
        if min(before, after) < 0 and mode != "constant":  # the crop comes first
            x = F.slice_axis(x, axis, max(-before, 0), x.dims[axis] + min(after, 0))
            before, after = max(before, 0), max(after, 0)
        if mode in ("reflect", "wrap") and max(before, after) >= x.dims[axis]:  # more than once round
            size = x.dims[axis]
            period = size if mode == "wrap" else max(2 * size - 2, 1)
            places = F.remainder(counting(before + size + after, -before), period)
            x = F.gather(x, places if mode == "wrap" else F.minimum(places, F.subtract(period, places)), axis)
        else:
            widths[axis] = before, after
    value = value if mode == "constant" else None
    return F.pad(x, widths, _PADDING[mode], value or 0) if any(map(any, widths)) else x


@operator("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, channels, height, width), block = x.dims, (blocksize, blocksize)
    depth = channels // blocksize**2
    dims, order = ((*block, depth), (3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (1, 4, 2, 5, 3))
    moved = F.transpose(F.reshape(x, [batch, *dims, height, width]), [0, *order])
    return F.reshape(moved, [batch, depth, height * blocksize, width * blocksize])


@operator("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = x.dims
    blocks = F.reshape(x, [batch, channels, height // blocksize, blocksize, width // blocksize, blocksize])
    moved = F.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return F.reshape(moved, [batch, channels * blocksize**2, height // blocksize, width // blocksize])
