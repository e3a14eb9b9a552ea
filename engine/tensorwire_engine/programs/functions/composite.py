"""Elementwise functions that no single op computes. Those with several floating steps round only once."""

from __future__ import annotations

import math

from . import elementwise as each
from .operand import Scalar, X, floating, result_type
from .shapes import convert, detach, widened


def _rounded_like(x: X, result: X) -> X:
    return convert(result, floating(x.desc.dtype))


def rsqrt(x: X) -> X:
    return _rounded_like(x, each.power(each.sqrt(widened(x)), -1))


def tan(x: X) -> X:
    wide = widened(x)
    return _rounded_like(x, each.divide(each.sin(wide), each.cos(wide)))


def cosh(x: X) -> X:
    size = each.abs(widened(x))
    root = each.exp(each.multiply(size, 0.5))  # e^x overflows before e^x / 2 does
    rising, falling = each.multiply(each.multiply(root, 0.5), root), each.multiply(each.exp(each.negative(size)), 0.5)
    return _rounded_like(x, each.add(rising, falling))


def sinh(x: X) -> X:
    wide = widened(x)
    # Where tanh is ±1, its gradient of 0 must not meet an infinite one.
    ratio = each.where(each.greater(each.abs(wide), 20), each.sign(wide), each.tanh(wide))
    return _rounded_like(x, each.multiply(ratio, cosh(wide)))


def logarithm(x: X, base: float) -> X:
    """Exact at whole powers of the base, so that `floor(log2(8))` is 3."""
    wide = widened(x)
    result = each.divide(each.log(wide), math.log(base))
    fixed = detach(result)
    whole = each.round(fixed)
    is_power = each.logical_and(each.equal(each.power(base, whole), wide), each.less(each.abs(whole), math.inf))
    return _rounded_like(x, each.add(result, each.where(is_power, each.subtract(whole, fixed), 0)))


def fmod(a: X, b: X | Scalar) -> X:
    """The remainder that has the sign of `a`, as in C."""
    dtype = result_type(a, b)
    if not dtype.is_floating:
        rest = each.remainder(a, b)
        return each.subtract(rest, each.multiply(_is_inexact_and_negative(a, b, rest), b))
    a, signs = convert(a, dtype), _signs(a)
    divisor = abs(b) if isinstance(b, Scalar) else each.multiply(convert(b, dtype), _signs(b))
    return each.multiply(each.remainder(each.multiply(a, signs), divisor), signs)


def _signs(x: X) -> X:
    """±1, also for ±0. Multiplying by it gives the magnitude with a gradient at 0, where `abs` has none."""
    return each.where(each.logical_or(each.less(x, 0), each.less(each.divide(1, x), 0)), -1, 1)


def trunc_divide(a: X, b: X | Scalar) -> X:
    """The quotient, rounded towards 0."""
    if result_type(a, b).is_floating:
        return each.trunc(each.divide(a, b))
    return each.add(each.floor_divide(a, b), _is_inexact_and_negative(a, b, each.remainder(a, b)))


def _is_inexact_and_negative(a: X, b: X | Scalar, rest: X) -> X:
    """Where rounding a / b down differs from rounding it towards 0."""
    signs_differ = each.logical_xor(each.less(a, 0), b < 0 if isinstance(b, Scalar) else each.less(b, 0))
    return each.logical_and(rest, signs_differ)
