"""Element types, and the rule by which computed values are rounded into them."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import InvalidArguments, brief

Array = NDArray[Any]


class DType(StrEnum):
    """A tensor's element type. NumPy's names, such as `float32`, are accepted too."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    F64 = "f64"
    F8_E4M3 = "f8_e4m3"
    F8_E5M2 = "f8_e5m2"
    S64 = "s64"
    S32 = "s32"
    S8 = "s8"
    U8 = "u8"
    BOOL = "bool"

    @classmethod
    def _missing_(cls, value: object) -> DType:
        name = np.dtype(value).name if isinstance(value, np.dtype | type) else value
        if isinstance(name, str) and name in _BY_NUMPY_NAME:
            return _BY_NUMPY_NAME[name]
        raise InvalidArguments(f"unknown dtype {brief(name)}; there are {', '.join(cls)}")

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY[self]

    @property
    def itemsize(self) -> int:
        return _NUMPY[self].itemsize

    @property
    def is_floating(self) -> bool:
        return self not in WHOLE_NUMBERS


FLOATS = (DType.F32, DType.BF16, DType.F16, DType.F64)
FLOAT8S = (DType.F8_E4M3, DType.F8_E5M2)
INT8S = (DType.S8, DType.U8)
INTEGERS = (*INT8S, DType.S32)
WHOLE_NUMBERS = (*INTEGERS, DType.S64, DType.BOOL)
ALL_DTYPES = tuple(DType)

_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.F32: np.dtype(np.float32),
    DType.F64: np.dtype(np.float64),
    DType.F16: np.dtype(np.float16),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.F8_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.F8_E5M2: np.dtype(ml_dtypes.float8_e5m2),
    DType.S64: np.dtype(np.int64),
    DType.S32: np.dtype(np.int32),
    DType.S8: np.dtype(np.int8),
    DType.U8: np.dtype(np.uint8),
    DType.BOOL: np.dtype(np.bool_),
}
_BY_NUMPY_NAME = {numpy.name: dtype for dtype, numpy in _NUMPY.items()}
_NEAREST = {"float64": DType.F32, "int16": DType.S32, "uint16": DType.S32, "uint32": DType.S64, "uint64": DType.S64}


def accumulator(*dtypes: DType) -> DType:
    """The dtype in which tensors of these dtypes are computed, and in which their statistics are kept."""
    return DType.F64 if DType.F64 in dtypes else DType.F32


def nearest_dtype(source: np.dtype[Any]) -> DType:
    """The dtype in which an array is stored if the user names none."""
    if dtype := _NEAREST.get(source.name) or _BY_NUMPY_NAME.get(source.name):
        return dtype
    hint = "; .npy files cannot hold bf16 or f8: save them as float32, or as safetensors" if source.kind == "V" else ""
    raise InvalidArguments(f"an array of {brief(str(source))} does not hold real numbers of a known type{hint}")


def convert(values: Array, dtype: DType) -> Array:
    """Rounds to nearest, ties to even. Integers saturate and take NaN as 0; `bool` is "not 0"."""
    target = dtype.numpy
    if values.dtype == target:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.is_floating:
            return values.astype(accumulator(dtype).numpy, copy=False).astype(target, copy=False)
        if dtype is DType.BOOL:
            return np.asarray(values != 0)
        if values.dtype.kind == "b":
            return values.astype(target)
        bounds = np.iinfo(target)
        if values.dtype.kind in "iu":
            own = np.iinfo(values.dtype)
            return np.asarray(np.clip(values, max(bounds.min, own.min), min(bounds.max, own.max))).astype(target)
        rounded = np.rint(values.astype(np.result_type(values.dtype, np.float32), copy=False))
        # The largest s32 and s64 are not exact floats, so clipping to them would still overflow in the cast.
        whole = np.nan_to_num(np.maximum(rounded, bounds.min)).astype(target)
        return np.asarray(np.where(rounded >= bounds.max, target.type(bounds.max), whole))
