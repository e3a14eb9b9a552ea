"""Functions over the 1 to 3 spatial axes of `[N, C, ...]`. A number stands for the same on every axis.

`padding` may also have a pair (before, after) for an axis, or be `valid` or `same`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...primitives import Convolution, Deconvolution, Pooling, Resampling, Shuffle
from ...primitives.contract.windows import Window, per_axis, windows
from . import elementwise as each
from .elementwise import as_floating
from .indexing import counting, gather, take_along_axis
from .operand import Axes, X, apply, axis_of, full_like, rank_of
from .reductions import argmax, mean
from .shapes import concat, convert, flatten, pad, reshape, sides, slice_axis, swapaxes

Padding = int | str | Sequence[int | Sequence[int]]


def conv(
    x: X,
    weight: X,
    bias: X | None = None,
    *,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> X:
    """`weight` is `[outputs, inputs / groups, kernel...]`."""
    geometry = _geometry(x, weight.desc.dims[2:], stride, dilation, padding)
    src = as_floating(x) if weight.desc.dtype.is_floating else x
    return apply(Convolution(**_fields(geometry)), src=src, weights=_grouped(weight, groups), bias=bias)


def conv_integer(
    x: X,
    weight: X,
    x_zero: X | None,
    weight_zero: X | None,
    *,
    stride: Axes,
    padding: Padding,
    dilation: Axes,
    groups: int,
) -> X:
    """The exact s32 convolution of 8-bit integers less their zero points. `weight_zero` may vary by output channel."""
    masks: dict[str, Any] = {}
    args = {}
    for name, zero in (("src", x_zero), ("weights", weight_zero)):
        if zero is not None:
            masks[name] = {"mask": 0 if math.prod(zero.desc.dims) == 1 else 1 if groups == 1 else 3}
            args[f"zero_points_{name}"] = flatten(convert(zero, DType.S32))
    fields = _fields(_geometry(x, weight.desc.dims[2:], stride, dilation, padding))
    descriptor = Convolution(**fields, zero_points=masks, dst={"dtype": DType.S32})
    return apply(descriptor, src=x, weights=_grouped(weight, groups), **args)


def conv_transpose(
    x: X,
    weight: X,
    bias: X | None = None,
    *,
    stride: Axes = 1,
    padding: Padding = 0,
    output_padding: Axes = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> X:
    """`weight` is `[inputs, outputs / groups, kernel...]`."""
    if padding == "same":
        raise InvalidArguments("conv_transpose needs its padding in numbers")
    geometry = _geometry(x, weight.desc.dims[2:], stride, dilation, padding)
    extras = per_axis("output_padding", output_padding, len(geometry))
    geometry, beyond = (
        [own._replace(after=max(own.after - extra, 0)) for own, extra in zip(geometry, extras, strict=True)],
        [max(extra - own.after, 0) for own, extra in zip(geometry, extras, strict=True)],
    )
    sizes = [
        (size - 1) * own.stride + own.extent - own.before - own.after + extra
        for size, own, extra in zip(x.desc.dims[2:], geometry, beyond, strict=True)
    ]
    dst = {"dims": [x.desc.dims[0], weight.desc.dims[1] * groups, *sizes]} if any(beyond) else None
    weights = swapaxes(_grouped(weight, groups), -len(sizes) - 2, -len(sizes) - 1)
    return apply(Deconvolution(**_fields(geometry), dst=dst), src=as_floating(x), weights=weights, bias=bias)


def max_pool(
    x: X, kernel: Axes, stride: Axes | None = None, padding: Padding = 0, *, dilation: Axes = 1, ceil_mode: bool = False
) -> X:
    """`stride` is the kernel unless given."""
    return _pool("max", x, _geometry(x, kernel, stride, dilation, padding), ceil_mode)


def max_pool_indices(
    x: X, kernel: Axes, stride: Axes | None = None, padding: Padding = 0, *, dilation: Axes = 1, ceil_mode: bool = False
) -> X:
    """Where each result of `max_pool` lies in its channel, as a row-major index. The first of equal elements wins."""
    places = []
    for size, window in zip(x.desc.dims[2:], _geometry(x, kernel, stride, dilation, padding), strict=True):
        count = window.count(size + (_overhang(size, window) if ceil_mode else 0))
        starts, step = counting(x, [count, 1], -window.before, window.stride), window.dilation
        first = each.remainder(starts, step)
        last = each.subtract(size - 1, each.remainder(each.subtract(size - 1, starts), step))
        taps = each.clip(each.add(starts, counting(x, [window.taps], 0, step)), first, last)
        places.append(each.clip(taps, 0, size - 1))  # a tap in the padding repeats the nearest one inside
    return _largest_among(x, places)


def adaptive_max_pool_indices(x: X, size: Axes) -> X:
    """Like `max_pool_indices`, for the windows of `adaptive_avg_pool`."""
    places = []
    for old, new in zip(x.desc.dims[2:], per_axis("size", size, _spatial_rank(x)), strict=True):
        starts, lasts = (each.floor_divide(counting(x, [new, 1], first, old), max(new, 1)) for first in (0, old - 1))
        places.append(each.minimum(each.add(starts, counting(x, [-(-old // max(new, 1)) + 1])), lasts))
    return _largest_among(x, places)


def _largest_among(x: X, places: Sequence[X]) -> X:
    """`places` has the `[windows, taps]` of each spatial axis. The axes are searched one by one, from the last."""
    indices, step = full_like(x, 0, dtype=DType.S64), 1
    for axis, taps in reversed(list(enumerate(places, start=2))):
        winners = argmax(gather(x, taps, axis), axis + 1)
        windows_first = counting(x, [taps.desc.dims[0]] + [1] * (rank_of(x) - axis - 1), 0, taps.desc.dims[1])
        chosen, size = gather(flatten(taps), each.add(windows_first, winners)), x.desc.dims[axis]
        indices = each.add(take_along_axis(indices, chosen, axis), each.multiply(chosen, step))
        x, step = take_along_axis(x, chosen, axis), step * size
    return indices


def avg_pool(
    x: X,
    kernel: Axes,
    stride: Axes | None = None,
    padding: Padding = 0,
    *,
    dilation: Axes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> X:
    """`stride` is the kernel unless given."""
    x, geometry = as_floating(x), _geometry(x, kernel, stride, dilation, padding)
    if not count_include_pad:
        return _pool("avg_exclude_padding", x, geometry, ceil_mode)
    overhangs = list(map(_overhang, x.desc.dims[2:], geometry))
    if not ceil_mode or not any(overhangs):
        return _pool("avg_include_padding", x, geometry, False)
    padded = pad(x, [(own.before, own.after) for own in geometry])  # the padding counts, but not what overhangs it
    geometry = [own._replace(before=0, after=extra) for own, extra in zip(geometry, overhangs, strict=True)]
    return _pool("avg_exclude_padding", padded, geometry, False)


def adaptive_avg_pool(x: X, size: Axes) -> X:
    """Averages down to these spatial dims, with PyTorch's windows."""
    olds, news = x.desc.dims[2:], per_axis("size", size, _spatial_rank(x))
    if min(news) < 1:
        raise InvalidArguments(f"adaptive_avg_pool needs sizes from 1, got {list(news)}")
    if not any(old % new for old, new in zip(olds, news, strict=True)):
        return avg_pool(x, [old // new for old, new in zip(olds, news, strict=True)])
    for axis, (old, new) in enumerate(zip(olds, news, strict=True), start=2):
        runs = [slice_axis(x, axis, place * old // new, math.ceil((place + 1) * old / new)) for place in range(new)]
        x = concat([mean(run, axis, keepdims=True) for run in runs], axis)
    return x


def resize(x: X, size: Axes, mode: Any = "nearest") -> X:
    """Resizes the spatial dims. `nearest` is PyTorch's `nearest-exact`, and `linear` does not align the corners."""
    dims = x.desc.dims[:2] + per_axis("size", size, _spatial_rank(x))
    return apply(Resampling(algorithm=mode, dst={"dims": dims}), src=x)


def channel_shuffle(x: X, groups: int) -> X:
    channels = x.desc.dims[axis_of(x, 1)]
    if groups < 1 or channels % groups:
        raise InvalidArguments(f"needs groups that divide {channels} channels, got {groups}")
    return apply(Shuffle(group_size=channels // groups), src=x)


def _spatial_rank(x: X) -> int:
    if not 3 <= rank_of(x) <= 5:
        raise InvalidArguments(f"needs [N, C] and 1 to 3 spatial axes, got dims {list(x.desc.dims)}")
    return rank_of(x) - 2


def _geometry(x: X, kernel: Axes, stride: Axes | None, dilation: Axes, padding: Padding) -> list[Window]:
    kernel = per_axis("kernel", kernel, _spatial_rank(x))
    bare = windows(kernel, kernel if stride is None else stride, dilation, 0, 0)
    if min(own.stride for own in bare) < 1:
        raise InvalidArguments(f"needs strides from 1, got {[own.stride for own in bare]}")
    if padding == "same":
        pairs = zip(x.desc.dims[2:], bare, strict=True)
        totals = [max((-(-size // own.stride) - 1) * own.stride + own.extent - size, 0) for size, own in pairs]
        padding = [(total // 2, total - total // 2) for total in totals]
    elif padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        raise InvalidArguments(f"padding needs numbers, valid or same; got {padding!r}")
    before, after = (padding, padding) if isinstance(padding, int) else sides(padding)
    return windows(kernel, [own.stride for own in bare], dilation, before, after)


def _fields(geometry: Sequence[Window]) -> dict[str, Any]:
    _, *columns = zip(*geometry, strict=True)
    return dict(zip(("strides", "dilation", "padding_l", "padding_r"), columns, strict=True))


def _grouped(weight: X, groups: int) -> X:
    first, *rest = weight.desc.dims
    if groups < 1 or first % groups:
        raise InvalidArguments(f"needs groups that divide the first of the weight's dims, {first}; got {groups}")
    return weight if groups == 1 else reshape(weight, [groups, first // groups, *rest])


def _overhang(size: int, window: Window) -> int:
    """The further padding that `ceil_mode` needs, where its last window starts before the end of the input."""
    extra = -(size + window.before + window.after - window.extent) % window.stride
    return extra if window.count(size) * window.stride < size + window.before else 0


def _pool(algorithm: Any, x: X, geometry: list[Window], ceil_mode: bool) -> X:
    if ceil_mode:
        pairs = zip(x.desc.dims[2:], geometry, strict=True)
        geometry = [own._replace(after=own.after + _overhang(size, own)) for size, own in pairs]
    return apply(Pooling(algorithm=algorithm, kernel=[own.taps for own in geometry], **_fields(geometry)), src=x)
