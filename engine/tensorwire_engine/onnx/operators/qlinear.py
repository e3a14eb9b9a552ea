"""Statically quantized operators. Each takes 8-bit operands with their scales and zero points, and gives another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from ...core.dtypes import FLOAT8S, DType
from ...programs import functions as F
from ..values import Value
from .quantization import conv_integer, dequantize, matmul_integer, quantize, spread
from .reductions import normalized
from .registry import operator
from .transformers import plus
from .windows import AutoPad, Ints, geometry_of


def _quantized_like(x: Value, y: Value, scale: Value, zero_point: Value | None) -> Value:
    return quantize(y, scale, zero_point or F.full_like(x, 0, []))


def _requantized(sums: Value, factor: Value, scale: Value, zero_point: Value) -> Value:
    """The sums meet one factor, as in ONNX Runtime, so that ties round alike."""
    y = F.multiply(F.convert(sums, DType.F32), F.divide(factor, F.reshape(scale, ())))
    return quantize(y, F.full_like(y, 1, []), zero_point)


@operator("QLinearMatMul")
def _matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero_point: Value
) -> Value:
    if a.dtype in FLOAT8S or b.dtype in FLOAT8S:
        a, b = dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1)
        return quantize(F.matmul(F.widened(a), F.widened(b)), scale, zero_point)
    rows = F.unsqueeze(a_scale, 1) if len(a_scale.dims) == 1 else a_scale
    return _requantized(matmul_integer(a, b, a_zero, b_zero), F.multiply(F.widened(rows), b_scale), scale, zero_point)


@operator("com.microsoft.QGemm")
def _gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    sums = matmul_integer(F.transpose(a) if transA else a, F.transpose(b) if transB else b, a_zero, b_zero)
    sums, factor = plus(sums, c), F.multiply(F.multiply(a_scale, alpha), b_scale)
    return _requantized(sums, factor, scale, zero_point) if scale and zero_point else F.multiply(sums, factor)


@operator("QLinearConv")
def _conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    sums = conv_integer(
        x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, dilations=dilations, pads=pads, strides=strides
    )
    factor = F.multiply(F.reshape(x_scale, ()), spread(weight_scale, sums, 1))
    return _requantized(plus(sums, bias and spread(bias, sums, 1)), factor, scale, zero_point)


def _of_two(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero_point: Value | None = None,
    ) -> Value:
        y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _quantized_like(a, y, scale, zero_point)

    return binary


operator("com.microsoft.QLinearAdd")(_of_two(F.add))
operator("com.microsoft.QLinearMul")(_of_two(F.multiply))


@operator("com.microsoft.QLinearWhere")
def _where(condition: Value, *operands: Value) -> Value:
    return _of_two(lambda a, b: F.where(condition, a, b))(*operands)


@operator("com.microsoft.QLinearConcat")
def _concat(scale: Value, zero_point: Value, *triples: Value, axis: int) -> Value:
    parts = [dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return quantize(F.concat(parts, axis), scale, zero_point)


def _through_floats(function: Callable[[Value], Value], x: Value, *parameters: Value) -> Value:
    """The `parameters` are the scale and the zero point of `x`, and then those of the result."""
    x_scale, x_zero, scale, *rest = parameters
    return _quantized_like(x, function(dequantize(x, x_scale, x_zero)), scale, rest[0] if rest else None)


@operator("com.microsoft.QLinearSigmoid")
def _sigmoid(*operands: Value) -> Value:
    return _through_floats(F.sigmoid, *operands)


@operator("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(*operands: Value, alpha: float = 0.01) -> Value:
    return _through_floats(lambda x: F.leaky_relu(x, alpha), *operands)


@operator("com.microsoft.QLinearSoftmax")
def _softmax(*operands: Value, opset: int, axis: int = -1) -> Value:
    return _through_floats(lambda x: normalized(F.softmax, x, axis, opset), *operands)


@operator("com.microsoft.QLinearGlobalAveragePool")
def _global_average_pool(*operands: Value, channels_last: Literal[0] = 0) -> Value:
    return _through_floats(lambda x: F.mean(x, range(2, len(x.dims)), keepdims=True), *operands)


@operator("com.microsoft.QLinearAveragePool")
def _average_pool(
    *operands: Value,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: Literal[0] = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Unlike `AveragePool`, it also counts the places by which `ceil_mode` lets a window overhang the padding."""

    def pool(x: Value) -> Value:
        geometry = geometry_of(x, kernel_shape, auto_pad, pads, strides, None)
        y = F.avg_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=False, **geometry)
        if not count_include_pad:
            return y
        axes = zip(x.dims[2:], y.dims[2:], kernel_shape, geometry["stride"], geometry["padding"], strict=True)
        padding = [
            (before, max((windows - 1) * stride + taps - before - size, after))
            for size, windows, taps, stride, (before, after) in axes
        ]
        return F.avg_pool(x, kernel_shape, geometry["stride"], padding)

    return _through_floats(pool, *operands)
