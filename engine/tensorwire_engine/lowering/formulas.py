"""Every eltwise and binary formula, with its derivative. They serve primitives, post-ops and all engines.

But for the power in `pow`, no step overflows where the result does not. At an infinite input each gives its limit.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..compiler.expression import (
    Expr,
    Operand,
    Type,
    apply,
    constant,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    parameter,
    power,
    ratio,
    rint,
    select,
    sin,
    sqrt,
    tanh,
)
from ..core.dtypes import INTEGERS, DType
from ..primitives.contract.algorithms import USE_DST, eltwise_parameters
from . import special_functions as special

Formula = Callable[[Expr, Expr, Expr], Expr]
"""Of x (or y), α and β."""

_LARGEST = float(np.finfo(np.float32).max)
_GELU_C, _GELU_K = math.sqrt(2 / math.pi), 0.044715


class _Function(NamedTuple):
    value: Formula
    slope: Formula | None
    slope_from_value: Formula | None = None


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def wrapped(x: Expr, dtype: DType) -> Expr:
    """The number of this dtype that has the low bits of the whole number `x`."""
    if dtype not in INTEGERS:
        return x
    bounds = np.iinfo(dtype.numpy)
    return apply("and", x - bounds.min, bounds.max - bounds.min) + bounds.min


def leaky(x: Expr, slope: Expr) -> Expr:
    return select(x > 0, x, slope * x)


def _gated(x: Expr, gate: Expr) -> Expr:
    """x · gate, for a gate that closes faster than x grows: 0, not ∞ · 0."""
    return select(gate.equals(0), 0, x) * gate


def _times(factor: Expr, x: Expr) -> Expr:
    """factor · x for a parameter, so that a factor of 0 gives 0 at ±∞, and NaN only for NaN."""
    return factor * (clamp(x, -_LARGEST, _LARGEST) if factor.data == 0 else x)


def _logistic(x: Expr) -> Expr:
    return ratio(1, 1 + exp(-x))


def _logistic_slope(x: Expr) -> Expr:
    """σ(x)(1 − σ(x)), without the cancellation in 1 − σ(x)."""
    small = exp(-abs(x))
    above_one = 1 + small
    return ratio(small, above_one * above_one)


def _softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _soft_relu(x: Expr, alpha: Expr, _: Expr) -> Expr:
    scaled = alpha * x
    return select(scaled > 0, x, 0) + log1p(exp(-abs(scaled))) / alpha


def _swish_slope(scaled: Expr) -> Expr:
    return _logistic(scaled) + _gated(scaled, _logistic_slope(scaled))


def _mish_slope(x: Expr, *_: Expr) -> Expr:
    soft = _softplus(x)
    return tanh(soft) + _gated(x, 4 * _logistic(x) * _logistic_slope(2 * soft))


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _erf_slope(x: Expr, *_: Expr) -> Expr:
    return exp(-(x * x)) * (2 / math.sqrt(math.pi))


def _gelu_tanh_argument(x: Expr) -> Expr:
    """Twice that of the tanh: (1 + tanh u) / 2 = σ(2u)."""
    return x * (2 * _GELU_C + 2 * _GELU_C * _GELU_K * (x * x))


def _gelu_tanh_slope(x: Expr, *_: Expr) -> Expr:
    argument = _gelu_tanh_argument(x)
    return _logistic(argument) + _gated(x * (2 * _GELU_C + 6 * _GELU_C * _GELU_K * (x * x)), _logistic_slope(argument))


def _hardswish_slope(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    scaled = _times(alpha, x)
    u = scaled + beta
    return select(u <= 0, 0, select(u >= 1, 1, 2 * scaled + beta))


def _raised(x: Expr, exponent: float) -> Expr:
    if exponent == 2:
        return x * x
    return x if exponent == 1 else power(x, parameter(exponent))


def _pow_slope(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return _times(parameter(alpha.data * beta.data), _raised(x, beta.data - 1)) if beta.data else constant(0)


def _between(x: Expr, low: Operand, high: Operand) -> Expr:
    return ((x > low) & (x < high)).to(Type.REAL)


def _step(x: Expr, alpha: Expr, _: Expr) -> Expr:
    return select(x > 0, 1, alpha)


_ELTWISE = {
    "relu": _Function(lambda x, a, _: leaky(x, a) if a.data else maximum(x, 0), _step, _step),
    "elu": _Function(
        lambda x, a, _: select(x > 0, x, a * expm1(x)),
        lambda x, a, _: select(x > 0, 1, a * exp(x)),
        lambda y, a, _: select(y > 0, 1, y + a),
    ),
    "tanh": _Function(lambda x, *_: tanh(x), lambda x, *_: 4 * _logistic_slope(2 * x), lambda y, *_: (1 - y) * (1 + y)),
    "logistic": _Function(lambda x, *_: _logistic(x), lambda x, *_: _logistic_slope(x), lambda y, *_: y * (1 - y)),
    "square": _Function(lambda x, *_: x * x, lambda x, *_: 2 * x),
    "abs": _Function(lambda x, *_: abs(x), lambda x, *_: (x > 0).to(Type.REAL) - (x < 0).to(Type.REAL)),
    "sqrt": _Function(lambda x, *_: sqrt(x), lambda x, *_: 0.5 / sqrt(x), lambda y, *_: 0.5 / y),
    "exp": _Function(lambda x, *_: exp(x), lambda x, *_: exp(x), lambda y, *_: y),
    "log": _Function(lambda x, *_: log(x), lambda x, *_: 1 / x),
    "expm1": _Function(lambda x, *_: expm1(x), lambda x, *_: exp(x)),
    "log1p": _Function(lambda x, *_: log1p(x), lambda x, *_: 1 / (1 + x)),
    "linear": _Function(lambda x, a, b: _times(a, x) + b, lambda _, a, b: a),
    "pow": _Function(lambda x, a, b: _times(a, _raised(x, b.data)), _pow_slope),
    "soft_relu": _Function(_soft_relu, lambda x, a, _: _logistic(a * x)),
    "swish": _Function(lambda x, a, _: _gated(x, _logistic(_times(a, x))), lambda x, a, _: _swish_slope(_times(a, x))),
    "mish": _Function(lambda x, *_: _gated(x, tanh(_softplus(x))), _mish_slope),
    "gelu_erf": _Function(
        lambda x, *_: _gated(x, _normal_cdf(x)),
        lambda x, *_: _normal_cdf(x) + _gated(x, exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))),
    ),
    "gelu_tanh": _Function(lambda x, *_: _gated(x, _logistic(_gelu_tanh_argument(x))), _gelu_tanh_slope),
    "hardsigmoid": _Function(
        lambda x, a, b: clamp(_times(a, x) + b, 0, 1), lambda x, a, b: a * _between(_times(a, x) + b, 0, 1)
    ),
    "hardswish": _Function(lambda x, a, b: _gated(x, clamp(_times(a, x) + b, 0, 1)), _hardswish_slope),
    "clip": _Function(clamp, lambda x, a, b: ((x > a) & (x <= b)).to(Type.REAL)),
    "clip_v2": _Function(clamp, _between, _between),
    "round": _Function(lambda x, *_: rint(x), None),
    "floor": _Function(lambda x, *_: floor(x), lambda *_: constant(0)),
    "sin": _Function(lambda x, *_: sin(x), lambda x, *_: cos(x)),
    "cos": _Function(lambda x, *_: cos(x), lambda x, *_: -sin(x)),
    "asin": _Function(lambda x, *_: special.atan2(x, special.other_leg(x)), lambda x, *_: 1 / special.other_leg(x)),
    "acos": _Function(lambda x, *_: special.atan2(special.other_leg(x), x), lambda x, *_: -1 / special.other_leg(x)),
    "atan": _Function(lambda x, *_: special.atan2(x, constant(1)), lambda x, *_: 1 / (1 + x * x)),
    "asinh": _Function(lambda x, *_: special.asinh(x), lambda x, *_: 1 / special.hypotenuse(x)),
    "acosh": _Function(lambda x, *_: special.acosh(x), lambda x, *_: 1 / sqrt(abs(x) - 1) / sqrt(abs(x) + 1)),
    "atanh": _Function(lambda x, *_: special.atanh(x), lambda x, *_: 1 / ((1 - x) * (1 + x))),
    "erf": _Function(lambda x, *_: erf(x), _erf_slope),
    "erfc": _Function(lambda x, *_: erfc(x), lambda x, *_: -_erf_slope(x)),
    "lgamma": _Function(lambda x, *_: special.lgamma(x), lambda x, *_: special.digamma(x)),
    "digamma": _Function(lambda x, *_: special.digamma(x), lambda x, *_: special.trigamma(x)),
    "neg": _Function(lambda x, *_: -x, lambda *_: constant(-1)),
    "not": _Function(lambda x, *_: x.equals(0).to(x.type), None),
}

_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_div": partial(apply, "floor_div"),
    "remainder": partial(apply, "remainder"),
    "pow": power,
    "atan2": special.atan2,
    "max": maximum,
    "min": minimum,
    "ge": operator.ge,
    "gt": operator.gt,
    "le": operator.le,
    "lt": operator.lt,
    "eq": Expr.equals,
    "ne": lambda left, right: ~left.equals(right),
    "and": lambda left, right: left.to(Type.TRUTH) & right.to(Type.TRUTH),
    "or": lambda left, right: left.to(Type.TRUTH) | right.to(Type.TRUTH),
    "xor": lambda left, right: ~left.equals(0).equals(right.equals(0)),
    "bit_and": operator.and_,
    "bit_or": lambda left, right: left + right - (left & right),
    "bit_xor": lambda left, right: left + right - 2 * (left & right),
}


def eltwise(algorithm: str, x: Expr, alpha: float | None, beta: float | None) -> Expr:
    function = _ELTWISE[algorithm.removesuffix(USE_DST)]
    return function.value(x, *map(parameter, eltwise_parameters(algorithm, alpha, beta)))


def eltwise_slope(algorithm: str, known: Expr, alpha: float | None, beta: float | None) -> Expr:
    """`known` is the result for an algorithm whose backward reads `dst`, else the input."""
    function = _ELTWISE[algorithm.removesuffix(USE_DST)]
    slope = function.slope_from_value if algorithm.endswith(USE_DST) else function.slope
    assert slope, "the contract refuses a backward that has no formula"
    return slope(known, *map(parameter, eltwise_parameters(algorithm, alpha, beta)))


def binary(algorithm: str, left: Expr, right: Expr, condition: Expr | None = None) -> Expr:
    return select(condition, left, right) if condition else _BINARY[algorithm](left, right).to(left.type)
