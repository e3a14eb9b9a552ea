"""Arithmetic, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, Literal

import numpy as np

from ...core.dtypes import FLOAT8S, INT8S, DType
from ...core.errors import Unimplemented
from ...programs import functions as F
from ..structure import ELEMENT_TYPES
from ..values import Value
from .registry import operator

_LARGEST = {DType.F8_E4M3: 448.0, DType.F8_E5M2: 57344.0}
_BITS_OF_AN_EXPONENT = 6  # with more, any power but those of 0 and ±1 overflows


def in_f32(function: Callable[..., Value]) -> Callable[..., Value]:
    """For a formula of several steps, whose result is to be rounded once."""

    @wraps(function)
    def widened(x: Value, *args: Any, **attributes: Any) -> Value:
        return _cast(function(F.convert(x, DType.F32), *args, **attributes), x.dtype)

    return widened


def _of_one(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x)


def _of_two(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: function(a, b)


def _of_many(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *xs: reduce(function, xs)


def _wrapping(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """8-bit arithmetic wraps round, where ours would saturate."""
    return lambda a, b: _cast(function(F.convert(a, DType.S32), b), a.dtype) if a.dtype in INT8S else function(a, b)


for _name, _unary in {
    "Abs": F.abs, "Ceil": F.ceil, "Cos": F.cos, "Erf": F.erf, "Exp": F.exp, "Floor": F.floor, "HardSwish": F.hardswish,
    "Log": F.log, "Mish": F.mish, "Neg": F.negative, "Not": F.logical_not, "Relu": F.relu, "Round": F.round,
    "Sigmoid": F.sigmoid, "Sin": F.sin, "Softplus": F.softplus, "Sqrt": F.sqrt, "Tanh": F.tanh,
    "Expm1": F.expm1, "Log1p": F.log1p,
    "Identity": lambda x: x,
    "IsNaN": lambda x: F.not_equal(x, x),
    "Reciprocal": lambda x: F.divide(1.0, x),
    "Sign": lambda x: F.where(F.equal(x, x), F.sign(x), x),
    "Softsign": in_f32(lambda x: F.divide(x, F.add(F.abs(x), 1))),
    "Tan": in_f32(lambda x: F.divide(F.sin(x), F.cos(x))),
}.items():  # fmt: skip
    operator(_name)(_of_one(_unary))

for _name, _binary in {
    "Add": _wrapping(F.add), "Sub": _wrapping(F.subtract), "Mul": _wrapping(F.multiply), "Equal": F.equal,
    "Greater": F.greater, "GreaterOrEqual": F.greater_equal, "Less": F.less, "LessOrEqual": F.less_equal,
    "And": F.logical_and, "Or": F.logical_or, "Xor": F.logical_xor,
}.items():  # fmt: skip
    operator(_name)(_of_two(_binary))

for _name, _binary in {"Max": F.maximum, "Min": F.minimum, "Sum": F.add}.items():
    operator(_name)(_of_many(_binary))


@operator("Mean")
@in_f32
def _mean(*xs: Value) -> Value:
    return F.divide(reduce(F.add, xs), len(xs))


@operator("Where")
def _where(condition: Value, x: Value, y: Value) -> Value:
    return F.where(condition, x, y)


@operator("Div")
def divide(a: Value, b: Value) -> Value:
    if a.dtype.is_floating:
        return F.divide(a, b)
    is_too_low = F.logical_and(F.remainder(a, b), F.logical_xor(F.less(a, 0), F.less(b, 0)))  # it rounds towards 0
    return F.add(F.floor_divide(a, b), is_too_low)


@operator("Mod")
def _mod(a: Value, b: Value, *, fmod: int) -> Value:
    if not fmod:
        return F.remainder(a, b)
    wide = a.dtype if a.dtype.is_floating else DType.S64
    size = F.remainder(F.abs(F.convert(a, wide)), F.abs(F.convert(b, wide)))
    return F.convert(F.where(F.less(a, 0), F.negative(size), size), a.dtype)


@operator("Pow")
def _pow(x: Value, y: Value) -> Value:
    if x.dtype.is_floating:
        power = F.power(x, y if y.number is None else y.number)
    elif y.dtype.is_floating and (y.number is None or y.number % 1):
        raise Unimplemented("a whole number's power needs a whole exponent")
    else:
        power = _whole_power(F.convert(x, DType.S64), F.convert(y, DType.S64))
    return F.with_rank(F.convert(power, x.dtype), len(y.dims))


def _whole_power(x: Value, y: Value) -> Value:
    """By squaring, which is exact. A negative exponent gives the whole part of the fraction."""
    power, square = F.full_like(x, 1), x
    for bit in range(_BITS_OF_AN_EXPONENT):
        power = F.multiply(power, F.where(F.remainder(F.floor_divide(y, 2**bit), 2), square, 1))
        square = F.square(square)
    is_zero = F.where(F.less(y, 0), F.not_equal(F.abs(x), 1), F.logical_and(F.equal(x, 0), y))
    return F.where(is_zero, 0, power)


@operator("Cosh")
@in_f32
def _cosh(x: Value) -> Value:
    root = F.exp(F.multiply(F.abs(x), 0.5))  # e^x itself overflows sooner than half of it
    return F.add(F.multiply(F.multiply(root, 0.5), root), F.divide(0.5, F.square(root)))


@operator("Sinh")
@in_f32
def _sinh(x: Value) -> Value:
    return F.multiply(F.tanh(x), _cosh(x))


@operator("IsInf")
def _is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    x = F.convert(x, DType.F32)
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return F.logical_or(F.equal(x, low), F.equal(x, high))


@operator("Clip")
def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return F.clip(x, *(bound if bound is None or bound.number is None else bound.number for bound in (low, high)))


@operator("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float) -> Value:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def _prelu(x: Value, slope: Value) -> Value:
    return F.where(F.less(x, 0), F.multiply(x, slope), x)


@operator("Elu")
def _elu(x: Value, *, alpha: float) -> Value:
    return F.elu(x, alpha)


@operator("Selu")
@in_f32
def _selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return F.multiply(F.elu(x, alpha), gamma)


@operator("Celu")
@in_f32
def _celu(x: Value, *, alpha: float) -> Value:
    return F.where(F.greater(x, 0), x, F.multiply(F.expm1(F.divide(x, alpha)), alpha))


@operator("ThresholdedRelu")
def _thresholded_relu(x: Value, *, alpha: float) -> Value:
    return F.where(F.greater(x, alpha), x, 0)


@operator("Shrink")
@in_f32
def _shrink(x: Value, *, bias: float, lambd: float) -> Value:
    return F.where(F.less(x, -lambd), F.add(x, bias), F.where(F.greater(x, lambd), F.subtract(x, bias), 0))


@operator("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return F.eltwise("hardsigmoid", x, alpha, beta)


@operator("Swish")
def _swish(x: Value, *, alpha: float) -> Value:
    return F.eltwise("swish", x, alpha)


@operator("Gelu")
def _gelu(x: Value, *, approximate: Literal["none", "tanh"]) -> Value:
    return F.gelu(x, approximate)


@operator("Dropout", results=2)
def _dropout(x: Value, ratio: float | None = None, training: bool | None = None, *, seed: int = 0) -> list[Value]:
    if training and ratio != 0:
        raise Unimplemented("it is in training mode: export the model for inference")
    return [x, F.full_like(x, True, dtype=DType.BOOL)]


@operator("Cast")
def _cast_to(x: Value, *, to: int, saturate: int = 1) -> Value:
    if x.dtype is ELEMENT_TYPES[to] is DType.F32 and x.known is None:  # under `compute_dtype`, x may be narrower
        y = F.cast(x, DType.F32)
        y.origin, y.cast_of = x.origin, x.uncast
        return y
    return _cast(x, ELEMENT_TYPES[to], saturate)


@operator("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1) -> Value:
    return _cast(x, like.dtype, saturate)


def _cast(x: Value, dtype: DType, saturate: int = 1) -> Value:
    if x.dtype is dtype:
        return x
    if dtype in FLOAT8S:
        return to_float8(x, dtype, saturate)
    if x.dtype.is_floating or dtype.is_floating or DType.BOOL in (x.dtype, dtype) or dtype.itemsize > x.dtype.itemsize:
        return F.cast(F.convert(x, DType.F32) if x.dtype in FLOAT8S else x, dtype)
    lowest, count = int(np.iinfo(dtype.numpy).min), 256**dtype.itemsize  # the higher bits are dropped
    return F.convert(F.add(F.remainder(F.subtract(F.convert(x, DType.S64), lowest), count), lowest), dtype)


def to_float8(x: Value, dtype: DType, saturate: int) -> Value:
    x, largest = F.convert(x, DType.F32), _LARGEST[dtype]
    return F.convert(F.clip(x, -largest, largest) if saturate else x, dtype)
