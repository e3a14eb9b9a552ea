"""Converts between f32 and the bits of narrower floats. Rounds to nearest, ties to even."""

from __future__ import annotations

from typing import NamedTuple

from ....core.dtypes import DType
from .code import F16, F32, I16, I32, Value

_FRACTION_BITS, _BIAS = 23, 127
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


class _Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    overflow: int
    """The encoding of an overflow: infinity, or NaN in a format that has no infinity."""
    nan: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign_bit(self) -> int:
        return self.exponent_bits + self.fraction_bits

    @property
    def least(self) -> float:
        """The smallest positive subnormal."""
        return 2.0 ** (1 - self.bias - self.fraction_bits)


_FORMATS = {
    DType.F16: _Format(5, 10, 0x7C00, 0x7E00),
    DType.F8_E5M2: _Format(5, 2, 0x7C, 0x7E),
    DType.F8_E4M3: _Format(4, 3, 0x7F, 0x7F),
}


def decoded(bits: Value, dtype: DType) -> Value:
    """Converts the bits of `dtype` floats to f32."""
    if dtype is DType.F32 or _is_native(bits, dtype):
        return bits.reinterpreted(F32 if dtype is DType.F32 else F16).to(F32)
    bits = bits.to(I32, signed=False)
    if dtype is DType.BF16:
        return (bits << 16).reinterpreted(F32)
    format = _FORMATS[dtype]
    size = bits & (1 << format.sign_bit) - 1
    normal = (size << _FRACTION_BITS - format.fraction_bits) + (_BIAS - format.bias << _FRACTION_BITS)
    finite = (size < 1 << format.fraction_bits).select((size.to(F32) * format.least).reinterpreted(I32), normal)
    special = _NAN if format.overflow == format.nan else size.equals(format.overflow).select(size.like(_INFINITY), _NAN)
    return ((size < format.overflow).select(finite, special) | bits >> format.sign_bit << 31).reinterpreted(F32)


def encoded(value: Value, dtype: DType) -> Value:
    """Rounds an f32 to `dtype`, and returns its encoding in the low bits of an integer."""
    if _is_native(value, dtype):
        return value.to(F16).reinterpreted(I16)
    bits = value.reinterpreted(I32)
    if dtype is DType.F32:
        return bits
    if dtype is DType.BF16:
        # One shuffle does the work of a shift and a narrowing.
        bits = rounded_to_bf16(value).reinterpreted(I32)
        return bits.repacked(I16).shuffled(range(1, 2 * bits.lanes, 2)) if bits.lanes > 1 else bits >> 16
    format = _FORMATS[dtype]
    size, dropped = abs(value), _FRACTION_BITS - format.fraction_bits
    normal = _add_rounding_bias(size.reinterpreted(I32) - (_BIAS - format.bias << _FRACTION_BITS), dropped) >> dropped
    # Adding this leaves the subnormal encoding in the lowest bits.
    rounder = value.like(format.least * 2**_FRACTION_BITS)
    subnormal = (size + rounder).reinterpreted(I32) - rounder.reinterpreted(I32)
    finite = (size < 2.0 ** (1 - format.bias)).select(subnormal, normal.at_most(format.overflow))
    return value.is_nan().select(format.nan, finite) | bits >> 31 << format.sign_bit


def rounded_to_bf16(value: Value) -> Value:
    """The nearest bf16, as an f32. AVX-512's own conversion is no faster, and takes subnormal numbers as 0."""
    bits = value.is_nan().select(_NAN, _add_rounding_bias(value.reinterpreted(I32), 16))
    return (bits & -(1 << 16)).reinterpreted(F32)


def _add_rounding_bias(bits: Value, dropped: int) -> Value:
    """Adds the rounding bias, so that dropping the low `dropped` bits rounds to nearest, ties to even."""
    return bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)


def _is_native(value: Value, dtype: DType) -> bool:
    return dtype is DType.F16 and (value.code.processor.has("f16c") or value.code.processor.has("neon"))
