"""Operators on each element, and random draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.programs import functions as F

from .._dtypes import stored_as
from .._values import Value
from .table import rule, rules

_RANDOM_BITS = 23


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor if isinstance(x, F.Scalar) else F.multiply(x, factor)


def _on_masks(function: Callable[..., Value]) -> Callable[..., Value]:
    def checked(*values: Value) -> Value:
        if F.result_type(*values) is not DType.BOOL:
            raise Unimplemented("of whole numbers: only masks are supported")
        return function(*values)

    return checked


_ALIKE = """abs ceil cos erf exp expm1 floor gelu hardsigmoid hardswish leaky_relu log log1p logical_and logical_not
logical_or logical_xor maximum minimum mish prelu relu round rsqrt sigmoid sign silu sin sqrt tanh trunc"""

rules({name: getattr(F, name) for name in _ALIKE.split()})
rules(
    {
        "add.Tensor add.Scalar": lambda a, b, alpha: F.add(a, scaled(b, alpha)),
        "sub.Tensor sub.Scalar": lambda a, b, alpha: F.subtract(a, scaled(b, alpha)),
        "mul.Tensor mul.Scalar": F.multiply,
        "div.Tensor div.Scalar": F.divide,
        "floor_divide": F.floor_divide,
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": F.remainder,
        "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": F.power,
        "eq.Tensor eq.Scalar": F.equal,
        "ne.Tensor ne.Scalar": F.not_equal,
        "lt.Tensor lt.Scalar": F.less,
        "le.Tensor le.Scalar": F.less_equal,
        "gt.Tensor gt.Scalar": F.greater,
        "ge.Tensor ge.Scalar": F.greater_equal,
        "bitwise_and.Tensor bitwise_and.Scalar": _on_masks(F.logical_and),
        "bitwise_or.Tensor bitwise_or.Scalar": _on_masks(F.logical_or),
        "bitwise_xor.Tensor bitwise_xor.Scalar": _on_masks(F.logical_xor),
        "bitwise_not": _on_masks(F.logical_not),
        "where.self": F.where,
        "neg": F.negative,
        "reciprocal": lambda x: F.divide(1, x),
        "log2": lambda x: F.divide(F.log(x), math.log(2)),
        "log10": lambda x: F.divide(F.log(x), math.log(10)),
        "exp2": lambda x: F.power(2.0, x),
        "tan": lambda x: F.divide(F.sin(x), F.cos(x)),
        "sinh": lambda x: F.divide(F.subtract(F.expm1(x), F.expm1(F.negative(x))), 2),
        "cosh": lambda x: F.divide(F.add(F.exp(x), F.exp(F.negative(x))), 2),
        "isnan": lambda x: F.not_equal(x, x),
        "isinf": lambda x: F.equal(F.abs(F.as_floating(x)), math.inf),
        "hardtanh": F.clip,
        "elu": lambda x, alpha, scale, rate: scaled(F.elu(scaled(x, rate), alpha * rate), scale / rate),
        "log_sigmoid_forward": lambda x: (F.eltwise("soft_relu", x, -1.0), None),
        "native_dropout": lambda x, p, train: (F.dropout(x, p, training=train is not False), None),
        "bernoulli.p": lambda x, p, _: _coins(x, x.dims, p),
        "bernoulli": lambda p, _: F.less(_uniform(p), p),
        "rand_like": lambda x, *_: _uniform(x),
        "uniform": lambda x, low, high, _: F.add(scaled(_uniform(x), high - low), low),
        "exponential": lambda x, rate, _: F.divide(F.log(_uniform(x)), -rate),
        "randn_like": lambda x, *_: _normal(x),
        "normal_functional": lambda x, mean, deviation, _: F.add(scaled(_normal(x), deviation), mean),
    }
)


@rule("_to_copy")
def _to(x: Value, dtype: torch.dtype | None, *_: object) -> Value:
    return x if dtype is None or stored_as(dtype) is x.dtype else F.cast(x, stored_as(dtype))


@rule("fmod.Tensor fmod.Scalar")
def _fmod(a: Value, b: Any) -> Value:
    rest = F.remainder(F.abs(a), abs(b) if isinstance(b, F.Scalar) else F.abs(b))
    return F.where(F.less(a, 0), F.negative(rest), rest)


@rule("div.Tensor_mode div.Scalar_mode")
def _divide(a: Value, b: Any, rounding: str | None) -> Value:
    if rounding != "trunc":
        return F.floor_divide(a, b) if rounding else F.divide(a, b)
    if F.result_type(a, b).is_floating:
        return F.trunc(F.divide(a, b))
    return F.floor_divide(F.subtract(a, _fmod(a, b)), b)


@rule("clamp clamp.Tensor")
def _clamp(x: Value, low: Any, high: Any) -> Value:
    """Unlike `clip`, it passes the gradient of an element that lies on a bound."""
    x = x if low is None else F.where(F.less(x, low), low, x)
    return x if high is None else F.where(F.greater(x, high), high, x)


@rule("softplus")
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    smooth = F.eltwise("soft_relu", x, beta)
    return smooth if threshold >= 20 else F.where(F.greater(scaled(x, beta), threshold), x, smooth)


def _coins(beside: Value, dims: tuple[int, ...], probability: float) -> Value:
    """Dropout is the server's one source of chance."""
    return F.not_equal(F.dropout(F.full_like(beside, 1, dims, DType.F32), 1 - probability), 0)


def _uniform(like: Value) -> Value:
    """Strictly between 0 and 1."""
    places = like.constant(0.5 ** np.arange(1, _RANDOM_BITS + 1))
    digits = F.multiply(_coins(like, (*like.dims, _RANDOM_BITS), 0.5), places)
    return F.add(F.sum(digits, -1), 0.5 ** (_RANDOM_BITS + 1))


def _normal(like: Value) -> Value:
    """By the Box-Muller transform."""
    radius = F.sqrt(F.multiply(F.log(_uniform(like)), -2))
    return F.multiply(radius, F.cos(F.multiply(_uniform(like), 2 * math.pi)))
