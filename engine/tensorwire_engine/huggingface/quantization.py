"""Quantizes a matrix on the device, into the arguments of `quantized_matmul`."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Literal

from ..core.dtypes import DType
from ..core.errors import Unimplemented
from ..core.memory import MemoryDesc
from ..primitives.contract.operation import Operation, resolve
from ..programs import functions as F
from ..programs.builder import Builder, Symbol

Bits = Literal[4, 8]

_GROUP = 32
_SMALLEST_SCALE, _SMALLEST_F16 = 1e-30, 2.0**-24  # for a group of zeros


@lru_cache(64)
def quantizer(matrix: MemoryDesc, bits: Bits) -> Operation:
    """A program with the input `matrix`. Each value is rounded to the nearest level."""
    builder = Builder()
    values = F.widened(builder.input("matrix", matrix))
    return resolve(builder.program(_to_int8(values) if bits == 8 else _to_int4(values, matrix.dtype)))


def _to_int8(matrix: Symbol) -> dict[str, Symbol]:
    """Symmetric, with a scale for each row."""
    scales = F.maximum(F.divide(F.max(F.abs(matrix), 1, keepdims=True), 127), _SMALLEST_SCALE)
    return {"weights": F.convert(F.divide(matrix, scales), DType.S8), "weight_scales": scales}


def _to_int4(matrix: Symbol, dtype: DType) -> dict[str, Symbol]:
    """The 16 levels of each group span its values and 0. Tensor cores need the scales in an f16 model's own dtype."""
    rows, columns = matrix.desc.dims
    if columns % 2:
        raise Unimplemented(f"int4 needs layers with an even number of inputs, got {columns}")
    groups = F.reshape(matrix, [rows, -1, math.gcd(columns, _GROUP)])
    low, high = F.minimum(F.min(groups, 2, keepdims=True), 0), F.maximum(F.max(groups, 2, keepdims=True), 0)
    smallest, dtype = (_SMALLEST_F16, dtype) if dtype is DType.F16 else (_SMALLEST_SCALE, DType.BF16)
    scales = F.convert(F.maximum(F.divide(F.subtract(high, low), 15), smallest), dtype)
    zero_points = F.minimum(F.round(F.divide(F.negative(low), scales)), 15)
    first, second = F.split(F.clip(F.add(F.round(F.divide(groups, scales)), zero_points), 0, 15), 2, axis=2)
    return {
        "weights": F.flatten(F.convert(F.add(first, F.multiply(second, 16)), DType.U8), 1),
        "weight_scales": F.flatten(scales, 1),
        "weight_zero_points": F.flatten(F.convert(zero_points, DType.U8), 1),
    }
