"""Elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorwire_engine.core.dtypes import INTEGERS, DType, accumulator
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.programs import functions as F

from .._dtypes import stored_as
from .._values import Value
from .table import DEVICE_RULES, rule, rules


def scaled(x: Any, factor: Any) -> Any:
    """Either may be a number."""
    if isinstance(x, F.Scalar) and isinstance(factor, F.Scalar):
        return x if factor == 1 else x * factor
    return x if factor == 1 else F.multiply(x, factor)


def _on_bits(of_masks: Callable[..., Value], of_integers: Callable[..., Value]) -> Callable[..., Value]:
    return _promoting(lambda a, b: (of_masks if F.result_type(a, b) is DType.BOOL else of_integers)(a, b))


def _promoting(function: Callable[..., Value]) -> Callable[..., Value]:
    """PyTorch first casts both operands to their common dtype. So beside a uint8 tensor, −1 compares as 255."""

    def promoted(a: Any, b: Any) -> Value:
        dtype = F.result_type(a, b)
        return function(*(_as_operand(own, dtype) for own in (a, b)))

    return promoted


def _as_operand(x: Any, dtype: DType) -> Any:
    if isinstance(x, Value):
        return x if x.dtype.is_floating and x.dims else F.wrapped(x, dtype)
    return int(np.int64(x).astype(dtype.numpy)) if dtype in INTEGERS else x


def in_common_dtype(*operands: Any) -> list[Any]:
    """Casts the integer tensors among any number of operands, as `_promoting` does. An operand may be None."""
    dtype = F.result_type(*(own for own in operands if own is not None))
    return [F.wrapped(own, dtype) if isinstance(own, Value) and not own.dtype.is_floating else own for own in operands]


def _with_alpha(function: Callable[..., Value]) -> Callable[..., Value]:
    """For `a + alpha * b`, whose product must neither round nor wrap in the dtype of `b`.

    The product may overflow where the sum does not, so a factor that may exceed 1 is applied to halves.
    """

    def combined(a: Any, b: Any, alpha: float | Value) -> Value:
        if alpha == 1 or not isinstance(b, Value):
            return function(a, scaled(b, alpha))
        if not (dtype := F.result_type(a, b)).is_floating:
            return function(a, scaled(F.convert(b, dtype), alpha))
        b = F.convert(b, accumulator(dtype))
        if not isinstance(alpha, Value) and abs(alpha) <= 1:
            return function(a, scaled(b, alpha))
        a = F.convert(a, b.dtype) if isinstance(a, Value) else a
        return F.multiply(function(scaled(a, 0.5), scaled(b, scaled(alpha, 0.5))), 2)

    return combined


_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh bitwise_not ceil cos cosh erf erfc exp expm1 floor
gelu hardsigmoid hardswish leaky_relu lgamma log log1p logical_and logical_not logical_or logical_xor mish prelu relu
round rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc"""

rules({name: getattr(F, name) for name in _SAME_NAME.split()})
rules(
    {
        "add.Tensor add.Scalar": _with_alpha(F.add),
        "sub.Tensor sub.Scalar": _with_alpha(F.subtract),
        "mul.Tensor mul.Scalar": F.multiply,
        "div.Tensor div.Scalar": F.divide,
        "floor_divide": _promoting(F.floor_divide),
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _promoting(F.remainder),
        "fmod.Tensor fmod.Scalar": _promoting(F.fmod),
        "maximum": _promoting(F.maximum),
        "minimum": _promoting(F.minimum),
        "pow.Tensor_Tensor pow.Scalar": F.power,
        "eq.Tensor eq.Scalar": _promoting(F.equal),
        "ne.Tensor ne.Scalar": _promoting(F.not_equal),
        "lt.Tensor lt.Scalar": _promoting(F.less),
        "le.Tensor le.Scalar": _promoting(F.less_equal),
        "gt.Tensor gt.Scalar": _promoting(F.greater),
        "ge.Tensor ge.Scalar": _promoting(F.greater_equal),
        "bitwise_and.Tensor bitwise_and.Scalar": _on_bits(F.logical_and, F.bitwise_and),
        "bitwise_or.Tensor bitwise_or.Scalar": _on_bits(F.logical_or, F.bitwise_or),
        "bitwise_xor.Tensor bitwise_xor.Scalar": _on_bits(F.logical_xor, F.bitwise_xor),
        "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar": _promoting(
            F.shift_left
        ),
        "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar": _promoting(
            F.shift_right
        ),
        "where.self": lambda mask, a, b: F.where(mask, *in_common_dtype(a, b)),
        "neg": F.negative,
    }
)
rules(
    {
        "reciprocal": lambda x: F.divide(1, x),
        "log2": lambda x: F.logarithm(x, 2.0),
        "log10": lambda x: F.logarithm(x, 10.0),
        "exp2": lambda x: F.power(2.0, x),
        "signbit": lambda x: F.logical_or(F.less(x, 0), F.less(F.divide(1, x), 0)),
        "isnan": lambda x: F.not_equal(x, x),
        "isinf": lambda x: F.equal(F.abs(F.as_floating(x)), math.inf),
        "log_sigmoid_forward": lambda x: (F.eltwise("soft_relu", x, -1.0), None),
    }
)


# The gradients that the server would derive for these are not PyTorch's at ties and poles, so an export lacks them.
rules(
    {
        "digamma": F.digamma,
        "fmax": _promoting(lambda a, b: F.where(F.logical_or(F.greater_equal(a, b), F.not_equal(b, b)), a, b)),
        "fmin": _promoting(lambda a, b: F.where(F.logical_or(F.less_equal(a, b), F.not_equal(b, b)), a, b)),
    },
    DEVICE_RULES,
)


@rule("_to_copy")
def cast(x: Value, dtype: torch.dtype | None, *_: object) -> Value:
    if dtype is torch.uint8 and x.dtype.is_floating:  # PyTorch goes through int64
        x = F.cast_wrapping(x, DType.S64)
    return x if dtype is None else F.cast_wrapping(x, stored_as(dtype))


@rule("div.Tensor_mode div.Scalar_mode")
def _divide(a: Value, b: Any, rounding: str | None) -> Value:
    return _promoting(F.floor_divide if rounding == "floor" else F.trunc_divide)(a, b) if rounding else F.divide(a, b)


@rule("pow.Tensor_Scalar")
def _power(x: Value, exponent: float) -> Value:
    """PyTorch takes square roots for ±0.5, which differ from C's `pow` at −∞ and −0."""
    if x.dtype in INTEGERS and isinstance(exponent, int) and exponent > np.iinfo(x.dtype.numpy).max:
        raise InvalidArguments(f"the exponent {exponent} does not fit {x.dtype}")
    return F.sqrt(x) if exponent == 0.5 else F.rsqrt(x) if exponent == -0.5 else F.power(x, exponent)


@rule("clamp")
def _clamp(x: Value, low: float | None, high: float | None) -> Value:
    if any(bound is not None and math.isnan(bound) for bound in (low, high)):
        return F.multiply(x, math.nan)
    return _clamp_passing_ties(x, low, high) if _passes_ties(by_tensor=False) else F.clip(x, low, high)


@rule("clamp.Tensor")
def _clamp_by_tensors(x: Value, low: Value | None, high: Value | None) -> Value:
    x, low, high = in_common_dtype(x, low, high)
    if not (low and high):
        return (_clamp_passing_ties if _passes_ties(by_tensor=True) else F.clip)(x, low, high)
    are_equal = F.equal(low, high)  # each PyTorch version has a gradient of its own for this case
    if _passes_ties(by_tensor=True):
        return _clamp_passing_ties(x, F.where(are_equal, F.detach(low), low), high)
    return F.where(are_equal, _clamp_passing_ties(x, low, high), F.clip(x, low, high))


def _clamp_passing_ties(x: Value, low: Any, high: Any) -> Value:
    """An element that lies on a bound gets the whole gradient. A bound of NaN gives NaN."""
    for bound, is_beyond in ((low, F.less), (high, F.greater)):
        if isinstance(bound, Value):
            x = F.where(F.logical_or(is_beyond(x, bound), F.not_equal(bound, bound)), bound, x)
        elif bound is not None:
            x = F.where(is_beyond(x, bound), bound, x)
    return x


@cache
def _passes_ties(by_tensor: bool) -> bool:
    """Whether the installed PyTorch gives an element on a bound its whole gradient. 2.11 does, and 2.16 does not."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=x.detach()) if by_tensor else x.clamp(min=0), x)[0] == 1)


@rule("hardtanh")
def _hardtanh(x: Value, low: float, high: float) -> Value:
    return F.clip(x, low, high) if x.dtype.is_floating else F.clip(x, int(low), int(high))


@rule("elu")
def _elu(x: Value, alpha: float, scale: float, rate: float) -> Any:
    if rate == scale == 1:
        return F.elu(x, alpha)
    x = F.widened(x)
    if rate > 0:
        return scaled(F.elu(scaled(x, rate), alpha * rate), scale / rate)
    is_positive = F.greater(x, 0)
    return scaled(F.where(is_positive, x, scaled(F.expm1(scaled(F.where(is_positive, 0, x), rate)), alpha)), scale)


@rule("celu")
def _celu(x: Value, alpha: float) -> Any:
    return _elu(x, alpha, 1, 1 / alpha)


@rule("xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self")
def _xlogy(x: Any, y: Any, logarithm: Callable[[Value], Value] = F.log, pole: int = 0) -> Value:
    """0 where `x` is 0. There the gradient of `x` is still the logarithm, if that is finite."""
    dtype, beside = accumulator(F.result_type(x, y)), x if isinstance(x, Value) else y
    x, y = (F.convert(own, dtype) if isinstance(own, Value) else F.full_like(beside, own, (), dtype) for own in (x, y))
    is_unbounded = F.logical_or(F.less_equal(y, pole), F.equal(y, math.inf))
    return F.multiply(x, logarithm(F.where(F.logical_and(F.equal(x, 0), is_unbounded), pole + 1, y)))


@rule("special_xlog1py special_xlog1py.other_scalar special_xlog1py.self_scalar")
def _xlog1py(x: Any, y: Any) -> Value:
    return _xlogy(x, y, F.log1p, -1)


@rule("special_entr")
def _entropy(x: Value) -> Value:
    x = F.widened(x)
    is_zero = F.equal(x, 0)
    away = F.where(is_zero, 1, x)
    terms = F.add(F.multiply(F.negative(away), F.log(away)), steep_zero(x, is_zero))
    return F.where(F.less(x, 0), -math.inf, terms)


def steep_zero(x: Value, mask: Value) -> Value:
    """Zeros, whose gradient with respect to `x` is infinite where `mask` is set and 0 elsewhere."""
    return F.sqrt(F.where(mask, F.subtract(x, F.detach(x)), 0))


@rule("sinc")
def _sinc(x: Value) -> Value:
    angle = F.multiply(F.widened(x), math.pi)
    is_small = F.less(F.abs(angle), 1e-3 if x.dtype is DType.F64 else 0.1)  # the quotient's gradient would cancel
    square, away = F.square(F.where(is_small, angle, 0)), F.where(is_small, 1, angle)
    series = F.add(F.multiply(F.add(F.multiply(square, 1 / 120), -1 / 6), square), 1)
    return F.where(is_small, series, F.divide(F.sin(away), away))


@rule("hypot", DEVICE_RULES)
def _hypot(a: Value, b: Value) -> Value:
    """Scaled by the longer side, so that no square overflows."""
    a, b = (F.convert(own, accumulator(F.result_type(a, b))) for own in (a, b))
    longer = F.detach(F.maximum(F.abs(a), F.abs(b)))
    unit = F.where(F.greater(longer, 0), longer, 1)
    length = F.multiply(F.sqrt(F.add(F.square(F.divide(a, unit)), F.square(F.divide(b, unit)))), unit)
    return F.where(F.logical_or(F.equal(F.abs(a), math.inf), F.equal(F.abs(b), math.inf)), math.inf, length)


@rule("erfinv")
def _erfinv(y: Value) -> Value:
    """Winitzki's approximation, refined by Newton's method. The last step alone carries the gradient."""
    y = F.widened(y)
    is_inside = F.less(F.abs(y), 1)
    sign = F.where(F.less(y, 0), -1, 1)
    size = F.where(is_inside, F.multiply(y, sign), 0)
    fixed = F.detach(size)
    logarithm = F.add(F.log1p(fixed), F.log1p(F.negative(fixed)))
    middle = F.add(F.multiply(logarithm, 0.5), 2 / (math.pi * 0.147))
    x = F.sqrt(F.abs(F.subtract(F.sqrt(F.subtract(F.square(middle), F.divide(logarithm, 0.147))), middle)))
    for target in (fixed, fixed, fixed, size):
        error = F.where(F.less(fixed, 0.5), F.subtract(F.erf(x), target), F.subtract(F.subtract(1, target), F.erfc(x)))
        x = F.subtract(x, F.multiply(error, F.multiply(F.exp(F.square(x)), math.sqrt(math.pi) / 2)))
    beyond = F.add(
        F.where(F.equal(F.abs(y), 1), math.inf, math.nan), steep_zero(F.multiply(y, sign), F.equal(F.abs(y), 1))
    )
    undefined = F.multiply(y, F.where(F.greater(F.abs(y), 1), math.nan, 0))  # beyond ±1, the gradient is NaN too
    return F.add(F.multiply(F.where(is_inside, x, beyond), sign), undefined)


@rule("softplus")
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    smooth = F.eltwise("soft_relu", x, beta)
    is_linear_anyway = threshold >= (40 if x.dtype is DType.F64 else 20)
    return smooth if is_linear_anyway else F.where(F.greater(scaled(x, beta), threshold), x, smooth)
