"""The types that vector lanes hold between loops, and the conversions from and to a tensor's dtype."""

from __future__ import annotations

from enum import Enum

import numpy as np

from ....core.dtypes import DType
from . import floats
from .code import F32, F64, I8, I16, I32, I64, LANES, Scalar, Value, size_of


class Lane(Enum):
    REAL = "f32"
    DOUBLE = "f64"
    WHOLE = "s64"
    TRUTH = "32 equal bits"
    BITS = "an element of up to 32 bits, as it is stored"
    LONG_BITS = "likewise, of up to 64"

    __hash__ = object.__hash__  # Enum's own hash is slow Python, and lanes are part of every cache key

    @property
    def scalar(self) -> Scalar:
        return _SCALARS[self]

    @property
    def size(self) -> int:
        return 8 if self in (Lane.DOUBLE, Lane.WHOLE, Lane.LONG_BITS) else 4

    @property
    def is_raw(self) -> bool:
        return self in (Lane.BITS, Lane.LONG_BITS)

    def read(self, address: Value, lanes: int = LANES) -> Value:
        value = address.load(self.scalar, lanes)
        return value < 0 if self is Lane.TRUTH else value

    def write(self, address: Value, value: Value) -> None:
        address.store(value.to(self.scalar))

    def is_stored_as(self, dtype: DType) -> bool:
        """Whether a tensor of `dtype` holds this lane type as it is, with no conversion."""
        return dtype.itemsize == self.size if self.is_raw else dtype.value == self.value


_SCALARS = {Lane.REAL: F32, Lane.DOUBLE: F64, Lane.WHOLE: I64, Lane.TRUTH: I32, Lane.BITS: I32, Lane.LONG_BITS: I64}


def element_bits(dtype: DType) -> Scalar:
    """The integer type of the same width, in which loops move elements of `dtype`."""
    return {1: I8, 2: I16, 4: I32, 8: I64}[dtype.itemsize]


def widened(bits: Value, dtype: DType, lane: Lane) -> Value:
    """Converts the bits of `dtype` elements to a lane type."""
    if lane.is_raw:
        return bits.to(lane.scalar, signed=False)
    if lane is Lane.TRUTH:
        return ~bits.equals(0)
    if dtype.is_floating:
        number = floats.decoded(bits, dtype)
    elif dtype is DType.BOOL:
        number = (~bits.equals(0)).to(I32, signed=False)
    else:
        number = bits.to(I32, signed=False) if dtype is DType.U8 else bits
    return number.to(lane.scalar)


def narrowed(value: Value, lane: Lane, dtype: DType) -> Value:
    """Converts a value to the bits of a `dtype` element, rounding as `core.dtypes.convert` does."""
    bits = element_bits(dtype)
    if lane.is_raw:
        return value.to(bits)
    if dtype.is_floating:
        return floats.encoded(value.to(F32, signed=not value.is_truth), dtype).to(bits)
    if lane is Lane.TRUTH or dtype is DType.BOOL:
        return (~value.equals(0)).to(bits, signed=False)
    limits = np.iinfo(dtype.numpy)
    if lane is Lane.WHOLE:
        return value.at_least(limits.min).at_most(limits.max).to(bits)
    rounded = value.is_nan().select(0, value.through("rint").at_least(limits.min))
    return (rounded >= limits.max).select(limits.max, rounded.to(I64 if size_of(bits) == 8 else I32)).to(bits)
