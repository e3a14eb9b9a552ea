"""Arithmetic, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, Literal

import ml_dtypes

from ...core.dtypes import FLOAT8S, DType
from ...core.errors import Unimplemented
from ...programs import functions as F
from ..structure import ELEMENT_TYPES
from ..values import Value
from .registry import operator


def largest(dtype: DType) -> float:
    """The largest finite number of a floating dtype."""
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def rounded_once(function: Callable[..., Value]) -> Callable[..., Value]:
    """Computes a formula of several steps in f32 or f64, and casts only its result to the input's dtype."""

    @wraps(function)
    def widened(x: Value, *args: Any, **attributes: Any) -> Value:
        return _cast(function(F.widened(x), *args, **attributes), x.dtype)

    return widened


def _of_one(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x)


def _of_two(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: function(a, b)


def _of_many(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *xs: reduce(function, xs)


for _name, _unary in {
    "Abs": F.abs, "Ceil": F.ceil, "Cos": F.cos, "Exp": F.exp, "Floor": F.floor, "HardSwish": F.hardswish,
    "Log": F.log, "Mish": F.mish, "Neg": F.negative, "Not": F.logical_not, "Relu": F.relu, "Round": F.round,
    "Sigmoid": F.sigmoid, "Sin": F.sin, "Softplus": F.softplus, "Sqrt": F.sqrt, "Tanh": F.tanh,
    "Expm1": F.expm1, "Log1p": F.log1p, "Cosh": F.cosh, "Sinh": F.sinh, "Tan": F.tan,
    "Acos": F.acos, "Acosh": F.acosh, "Asin": F.asin, "Asinh": F.asinh, "Atan": F.atan, "Atanh": F.atanh,
    "BitwiseNot": F.bitwise_not,
    "Erf": lambda x: _cast(F.erf(x), x.dtype),
    "Identity": lambda x: x,
    "IsNaN": lambda x: F.not_equal(x, x),
    "Reciprocal": lambda x: F.divide(1.0, x),
    "Sign": lambda x: F.where(F.equal(x, x), F.sign(x), x),
    "Softsign": rounded_once(lambda x: F.divide(x, F.add(F.abs(x), 1))),
}.items():  # fmt: skip
    operator(_name)(_of_one(_unary))

for _name, _binary in {
    "Add": F.add, "Sub": F.subtract, "Mul": F.multiply, "Equal": F.equal,
    "Greater": F.greater, "GreaterOrEqual": F.greater_equal, "Less": F.less, "LessOrEqual": F.less_equal,
    "And": F.logical_and, "Or": F.logical_or, "Xor": F.logical_xor,
    "BitwiseAnd": F.bitwise_and, "BitwiseOr": F.bitwise_or, "BitwiseXor": F.bitwise_xor,
}.items():  # fmt: skip
    operator(_name)(_of_two(_binary))

for _name, _binary in {"Max": F.maximum, "Min": F.minimum, "Sum": F.add}.items():
    operator(_name)(_of_many(_binary))


@operator("Mean")
@rounded_once
def _mean(*xs: Value) -> Value:
    return F.divide(reduce(F.add, xs), len(xs))


@operator("Where")
def _where(condition: Value, x: Value, y: Value) -> Value:
    return F.where(condition, x, y)


@operator("Div")
def _div(a: Value, b: Value) -> Value:
    return F.divide(a, b) if a.dtype.is_floating else F.trunc_divide(a, b)


@operator("Mod")
def _mod(a: Value, b: Value, *, fmod: int) -> Value:
    return F.fmod(a, b) if fmod else F.remainder(a, b)


@operator("BitShift")
def _bit_shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return F.shift_left(x, count) if direction == "LEFT" else F.shift_right(x, count)


@operator("Pow")
def _pow(x: Value, y: Value) -> Value:
    if x.dtype.is_floating:
        power = F.power(x, y if y.number is None else y.number)
    elif y.dtype.is_floating and (y.number is None or y.number % 1):
        power = F.power(F.convert(x, DType.F64), F.convert(y, DType.F64))
    else:
        power = F.power(F.convert(x, DType.S64), F.convert(y, DType.S64))
    return F.with_rank(_cast(power, x.dtype), len(y.dims))


@operator("IsInf")
def _is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    x = F.widened(x)
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return F.logical_or(F.equal(x, low), F.equal(x, high))


@operator("Clip")
def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """A bound that is left out is the dtype's largest finite number, so an infinity is clipped too."""
    defaults = (-largest(x.dtype), largest(x.dtype)) if x.dtype.is_floating else (None, None)
    pairs = zip((low, high), defaults, strict=True)
    return F.clip(x, *(default if not own else own if own.number is None else own.number for own, default in pairs))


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
@rounded_once
def _selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return F.multiply(F.elu(x, alpha), gamma)


@operator("Celu")
@rounded_once
def _celu(x: Value, *, alpha: float) -> Value:
    return F.where(F.greater(x, 0), x, F.multiply(F.expm1(F.divide(x, alpha)), alpha))


@operator("ThresholdedRelu")
def _thresholded_relu(x: Value, *, alpha: float) -> Value:
    return F.where(F.greater(x, alpha), x, 0)


@operator("Shrink")
@rounded_once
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
    return to_float8(x, dtype, saturate) if dtype in FLOAT8S else F.cast_wrapping(x, dtype)


def to_float8(x: Value, dtype: DType, saturate: int) -> Value:
    x = F.convert(x, DType.F32)
    return F.convert(F.clip(x, -largest(dtype), largest(dtype)) if saturate else x, dtype)
