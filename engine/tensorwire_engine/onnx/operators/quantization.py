"""Quantized models, in the QDQ form and as dynamic quantization writes them."""

from __future__ import annotations

from ...core.dtypes import FLOAT8S, DType
from ...programs import functions as F
from ..structure import ELEMENT_TYPES
from ..values import Value
from .elementwise import to_float8
from .registry import operator
from .shapes import counting
from .windows import AutoPad, Ints, geometry_of


def _spread(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """Makes a scale or zero point broadcast to `x`. It is given per tensor, per index of `axis`, or per block."""
    if block_size:
        return F.gather(parameter, F.floor_divide(counting(x.dims[axis]), block_size), axis)
    if parameter.dims in ((), (1,)):
        return F.reshape(parameter, ())
    return F.reshape(parameter, [-1] + [1] * (len(x.dims) - F.axis_of(x, axis) - 1))


def _centred(x: Value, zero_point: Value | None, axis: int, block_size: int = 0) -> Value:
    y = F.convert(x, DType.F32)
    return F.subtract(y, F.convert(_spread(zero_point, x, axis, block_size), DType.F32)) if zero_point else y


@operator("QuantizeLinear")
def _quantize_linear(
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
    y = F.divide(x, _spread(scale, x, axis, block_size))
    y = F.convert(y if dtype in FLOAT8S else F.round(y), DType.F32)
    if zero_point:
        y = F.add(y, F.convert(_spread(zero_point, x, axis, block_size), DType.F32))
    return to_float8(y, dtype, saturate) if dtype in FLOAT8S else F.convert(y, dtype)


@operator("DequantizeLinear")
def _dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    y = F.multiply(_centred(x, zero_point, axis, block_size), _spread(scale, x, axis, block_size))
    return F.convert(y, ELEMENT_TYPES[output_dtype] if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear", results=3)
def _dynamic_quantize_linear(x: Value) -> list[Value]:
    low, high = F.minimum(F.min(x), 0), F.maximum(F.max(x), 0)
    scale = F.where(F.equal(low, high), 1, F.divide(F.subtract(high, low), 255))
    zero_point = F.convert(F.divide(F.negative(low), scale), DType.U8)
    return [_quantize_linear(x, scale, zero_point), scale, zero_point]


@operator("MatMulInteger")
def _matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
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


@operator("ConvInteger")
def _conv_integer(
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
