"""Operators whose results, or whose work, have a size that depends on their inputs' elements.

Each has two halves, and the model is cut between them: see `registry.counter`.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from ...core.dtypes import DType
from ...primitives import NonMaxSuppression
from ...programs import functions as F
from ..folding import MOST_FOLDED
from ..values import Value, known
from .registry import counter, operator

Counted = tuple[Value, list[Value]]


def _count_nonzero(x: Value) -> Value:
    return F.count_nonzero(x) if x.known is None else known(int(x.known.astype(bool).sum()))


@counter("NonZero")
def _count_for_non_zero(x: Value) -> Counted:
    is_set = F.convert(x, DType.BOOL)
    return _count_nonzero(is_set), [is_set]


@operator("NonZero")
def _non_zero(count: int, state: list[Value]) -> Value:
    """As in ONNX Runtime, a scalar counts as a vector."""
    (is_set,) = state
    if is_set.known is not None and is_set.known.size * len(is_set.dims) <= MOST_FOLDED:
        return known(np.array(np.atleast_1d(is_set.known).nonzero(), np.int64))
    return F.transpose(F.nonzero(F.with_rank(is_set, 1), count))


@counter("Compress")
def _count_for_compress(x: Value, condition: Value) -> Counted:
    return _count_nonzero(condition), [x, condition]


@operator("Compress")
def _compress(count: int, state: list[Value], *, axis: int | None = None) -> Value:
    x, condition = state
    return F.gather(F.flatten(x) if axis is None else x, F.flat_nonzero(condition, count), axis or 0)


@counter("Unique")
def _count_for_unique(x: Value, *, axis: int | None = None) -> Counted:
    x = F.flatten(x) if axis is None else x
    place = F.axis_of(x, axis or 0)
    count, *state = F.unique(F.transpose(x, [place, *(other for other in range(len(x.dims)) if other != place)]))
    return count, [x, *state]


@operator("Unique", results=4)
def _unique(count: int, state: list[Value], *, sorted: int, axis: int | None = None) -> list[Value]:
    x, first, counts, inverse = state
    first, counts = (F.slice_axis(own, 0, 0, count) for own in (first, counts))
    if not sorted and count:
        first, order = F.top_k(first, count, largest=False)
        counts, inverse = F.gather(counts, order), F.gather(F.top_k(order, count, largest=False)[1], inverse)
    return [F.gather(x, first, axis or 0), first, inverse, counts]


@counter("NonMaxSuppression")
def _count_for_suppression(
    boxes: Value,
    scores: Value,
    most: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Counted:
    first, second = F.split(boxes, 2, -1)
    if center_point_box:
        corners = [F.subtract(first, F.multiply(second, 0.5)), F.add(first, F.multiply(second, 0.5))]
    else:
        corners = [F.minimum(first, second), F.maximum(first, second)]
    limit = min(max(most or 0, 0), scores.dims[-1])
    descriptor = NonMaxSuppression(iou_threshold=iou_threshold or 0, score_threshold=score_threshold, max_kept=limit)
    kept = F.apply(descriptor, src=scores, boxes=F.concat(corners, -1))
    return F.count_nonzero(F.greater_equal(kept, 0)), [kept]


@operator("NonMaxSuppression")
def _non_max_suppression(count: int, state: list[Value]) -> Value:
    (kept,) = state
    places = F.nonzero(F.greater_equal(kept, 0), count)
    boxes = F.index(kept, tuple(F.split(places, 3, 1)))
    return F.concat([F.slice_axis(places, 1, 0, 2), boxes], 1)


@counter("RoiAlign")
def _count_for_roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "output_half_pixel",
) -> Counted:
    """Counts the samples in a bin of the largest box, unless that number is fixed."""
    size, aligned = (output_height, output_width), coordinate_transformation_mode == "half_pixel"
    samples = (
        known([sampling_ratio] * 2)
        if sampling_ratio > 0
        else F.roi_samples(boxes, size, scale=spatial_scale, aligned=aligned)
    )
    return samples, [x, boxes, images]


@operator("RoiAlign")
def _roi_align(
    samples: list[int],
    state: list[Value],
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    (x, boxes, images), (down, across) = state, samples
    return F.roi_align(
        x,
        boxes,
        images,
        (output_height, output_width),
        sampling_ratio=sampling_ratio,
        scale=spatial_scale,
        aligned=coordinate_transformation_mode == "half_pixel",
        most_samples=(down, across),
        mode=mode,
    )
