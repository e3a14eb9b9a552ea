"""The operations of object detectors, with torchvision's meanings."""

from __future__ import annotations

import math
from typing import Generic, Literal, NamedTuple

from ...core.dtypes import DType
from ...primitives import Gather, NonMaxSuppression
from . import elementwise as each
from . import reductions
from .indexing import counting, index
from .operand import X, apply, full_like
from .shapes import (
    broadcast_to,
    concat,
    convert,
    flatten,
    reshape,
    slice_axis,
    transpose,
    unsqueeze,
    widened,
    with_rank,
)

_SAMPLES_AT_ONCE = 2**22
_MOST_PIECES = 64


def nms(boxes: X, scores: X, iou_threshold: float) -> X:
    """The indices of the boxes that are kept, best first, and then −1. `boxes` is `[N, 4]`, and `scores` `[N]`."""
    descriptor = NonMaxSuppression(iou_threshold=iou_threshold)
    return flatten(apply(descriptor, src=with_rank(scores, 3), boxes=with_rank(boxes, 3)))


def roi_samples(boxes: X, size: tuple[int, int], *, scale: float = 1.0, aligned: bool = False) -> X:
    """s64 `[2]`: the most samples that `roi_align` takes down and across a bin, if its `sampling_ratio` is 0."""
    counts = [each.ceil(_bins(boxes, axis, size[axis], scale, aligned)[1]) for axis in range(2)]
    return concat(
        [reductions.max(convert(concat([flatten(own), full_like(own, 1, [1])]), DType.S64), 0, True) for own in counts]
    )


def roi_align(
    x: X,
    boxes: X,
    images: X,
    size: tuple[int, int],
    *,
    sampling_ratio: int,
    scale: float = 1.0,
    aligned: bool = False,
    most_samples: tuple[int, int] = (0, 0),
    mode: Literal["avg", "max"] = "avg",
) -> X:
    """Pools each of the `boxes`, `[R, 4]` as x₁, y₁, x₂, y₂, from its image of `x` to `[R, C, *size]`.

    With a `sampling_ratio` of 0, each box's size sets its number of samples. `most_samples` must then be at least what
    `roi_samples` gives. The mode `max` is ONNX's: the largest weighted neighbour of any sample.
    """
    count, channels = boxes.desc.dims[0], x.desc.dims[1]
    if not count:
        return full_like(x, 0, [0, channels, *size])
    samples = (sampling_ratio,) * 2 if sampling_ratio > 0 else most_samples
    down, across = (
        _taps(
            *_bins(boxes, axis, size[axis], scale, aligned),
            size[axis],
            x.desc.dims[2 + axis],
            samples[axis],
            sampling_ratio > 0,
        )
        for axis in range(2)
    )
    pixels, pieces = transpose(x, [0, 2, 3, 1]), []
    per_box = 4 * samples[0] * samples[1] * size[0] * size[1] * channels
    step = max(_SAMPLES_AT_ONCE // max(per_box, 1), -(-count // _MOST_PIECES))
    for start in range(0, count, step):
        # The axes are the box, the bin's row and column, the tap's row and column, and the channel.
        rows, columns = (
            _Taps(*(unsqueeze(slice_axis(own, 0, start, start + step), axes) for own in taps))
            for taps, axes in ((down, [2, 4]), (across, [1, 3]))
        )
        own_images = reshape(slice_axis(images, 0, start, start + step), [-1, 1, 1, 1, 1])
        taken = apply(
            Gather(wrap_negative=False), src=pixels, indices=own_images, indices_1=rows.places, indices_2=columns.places
        )
        terms = each.multiply(taken, unsqueeze(each.multiply(rows.weights, columns.weights), -1))
        if mode == "max":
            is_taken = unsqueeze(each.logical_and(rows.is_taken, columns.is_taken), -1)
            pieces.append(reductions.max(each.where(is_taken, terms, -math.inf), [3, 4]))
        else:
            pieces.append(reductions.sum(terms, [3, 4]))
    pooled = concat(pieces)
    counts = each.multiply(*(reductions.sum(slice_axis(taps.is_taken, 1, 0, 1), 2) for taps in (down, across)))
    counts = reshape(counts, [count, 1, 1, 1])
    if mode == "max":
        pooled = each.where(counts, pooled, 0)
    else:
        pooled = each.divide(pooled, each.maximum(each.floor_divide(counts, 4), 1))
    return convert(transpose(pooled, [0, 3, 1, 2]), x.desc.dtype)


class _Taps(NamedTuple, Generic[X]):
    """Along one axis, the two neighbours of each sample: `[R, bins, 2 · samples]`."""

    places: X
    weights: X
    is_taken: X
    """False for the samples that only larger boxes have."""


def _bins(boxes: X, axis: int, bins: int, scale: float, aligned: bool) -> tuple[X, X]:
    """Each box's start and the size of its bins, as `[R, 1, 1]`. Axis 0 runs down, and axis 1 across."""
    scaled = each.subtract(each.multiply(widened(boxes), scale), 0.5 * aligned)
    start, end = (index(scaled, (slice(None), column - axis, None, None)) for column in (1, 3))
    extent = each.subtract(end, start)
    return start, each.divide(extent if aligned else each.maximum(extent, 1), bins)


def _taps(start: X, bin_size: X, bins: int, length: int, samples: int, is_fixed: bool) -> _Taps[X]:
    own_samples = full_like(start, samples) if is_fixed else each.ceil(bin_size)
    sample = convert(counting(start, [samples]), start.desc.dtype)
    within = each.divide(each.multiply(each.add(sample, 0.5), bin_size), own_samples)
    place = each.add(each.add(start, each.multiply(counting(start, [bins, 1]), bin_size)), within)
    is_taken = broadcast_to(each.less(sample, own_samples), place.desc.dims)
    is_inside = each.logical_and(
        is_taken, each.logical_and(each.greater_equal(place, -1), each.less_equal(place, length))
    )
    place = each.where(is_inside, each.clip(place, 0, length - 1), 0)
    low = each.floor(place)
    fraction = each.subtract(place, low)
    return _Taps(
        convert(concat([low, each.minimum(each.add(low, 1), length - 1)], 2), DType.S32),
        concat([each.where(is_inside, weight, 0) for weight in (each.subtract(1, fraction), fraction)], 2),
        concat([is_taken, is_taken], 2),
    )
