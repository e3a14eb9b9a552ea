"""Converts between an array and the `data` field of a JSON tensor."""

from __future__ import annotations

import json
import math
import sys
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np

from ..core.conversion import cannot_hold, misfits
from ..core.dtypes import Array, DType, convert
from ..core.errors import InvalidArguments, brief
from ..core.layout import MAX_RANK, Dims

# The parser returns these exact objects for the unquoted words, which distinguishes them from an overflowed 1e999.
_NON_FINITE = {word: json.loads(word) for word in ("NaN", "Infinity", "-Infinity")}
_S64 = np.iinfo(np.int64)
_EXACT_IN_F64 = 2**53
_BYTES_PER_VALUE = 12
_BYTES_PER_LIST = 3


def from_data(data: object, dims: Dims | None, dtype: DType) -> Array:
    """The array for nested lists, or for a flat list and its `dims`. Refuses a value that `dtype` cannot hold."""
    shape, leaves = _flatten(data)
    if dims is None:
        dims = shape
    elif len(shape) <= 1:
        if len(leaves) != math.prod(dims):
            raise InvalidArguments(f"dims {list(dims)} need {math.prod(dims)} values, got {len(leaves)}")
    elif shape != (dims[: dims.index(0) + 1] if 0 in dims else dims):
        raise InvalidArguments(f"its lists are nested as {list(shape)}, but dims are {list(dims)}")
    numbers = _numbers(leaves, shape, dtype)
    if (wrong := np.flatnonzero(misfits(numbers, dtype))).size:
        raise _refusal(wrong[0], shape, cannot_hold(dtype, leaves[wrong[0]]))
    return convert(numbers, dtype).reshape(dims)


def to_data(values: Array) -> Any:
    """Nested lists, in which each float has the fewest digits that read back as the same value of its dtype."""
    dtype = DType(values.dtype.name)
    if not dtype.is_floating:
        return values.tolist()
    with np.errstate(invalid="ignore"):
        numbers = _shortest(values.reshape(-1), dtype)
    if not np.isfinite(numbers).all():
        spelled = numbers.astype(object)
        for name, number in _NON_FINITE.items():
            spelled[np.isnan(numbers) if math.isnan(number) else numbers == number] = name
        numbers = spelled
    return numbers.reshape(values.shape).tolist()


def estimated_bytes(dims: Dims) -> int:
    """The size of `data` for these dims. Even an empty tensor's may be huge: [2^40, 0] is that many empty lists."""
    lists = sum(math.prod(dims[:axis]) for axis in range(len(dims)))
    return math.prod(dims) * _BYTES_PER_VALUE + lists * _BYTES_PER_LIST


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, of which `json.loads` would silently keep the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {brief(key)} more than once")
    return fields


def _flatten(data: object) -> tuple[Dims, list[Any]]:
    """The shape of nested lists, and their leaves in row-major order."""
    shape: Dims = ()
    level: list[Any] = [data]
    while list in (types := set(map(type, level))):
        if len(shape) == MAX_RANK:
            raise InvalidArguments(f"its lists are nested more than {MAX_RANK} deep")
        if len(types) > 1 or len(set(map(len, level))) > 1:
            odd = next(index for index, entry in enumerate(level) if _extent(entry) != _extent(level[0]))
            first, other = (f"{_place(index, shape)} is {_extent(level[index])}" for index in (0, odd))
            raise InvalidArguments(f"it is ragged: {first}, but {other}")
        shape += (len(level[0]),)
        level = list(chain.from_iterable(level))
    return shape, level


def _extent(entry: object) -> str:
    return f"a list of {len(entry)}" if isinstance(entry, list) else "no list"


def _place(index: int, shape: Dims) -> str:
    return "data" + "".join(f"[{position}]" for position in np.unravel_index(index, shape))


def _refusal(index: int, shape: Dims, reason: str) -> InvalidArguments:
    return InvalidArguments(f"{_place(index, shape)}: {reason}")


def _numbers(leaves: list[Any], shape: Dims, dtype: DType) -> Array:
    """The leaves as float64 for a float dtype, and otherwise as int64, so that no integer loses digits."""
    types = set(map(type, leaves))
    accepted = {int, float, bool} if dtype is DType.BOOL else {int, float}
    if not types <= accepted:
        for index, leaf in enumerate(leaves):
            if type(leaf) not in accepted and not (isinstance(leaf, str) and leaf in _NON_FINITE):
                rule = 'a number, "NaN", "Infinity" or "-Infinity" (true and false are for the dtype bool)'
                raise InvalidArguments(f"{_place(index, shape)} needs {rule}, got {brief(leaf)}")
        leaves = [_NON_FINITE[leaf] if isinstance(leaf, str) else leaf for leaf in leaves]
    return _floats(leaves, shape, dtype) if dtype.is_floating else _integers(leaves, shape, dtype, types)


def _floats(leaves: list[Any], shape: Dims, dtype: DType) -> Array:
    try:
        numbers = np.array(leaves, np.float64)
    except OverflowError:
        index = next(i for i, leaf in enumerate(leaves) if isinstance(leaf, int) and abs(leaf) > sys.float_info.max)
        raise _refusal(index, shape, cannot_hold(dtype, leaves[index])) from None
    for index in np.flatnonzero(np.isinf(numbers)).tolist():
        if leaves[index] is not _NON_FINITE["Infinity"] and leaves[index] is not _NON_FINITE["-Infinity"]:
            raise _refusal(index, shape, 'the number is too large for any dtype; infinity is written "Infinity"')
    return numbers


def _integers(leaves: list[Any], shape: Dims, dtype: DType, types: set[type]) -> Array:
    if not (types <= {int, bool} and _S64.min <= min(leaves, default=0) and max(leaves, default=0) <= _S64.max):
        for index, leaf in enumerate(leaves):
            if not _S64.min <= leaf <= _S64.max or leaf != int(leaf):
                raise _refusal(index, shape, cannot_hold(dtype, leaf))
            if isinstance(leaf, float) and abs(leaf) >= _EXACT_IN_F64:
                raise _refusal(index, shape, f"{leaf} may have lost digits: write it without a point or an exponent")
        leaves = list(map(int, leaves))
    return np.array(leaves, np.int64)


def _shortest(values: Array, dtype: DType) -> Array:
    """For each value, the float64 with the fewest digits that rounds to it."""
    exact = values.astype(np.float64)
    if values.dtype == np.float64:
        return exact
    if dtype is DType.F32:
        numbers = values.astype(str).astype(np.float64)
        return np.where(numbers.astype(np.float32) == values, numbers, exact)  # clients parse as f64 and then round
    distinct, positions = np.unique(exact, return_inverse=True)
    numbers = distinct
    for digits in range(5, 0, -1):
        rounded = np.char.mod(f"%.{digits}g", distinct).astype(np.float64)
        numbers = np.where(convert(rounded, dtype).astype(np.float64) == distinct, rounded, numbers)
    # Small integers print exactly: 2050 would also read back as the bf16 2048, but is no shorter. This keeps −0 too.
    return np.where((exact == np.rint(exact)) & (np.abs(exact) < 2**24), exact, numbers[positions])
