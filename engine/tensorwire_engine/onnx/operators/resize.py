"""Resize, an axis at a time: each element is a weighted sum of a few neighbours, by tables made at import."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from ...core.dtypes import Array, DType, accumulator
from ...core.errors import LimitExceeded
from ...programs import functions as F
from ..values import Value, known
from .registry import operator

_LONGEST_AXIS = 2**20  # an input may choose the size, and the tables take the host's memory
_HALF = 0.5 + 1e-6  # with the margin within which ONNX Runtime sees a tie

Transformation = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float

    def sources(self, transformation: Transformation, dtype: type[np.floating]) -> Array:
        """The input coordinate of each output element."""
        if (size := max(self.old, self.new)) > _LONGEST_AXIS:
            raise LimitExceeded(f"it resizes axes of at most {_LONGEST_AXIS:,}, got {size:,}", limit=_LONGEST_AXIS)
        places = np.arange(self.new, dtype=dtype)
        match transformation:
            case "align_corners":
                return places * (self.old - 1) / max(self.new - 1, 1)
            case "asymmetric":
                return places / self.scale
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / self.scale
            case "pytorch_half_pixel" if self.new == 1:
                return places
            case "half_pixel_symmetric":
                scale = dtype(self.scale)
                offset = self.old / 2 * (1 - self.new / (scale * self.old))
                return np.asarray(offset + (places.astype(np.float64) + 0.5) / scale - 0.5, dtype)
        return (places + 0.5) / self.scale - 0.5


@operator("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    coordinate_transformation_mode: Transformation,
    mode: Literal["nearest", "linear", "cubic"],
    nearest_mode: Rounding | None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Value:
    chosen = F.axes_of(x, axes)
    changes = _changes([x.dims[axis] for axis in chosen], scales or [], sizes or [], keep_aspect_ratio_policy)
    if all(change.old == change.new for change in changes):  # ONNX Runtime then copies, whatever the scales
        return x
    dtype = x.dtype
    for axis, change in zip(chosen, changes, strict=True):
        if change.old == change.new and change.scale == 1:
            continue
        # Where a coordinate is a whole number or a tie, its rounding error picks the element. ONNX Runtime's are f32.
        sources = change.sources(coordinate_transformation_mode, np.float32 if mode == "nearest" else np.float64)
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if change.scale < 1 else "floor")
            x = F.gather(x, known(_rounded(sources, rounding).clip(0, change.old - 1), DType.S32), axis)
            continue
        stretch = min(change.scale, 1) if antialias else 1
        reach = math.ceil((1 if mode == "linear" else 2) / stretch)
        taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
        distances = abs(taps - sources[:, None]) * stretch
        weights = np.maximum(1 - distances, 0) if mode == "linear" else _cubic(distances, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < change.old)
        weights = (weights / weights.sum(1, keepdims=True)).reshape(taps.shape + (1,) * (len(x.dims) - axis - 1))
        neighbours = F.gather(x, known(taps.clip(0, change.old - 1), DType.S32), axis)
        x = F.sum(F.multiply(neighbours, known(weights, accumulator(dtype))), axis + 1)
    if x.dtype is not dtype and not dtype.is_floating and mode == "linear" and not antialias:
        # ONNX Runtime drops the fraction here. The margin keeps a flat area, whose weights may sum to just under 1.
        return F.cast(F.add(x, F.multiply(F.sign(x), 2**-13)), dtype)
    return F.convert(x, dtype)


def _changes(olds: list[int], scales: list[float], sizes: list[int], policy: str) -> list[_Axis]:
    if not sizes:
        pairs = zip(olds, scales, strict=True)
        return [_Axis(old, int(np.float32(old) * np.float32(scale)), scale) for old, scale in pairs]
    stretched = [_Axis(old, new, new / old if old else 1) for old, new in zip(olds, sizes, strict=True)]
    if policy == "stretch":
        return stretched
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in stretched)
    return [_Axis(old, int(old * scale + 0.5), scale) for old in olds]


def _rounded(sources: Array, rounding: Rounding) -> Array:
    shift = {"round_prefer_floor": -_HALF, "round_prefer_ceil": _HALF}.get(rounding, 0)
    shifted = sources.astype(np.float64) + shift
    return np.asarray(np.floor(shifted) if rounding in ("floor", "round_prefer_ceil") else np.ceil(shifted))


def _cubic(distances: Array, a: float) -> Array:
    """Keys' kernel."""
    near, far = np.polyval([a + 2, -(a + 3), 0, 1], distances), np.polyval([a, -5 * a, 8 * a, -4 * a], distances)
    return np.select([distances <= 1, distances < 2], [near, far])
