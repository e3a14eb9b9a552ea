"""Turns what users hold into NumPy arrays, and says how each is stored."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from tensorwire_engine.core.conversion import check_fits
from tensorwire_engine.core.dtypes import FLOAT8S, Array, DType, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, brief
from tensorwire_engine.core.layout import MAX_RANK
from tensorwire_engine.core.memory import MemoryDesc

from .trees import is_list_of_numbers

_LARGEST_S64 = 2**63 - 1
_EXACT_IN_FLOAT64 = 2**53
_STORED_AS_IT_IS = {dtype.numpy for dtype in DType if dtype is not DType.F64}
_UNKNOWN_TO_DLPACK = {f"torch.{dtype.numpy.name}": dtype.numpy for dtype in (DType.BF16, *FLOAT8S)}


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__") or is_list_of_numbers(value)


def as_array(values: Any, dtype: DType | None = None) -> Array:
    """Shares memory with `values` where it can. Refuses what storing it as `dtype` would change unasked."""
    if type(values) is np.ndarray and values.dtype in _STORED_AS_IT_IS and values.ndim <= MAX_RANK:
        return values
    _refuse_masks(values)
    try:
        array = _foreign_array(values)
    except TensorwireError:  # from reading a tensor of ours
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        fault = "is ragged: its rows differ in length" if "inhomogeneous" in str(error) else f"is no array: {error}"
        raise InvalidArguments(f"this {type(values).__name__} {fault}") from None
    if array.ndim > MAX_RANK:
        raise InvalidArguments(f"the array has rank {array.ndim}, but a tensor has at most {MAX_RANK}")
    if isinstance(values, list | tuple | int):
        array = _with_large_integers(values, array, dtype)
    if array.dtype in _STORED_AS_IT_IS:
        return array
    nearest_dtype(array.dtype)
    if array.dtype.name == "uint64" and dtype in (None, DType.S64) and array.max(initial=0) > _LARGEST_S64:
        raise _beyond_s64(int(array.max()))
    return array


@lru_cache(1024)
def default_desc(shape: tuple[int, ...], dtype: np.dtype[Any]) -> MemoryDesc:
    """How an array is stored when its owner names no dtype and no layout."""
    return MemoryDesc(shape, nearest_dtype(dtype))


def as_argument(values: Any, desc: MemoryDesc) -> Array:
    """A scalar fills the argument. Nobody asked for rounding here, so whole numbers must arrive as they are."""
    array = as_array(values, desc.dtype)
    if array.ndim and array.shape != desc.dims:
        raise InvalidArguments(f"needs an array of shape {list(desc.dims)}, got {list(array.shape)}")
    check_fits(array, desc.dtype)
    return array if array.shape == desc.dims else np.broadcast_to(array, desc.dims)


def _foreign_array(values: Any) -> Array:
    torch = sys.modules.get("torch")  # whoever holds such a tensor has imported it
    if torch and isinstance(values, torch.Tensor):
        if type(values) is not torch.Tensor or values.requires_grad or not values.is_cpu or values.is_neg():
            values = values.detach().cpu().resolve_conj().resolve_neg()
        if narrow := _UNKNOWN_TO_DLPACK.get(str(values.dtype)):
            return np.from_dlpack(values.view(torch.int16 if narrow.itemsize == 2 else torch.int8)).view(narrow)
        return np.from_dlpack(values)
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        return np.from_dlpack(values)
    return np.asarray(values)


def _refuse_masks(values: object) -> None:
    if masked := sys.modules.get("numpy.ma"):
        rows = values if isinstance(values, list | tuple) else [values]
        if any(issubclass(kind, masked.MaskedArray) for kind in set(map(type, rows))):
            raise InvalidArguments("a masked array would lose its mask: choose the hidden values with .filled()")


def _with_large_integers(values: object, array: Array, dtype: DType | None) -> Array:
    """NumPy turns Python integers that share no 64-bit type into floats or objects."""
    if array.dtype != object and (array.dtype != np.float64 or not (abs(array) >= _EXACT_IN_FLOAT64).any()):
        return array
    numbers = np.asarray(values, object).ravel().tolist()
    integers = [int(number) for number in numbers if isinstance(number, int | np.integer)]
    if not integers or not all(isinstance(number, int | float | np.integer | np.floating) for number in numbers):
        return array
    largest = max(integers, key=abs)
    if dtype.is_floating if dtype else len(integers) < len(numbers):
        if abs(largest) > sys.float_info.max:
            raise InvalidArguments(f"{brief(largest)} is too large for any dtype")
        return array.astype(np.float64)
    if any(not -_LARGEST_S64 - 1 <= integer <= _LARGEST_S64 for integer in integers):
        raise _beyond_s64(largest)
    if len(integers) == len(numbers):
        return np.array(integers, np.int64).reshape(array.shape)
    if abs(largest) > _EXACT_IN_FLOAT64:
        raise InvalidArguments(f"{largest} would lose digits in a list that also holds floats")
    return array


def _beyond_s64(value: int) -> InvalidArguments:
    return InvalidArguments(f"{brief(value)} does not fit s64, the widest integer dtype; as f32 it would be rounded")
