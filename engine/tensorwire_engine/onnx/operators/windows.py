"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ...core.errors import Unimplemented
from ...programs import functions as F
from ..values import Value
from .elementwise import rounded_once
from .registry import operator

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
def _conv(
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


@operator("MaxPool")
def _max_pool(
    x: Value,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    ceil_mode: int = 0,
    storage_order: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    geometry = geometry_of(x, kernel_shape, auto_pad, pads, strides, dilations)
    return F.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **geometry)


@operator("AveragePool")
def _average_pool(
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
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    geometry = geometry_of(x, kernel_shape, auto_pad, pads, strides, dilations)
    mean = F.avg_pool(F.power(F.abs(x), p), kernel_shape, **geometry)
    return F.power(F.multiply(mean, math.prod(kernel_shape)), 1 / p)


def _globally(reduce: Callable[[Value, Sequence[int], bool], Value]) -> Callable[[Value], Value]:
    return lambda x: reduce(x, range(2, len(x.dims)), True)


operator("GlobalAveragePool")(_globally(F.mean))
operator("GlobalMaxPool")(_globally(F.max))


@operator("GlobalLpPool")
def _global_lp_pool(x: Value, *, p: int) -> Value:
    return F.norm(x, range(2, len(x.dims)), keepdims=True, p=p)
