"""Quantized models, in the QDQ form and as dynamic quantization writes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ...core.dtypes import FLOAT8S, Array, DType
from ...core.errors import Unimplemented
from ...primitives import QuantizedMatmul
from ...programs import functions as F
from ..structure import ELEMENT_TYPES
from ..values import Value, known
from .elementwise import to_float8
from .registry import operator
from .shapes import counting
from .windows import AutoPad, Ints, geometry_of


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Makes a scale or zero point broadcast to `x`. It is given per tensor, per index of `axis`, or per block."""
    if block_size:
        return F.gather(parameter, F.floor_divide(counting(x.dims[axis]), block_size), axis)
    if parameter.dims in ((), (1,)):
        return F.reshape(parameter, ())
    return F.reshape(parameter, [-1] + [1] * (len(x.dims) - F.axis_of(x, axis) - 1))


def _centred(x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
    y = F.convert(x, DType.F32)
    return F.subtract(y, F.convert(spread(zero_point, x, axis, block_size), DType.F32)) if zero_point else y


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero_point.dtype if zero_point else ELEMENT_TYPES[output_dtype] if output_dtype else DType.U8
    y = F.divide(x, spread(scale, x, axis, block_size))
    y = F.convert(y if dtype in FLOAT8S else F.round(y), DType.F32)
    if zero_point:
        y = F.add(y, F.convert(spread(zero_point, x, axis, block_size), DType.F32))
    return to_float8(y, dtype, saturate) if dtype in FLOAT8S else F.convert(y, dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dims, axis = x.dims, axis % max(len(x.dims), 1)
    if block_size and not dims[axis] % block_size:  # without a gather, the server computes constant weights only once
        x = F.reshape(x, [*dims[:axis], dims[axis] // block_size, block_size, *dims[axis + 1 :]])
        centred = F.subtract(F.widened(x), F.widened(F.unsqueeze(zero_point, axis + 1))) if zero_point else F.widened(x)
        y = F.reshape(F.multiply(centred, F.unsqueeze(scale, axis + 1)), dims)
    else:
        y = F.multiply(_centred(x, zero_point, axis, block_size), spread(scale, x, axis, block_size))
    return F.convert(y, ELEMENT_TYPES[output_dtype] if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear", results=3)
def _dynamic_quantize(x: Value) -> list[Value]:
    low, high = F.minimum(F.min(x), 0), F.maximum(F.max(x), 0)
    scale = F.where(F.equal(low, high), 1, F.divide(F.subtract(high, low), 255))
    zero_point = F.convert(F.divide(F.negative(low), scale), DType.U8)
    return [quantize(x, scale, zero_point), scale, zero_point]


@operator("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """Σ (a − p)(b − q) = Σ ab − p Σ (b − q) − q Σ a, which keeps the product in 8 bits."""
    product = F.matmul(a, b)
    a, b = F.with_rank(a, 2), b if len(b.dims) > 1 else F.unsqueeze(b, 1)
    y = F.reshape(product, (*F.broadcast_dims(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]))
    columns = F.sum(b, -2, keepdims=True)
    if b_zero and (b_zero.known is None or b_zero.known.any()):
        b_zero = F.convert(b_zero, DType.S64)
        y = F.subtract(y, F.multiply(F.sum(a, -1, keepdims=True), b_zero))
        columns = F.subtract(columns, F.multiply(b_zero, a.dims[-1]))
    if a_zero:
        y = F.subtract(y, F.multiply(columns, F.unsqueeze(a_zero, 1) if len(a_zero.dims) == 1 else a_zero))
    return F.reshape(F.wrapped(y, DType.S32), product.dims)


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_product(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = F.convert(matmul_integer(a, b, a_zero, b_zero), DType.F32)
    y = F.multiply(sums, F.multiply(F.widened(a_scale), b_scale))
    return F.convert(F.add(y, bias) if bias else y, a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = _dynamic_quantize(x)
    return scaled_product(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(packed: Array, bits: int, rows: int) -> Array:
    """Each byte holds several numbers, from its lowest bits up, and each row starts with a new byte."""
    numbers = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return np.reshape(numbers, (rows, -1))


def _repacked(packed: Array, bits: int, rows: int, block_size: int) -> Array:
    """As `quantized_matmul` takes them. Numbers of 2 bits get 4."""
    numbers = _unpacked(packed, bits, rows)
    if bits == 8:
        return numbers
    halves = numbers.reshape(rows, -1, 2, block_size // 2)
    return np.reshape(halves[:, :, 0] | halves[:, :, 1] << 4, (rows, -1))


def _rearranged(weight: Value, function: Callable[..., Array], *parameters: int) -> Value:
    """Computed once on the host, for all of the model's programs."""
    if weight.known is None:
        raise Unimplemented("its weights and zero points must be constants")
    if (key := "_".join(map(str, parameters))) not in weight.rearranged:
        weight.rearranged[key] = known(function(weight.known, *parameters))
        weight.rearranged[key].name = weight.name and f"{weight.name}_{key}"
    return weight.rearranged[key]


@operator("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """`accuracy_level` only permits less precision, so it is ignored."""
    if g_idx:
        raise Unimplemented("it takes no g_idx: quantize without reordering the activations")
    blocks = -(-K // block_size)
    if not zero_points:
        zero_points = F.full_like(packed, 2, [N, blocks]) if bits == 2 else None
    elif zero_points.dtype is DType.U8:
        zero_points = F.slice_axis(_rearranged(zero_points, _unpacked, bits, N), 1, 0, blocks)
    rows = F.reshape(x, [math.prod(x.dims[:-1]), K])
    y = F.apply(
        QuantizedMatmul(bits=8 if bits == 8 else 4),
        src=F.pad(rows, [(0, -K % block_size)]) if K % block_size else rows,
        weights=_rearranged(packed, _repacked, bits, N, block_size),
        weight_scales=F.reshape(scales, [N, blocks]),
        weight_zero_points=zero_points and F.reshape(zero_points, [N, blocks]),
        bias=bias,
    )
    return F.reshape(y, [*x.dims[:-1], N])


@operator("ConvInteger")
def conv_integer(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    geometry = geometry_of(x, weight.dims[2:], auto_pad, pads, strides, dilations)
    return F.conv_integer(x, weight, x_zero, weight_zero, groups=group, **geometry)
