"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ...core.errors import Unimplemented
from ...programs import functions as F
from ..values import Value, known
from .elementwise import rounded_once
from .indexing import positions
from .registry import operator
from .shapes import counting

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int]


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def geometry_of(
    x: Value, kernel: Sequence[int], auto_pad: AutoPad, pads: Ints | None, strides: Ints | None, dilations: Ints | None
) -> dict[str, Any]:
    rank = len(kernel)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        padding = [
            _halves(max((-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size, 0), auto_pad)
            for size, taps, stride, dilation in zip(x.dims[2:], kernel, strides, dilations, strict=True)
        ]
    return {"stride": strides, "dilation": dilations, "padding": padding}


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    return F.conv(x, weight, bias, groups=group, **geometry_of(x, weight.dims[2:], auto_pad, pads, strides, dilations))


@operator("ConvTranspose")
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    sizes, kernel = x.dims[2:], weight.dims[2:]
    geometry, extras = geometry_of(x, kernel, "NOTSET", pads, strides, dilations), output_padding or [0] * len(kernel)
    if output_shape or auto_pad.startswith("SAME"):
        for axis, (size, stride, dilation) in enumerate(
            zip(sizes, geometry["stride"], geometry["dilation"], strict=True)
        ):
            wanted = output_shape[axis - len(sizes)] if output_shape else size * stride
            surplus = (size - 1) * stride + (kernel[axis] - 1) * dilation + 1 + extras[axis] - wanted
            geometry["padding"][axis] = _halves(max(surplus, 0), auto_pad)
            extras = [*extras[:axis], extras[axis] + max(-surplus, 0), *extras[axis + 1 :]]
    return F.conv_transpose(x, weight, bias, groups=group, output_padding=extras, **geometry)


@operator("MaxPool", results=2)
def _max_pool(
    x: Value,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    outputs: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> list[Value]:
    geometry = geometry_of(x, kernel_shape, auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    y = F.max_pool(x, kernel_shape, **geometry)
    if outputs == 1:
        return [y]
    places, area = F.max_pool_indices(x, kernel_shape, **geometry), math.prod(x.dims[2:])
    if storage_order:  # column-major
        places = F.gather(F.flatten(F.transpose(F.reshape(counting(area), x.dims[:1:-1]))), places)
    planes = F.reshape(counting(math.prod(x.dims[:2]), 0, area), x.dims[:2] + (1,) * len(kernel_shape))
    return [y, F.add(planes, places)]


@operator("MaxUnpool")
def _max_unpool(
    x: Value,
    indices: Value,
    dims: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    geometry = geometry_of(x, kernel_shape, "NOTSET", pads, strides, None)
    axes = zip(x.dims[2:], kernel_shape, geometry["stride"], geometry["padding"], strict=True)
    dims = dims or [*x.dims[:2], *((size - 1) * stride + taps - sum(sides) for size, taps, stride, sides in axes)]
    return F.reshape(F.scatter(F.full_like(x, 0, [math.prod(dims)]), F.flatten(indices), F.flatten(x)), dims)


@operator("Col2Im")
def _col_to_im(
    x: Value,
    sizes: Ints,
    kernel: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Adds the blocks into a padded image, and crops that."""
    geometry, rank = geometry_of(x, kernel, "NOTSET", pads, strides, dilations), len(kernel)
    padded = [size + sum(sides) for size, sides in zip(sizes, geometry["padding"], strict=True)]
    places = known(0)
    for axis, (size, stride, dilation) in enumerate(zip(padded, geometry["stride"], geometry["dilation"], strict=True)):
        taps = F.multiply(positions(kernel[axis], axis, 2 * rank), dilation)
        starts = positions((size - (kernel[axis] - 1) * dilation - 1) // stride + 1, rank + axis, 2 * rank)
        places = F.add(F.multiply(places, size), F.add(taps, F.multiply(starts, stride)))
    planes = x.dims[0], x.dims[1] // math.prod(kernel)
    blocks, image = F.reshape(x, planes + places.dims), F.full_like(x, 0, [*planes, math.prod(padded)])
    image = F.reshape(F.scatter(image, places, blocks, 2, combine="add"), [*planes, *padded])
    return F.pad(image, [(-before, -after) for before, after in geometry["padding"]])


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    if ceil_mode and count_include_pad and max(dilations or [1]) > 1:
        raise Unimplemented("with dilations, ceil_mode and count_include_pad, runtimes disagree on the divisor")
    geometry = geometry_of(x, kernel_shape, auto_pad, pads, strides, dilations)
    return F.avg_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad), **geometry)


@operator("LpPool")
@rounded_once
def _lp_pool(
    x: Value,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    p: int,
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    geometry = geometry_of(x, kernel_shape, auto_pad, pads, strides, dilations)
    if ceil_mode:  # what overhangs the input counts as zeros
        counts = F.max_pool(x, kernel_shape, ceil_mode=True, **geometry).dims[2:]
        for axis, (before, after) in enumerate(geometry["padding"]):
            reach = (counts[axis] - 1) * geometry["stride"][axis] + (kernel_shape[axis] - 1) * geometry["dilation"][
                axis
            ]
            geometry["padding"][axis] = before, max(after, reach + 1 - before - x.dims[2 + axis])
    mean = F.avg_pool(F.power(F.abs(x), p), kernel_shape, **geometry)
    return F.power(F.multiply(mean, math.prod(kernel_shape)), 1 / p)


def _globally(reduce: Callable[[Value, Sequence[int], bool], Value]) -> Callable[[Value], Value]:
    return lambda x: reduce(x, range(2, len(x.dims)), True)


operator("GlobalAveragePool")(_globally(F.mean))
operator("GlobalMaxPool")(_globally(F.max))


@operator("GlobalLpPool")
def _global_lp_pool(x: Value, *, p: int) -> Value:
    return F.norm(x, range(2, len(x.dims)), keepdims=True, p=p)
