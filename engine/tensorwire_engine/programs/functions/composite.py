"""Elementwise functions that no single op computes. Those with several floating steps round only once."""

from __future__ import annotations

import math

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from . import elementwise as each
from .operand import Scalar, X, floating, full_like, operand_among, result_type
from .shapes import convert, detach, widened, wrapped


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
        return each.trunc(detach(each.divide(a, b)))  # or the gradient of 0 would be divided by a b of 0
    return each.add(each.floor_divide(a, b), _is_inexact_and_negative(a, b, each.remainder(a, b)))


def _is_inexact_and_negative(a: X, b: X | Scalar, rest: X) -> X:
    """Where rounding a / b down differs from rounding it towards 0."""
    signs_differ = each.logical_xor(each.less(a, 0), b < 0 if isinstance(b, Scalar) else each.less(b, 0))
    return each.logical_and(rest, signs_differ)


def bitwise_not(x: X) -> X:
    return each.logical_not(x) if x.desc.dtype is DType.BOOL else each.bitwise_xor(x, -1)


def shift_left(a: X | Scalar, count: X | Scalar) -> X:
    """Bits that leave the dtype are lost. A negative count gives 0, as in PyTorch."""
    dtype = _shifted_dtype(a, count)
    factor = (0 if not 0 <= count < 64 else _signed(1 << int(count))) if isinstance(count, Scalar) else _two_to(count)
    return wrapped(each.multiply(_as_s64(a, count), factor), dtype)


def shift_right(a: X | Scalar, count: X | Scalar) -> X:
    """Copies of the sign bit come in from the left. A negative count shifts every bit out, as in PyTorch."""
    dtype, wide = _shifted_dtype(a, count), _as_s64(a, count)
    signs = each.where(each.less(wide, 0), -1, 0)
    if isinstance(count, Scalar):
        return wrapped(each.floor_divide(wide, 1 << int(count)) if 0 <= count < 63 else signs, dtype)
    divisor = _two_to(count)  # not positive where every bit is shifted out
    return wrapped(
        each.where(each.greater(divisor, 0), each.floor_divide(wide, each.maximum(divisor, 1)), signs), dtype
    )


def _shifted_dtype(a: X | Scalar, count: X | Scalar) -> DType:
    dtype = result_type(a, count)
    if dtype.is_floating or dtype is DType.BOOL:
        raise InvalidArguments(f"a shift needs integers, got {dtype}")
    return dtype


def _as_s64(a: X | Scalar, other: X | Scalar) -> X:
    return full_like(operand_among(other), a, (), DType.S64) if isinstance(a, Scalar) else convert(a, DType.S64)


def _two_to(count: X) -> X:
    """In s64, where it wraps around to 0 from a count of 64 on. A negative count gives 0 too."""
    return each.power(2, convert(count, DType.S64))


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number
