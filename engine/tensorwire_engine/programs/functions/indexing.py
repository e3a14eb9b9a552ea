"""Functions that pick elements by their indices."""

from __future__ import annotations

import operator
from typing import Any

from ...core.dtypes import INTEGERS, DType
from ...core.errors import InvalidArguments, brief
from ...primitives import Embedding, Gather, Iota, Scatter
from ...primitives.kinds.gather import INDICES
from .elementwise import add, divide, equal, floor_divide, greater, greater_equal, less_equal, maximum, minimum, where
from .operand import X, apply, axis_of, full_like, rank_of
from .shapes import broadcast_to, convert, reshape, sliced, transpose, unsqueeze, wrapped


def index(x: X, key: Any) -> X:
    """`x[key]`, for whole numbers, slices, None, one ellipsis and up to four tensors of indices, as in PyTorch."""
    entries = _spelled_out(x, key if isinstance(key, tuple) else (key,))
    own = [entry for entry in entries if entry is not None]
    x = sliced(x, [_as_slice(entry, size) for entry, size in zip(own, x.desc.dims, strict=True)])
    sizes, dims, picked = iter(x.desc.dims), list[int](), {}
    for entry in entries:
        size = 1 if entry is None else next(sizes)
        if hasattr(entry, "desc"):
            picked[len(dims)] = entry
        if not isinstance(entry, int):
            dims.append(size)
    x = reshape(x, dims)
    if not picked:
        return x
    if len(picked) > len(INDICES):
        raise InvalidArguments(f"an index has at most {len(INDICES)} tensors, got {len(picked)}")
    axis = min(picked)
    if max(picked) - axis >= len(picked):  # tensors that are no neighbours put their dims first
        x, axis = transpose(x, [*picked, *(place for place in range(len(dims)) if place not in picked)]), 0
    return apply(Gather(axis=axis), src=x, **dict(zip(INDICES, picked.values(), strict=False)))


def _spelled_out(x: X, key: tuple[Any, ...]) -> list[Any]:
    """With an entry for every axis, and no ellipsis."""
    entries = list(map(_entry, key))
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    missing = rank_of(x) - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(ellipses) > 1:
        raise InvalidArguments(f"the index {brief(key)} has too many entries for dims {list(x.desc.dims)}")
    place = ellipses[0] if ellipses else len(entries)
    return [*entries[:place], *[slice(None)] * missing, *entries[place + 1 :]]


def _entry(entry: Any) -> Any:
    if isinstance(entry, bool) or (hasattr(entry, "desc") and entry.desc.dtype is DType.BOOL):
        raise InvalidArguments("a mask cannot be an index, since the dims would depend on its values: use where")
    if entry is None or entry is ... or hasattr(entry, "desc"):
        return entry
    try:
        if isinstance(entry, slice):
            return slice(*(n if n is None else operator.index(n) for n in (entry.start, entry.stop, entry.step)))
        return operator.index(entry)
    except TypeError:
        rule = "an index needs whole numbers, slices of them, None, ... or tensors of indices"
        raise InvalidArguments(f"{rule}; got {brief(entry)}") from None


def _as_slice(entry: Any, size: int) -> slice:
    if not isinstance(entry, int):
        return entry if isinstance(entry, slice) else slice(None)
    if not -size <= entry < size:
        raise InvalidArguments(f"index {entry} is outside an axis of size {size}")
    return slice(entry, entry + 1 or None)


def gather(x: X, indices: X, axis: int = 0, *, wrap_negative: bool = True) -> X:
    """Whole slices along `axis`, as NumPy's `take`: `gather(images, batch)` is `images[batch]`."""
    return apply(Gather(axis=axis, wrap_negative=wrap_negative), src=x, indices=indices)


def take_along_axis(x: X, indices: X, axis: int = -1, *, wrap_negative: bool = True) -> X:
    """An element for each index, as `torch.gather`."""
    return apply(Gather(algorithm="elements", axis=axis, wrap_negative=wrap_negative), src=x, indices=indices)


def scatter(x: X, indices: X, updates: X, axis: int = 0, *, combine: Any = "overwrite") -> X:
    """A copy of `x` with `updates` where `gather` would pick. `combine` is as for the kind `scatter`."""
    dims, axis = x.desc.dims, axis_of(x, axis)
    updates = broadcast_to(convert(updates, x.desc.dtype), dims[:axis] + indices.desc.dims + dims[axis + 1 :])
    return scattered(Scatter(axis=axis, combine=combine), x, updates, indices=indices)


def put_along_axis(x: X, indices: X, updates: X, axis: int = -1, *, combine: Any = "overwrite") -> X:
    """A copy of `x` with `updates` where `take_along_axis` would pick."""
    descriptor = Scatter(algorithm="elements", axis=axis, combine=combine)
    return scattered(descriptor, x, broadcast_to(convert(updates, x.desc.dtype), indices.desc.dims), indices=indices)


def scattered(descriptor: Scatter, x: X, updates: X, **indices: X) -> X:
    """Runs a `scatter` op. Sums and products of integers wrap around, where the op alone would saturate."""
    dtype = DType.S64 if descriptor.combine in ("add", "mul") and x.desc.dtype in INTEGERS else x.desc.dtype
    return wrapped(apply(descriptor, src=convert(x, dtype), updates=convert(updates, dtype), **indices), x.desc.dtype)


def scatter_mean(descriptor: Scatter, x: X, updates: X, **indices: X) -> X:
    """Like `scattered` with `add`, but divides each sum by the number of its terms. Integers round down."""
    adding = descriptor.model_copy(update={"combine": "add"})
    dims = [list(x.desc.dims), list(updates.desc.dims)]
    if descriptor.algorithm == "slices":  # all the elements of a slice have one count
        axis, after = axis_of(x, descriptor.axis), rank_of(x) - axis_of(x, descriptor.axis) - len(indices)
        dims = [[1] * axis + own[axis : len(own) - after] + [1] * after for own in dims]
    ones, more = (full_like(x, 1, own, DType.S64) for own in dims)
    totals, counts = scattered(adding, x, updates, **indices), scattered(adding, ones, more, **indices)
    return convert((divide if x.desc.dtype.is_floating else floor_divide)(totals, counts), x.desc.dtype)


def searchsorted(bounds: X, values: X, *, right: bool = False) -> X:
    """For each value, how many of the ascending `bounds` are smaller or, with `right`, no larger. NaN is largest.

    `bounds` is one vector for all values, or has a row along its last axis for each row of `values`.
    """
    if not rank_of(bounds) or (rank_of(bounds) > 1 and bounds.desc.dims[:-1] != values.desc.dims[:-1]):
        rule = "needs a vector of bounds, or a row of them for each row of values"
        raise InvalidArguments(f"{rule}; got dims {list(bounds.desc.dims)} and {list(values.desc.dims)}")
    size, pick = bounds.desc.dims[-1], gather if rank_of(bounds) == 1 else take_along_axis
    low, high = (full_like(values, end, dtype=DType.S64) for end in (0, size))
    for _ in range(size.bit_length()):
        middle = minimum(floor_divide(add(low, high), 2), size - 1)
        is_beyond = (greater if right else greater_equal)(pick(bounds, middle), values)
        low, high = where(is_beyond, low, minimum(add(middle, 1), high)), where(is_beyond, maximum(middle, low), high)
    return low


def counting(beside: X, dims: list[int], start: int = 0, step: int = 1) -> X:
    """An s64 tensor that counts along its first axis."""
    return beside._run(Iota(start=start, step=step, dst={"dims": dims}), {})["dst"]


def embedding(indices: X, weight: X, *, padding_index: int | None = None) -> X:
    """The rows of `weight`. That of `padding_index` gets no gradient."""
    return apply(Embedding(padding_index=padding_index), weights=weight, indices=indices)


def one_hot(indices: X, classes: int) -> X:
    """As `bool`, along a new last axis. An index that is no class gives a row of zeros."""
    return equal(unsqueeze(indices, -1), counting(indices, [classes]))


def tril(x: X, diagonal: int = 0) -> X:
    """With zeros above this diagonal of the last two axes."""
    return where(less_equal(*_columns_and_rows(x, diagonal)), x, False)


def triu(x: X, diagonal: int = 0) -> X:
    return where(greater_equal(*_columns_and_rows(x, diagonal)), x, False)


def _columns_and_rows(x: X, diagonal: int) -> tuple[X, X]:
    rows, columns = x.desc.dims[axis_of(x, -2) :]
    return counting(x, [columns]), counting(x, [rows, 1], diagonal)
