"""The rule for values that users send: storing them may round to a float dtype, and may change nothing else.

`dtypes.convert` is the arithmetic rule, which saturates. Applied to input, it would turn a label of 0.6 into 1.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from .dtypes import Array, DType, convert
from .errors import InvalidArguments, brief

_CHUNK_ELEMENTS = 2**16


def convert_input(values: Array, dtype: DType) -> Array:
    """Converts `values` to `dtype`, and refuses any that it cannot hold."""
    check_fits(values, dtype)
    return convert(values, dtype)


def check_fits(values: Array, dtype: DType) -> None:
    """Refuses a value that `dtype` cannot hold. Reads a large array in chunks, without copying it.

    An integer dtype holds the whole numbers in its range, and `bool` holds 0 and 1. A float dtype holds whatever it
    can round without overflow; `f8_e4m3` has no infinity.
    """
    if _always_fits(values.dtype, dtype):
        return
    chunks = np.nditer(values, ("external_loop", "buffered", "zerosize_ok"), buffersize=_CHUNK_ELEMENTS)
    for chunk in map(np.asarray, chunks):
        if (wrong := misfits(chunk, dtype)).any():
            raise InvalidArguments(cannot_hold(dtype, chunk[wrong][0].item()))


def misfits(values: Array, dtype: DType) -> Array:
    """A mask of the values that `dtype` cannot hold."""
    with np.errstate(invalid="ignore"):  # a signalling NaN
        if dtype.is_floating:
            stored = convert(values, dtype)
            if (is_finite := np.isfinite(stored)).all():
                return ~is_finite
            return np.asarray(~is_finite & ~np.isnan(values) & (np.isfinite(values) | np.isnan(stored)))
        low, high = _whole_range(dtype)
        if values.dtype.kind in "iu":
            return np.asarray((values < low) | (values > high))
        wide = values.astype(np.float64, copy=False)
        return np.asarray((wide != np.rint(wide)) | (wide < low) | (wide >= high + 1))  # 2^63 - 1 is not a float


def cannot_hold(dtype: DType, value: object) -> str:
    """The reason for a refusal, with the range of `dtype`."""
    if dtype.is_floating:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        holds = f"its largest finite value is {largest:.6g}"
    elif dtype is DType.BOOL:
        holds = "it holds true and false, or 1 and 0"
    else:
        holds = "it holds the whole numbers from {} to {}".format(*_whole_range(dtype))
    return f"{dtype} cannot hold {brief(value)}: {holds}"


def _whole_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


@cache
def _always_fits(source: np.dtype[Any], dtype: DType) -> bool:
    """Whether `dtype` holds every value of the type `source`, so that no value needs to be read."""
    if source.name in (dtype.numpy.name, "bool"):
        return True
    if source.kind in "iu":
        return not misfits(np.array([np.iinfo(source).min, np.iinfo(source).max], source), dtype).any()
    return dtype.is_floating and dtype.itemsize >= max(4, source.itemsize)
