"""Functions that pick elements by their indices."""

from __future__ import annotations

import operator
from typing import Any

from ...core.dtypes import INTEGERS, DType
from ...core.errors import InvalidArguments, brief
from ...primitives import Embedding, Gather, Iota, Scatter
from ...primitives.kinds.gather import INDICES
from .elementwise import equal, greater_equal, less_equal, where
from .operand import X, apply, axis_of, rank_of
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
    """A copy of `x` with `updates` where `gather` would pick. `combine` is `overwrite` or `add`."""
    dims, axis = x.desc.dims, axis_of(x, axis)
    updates = broadcast_to(convert(updates, x.desc.dtype), dims[:axis] + indices.desc.dims + dims[axis + 1 :])
    return scattered(Scatter(axis=axis, combine=combine), x, updates, indices=indices)


def put_along_axis(x: X, indices: X, updates: X, axis: int = -1, *, combine: Any = "overwrite") -> X:
    """A copy of `x` with `updates` where `take_along_axis` would pick."""
    descriptor = Scatter(algorithm="elements", axis=axis, combine=combine)
    return scattered(descriptor, x, broadcast_to(convert(updates, x.desc.dtype), indices.desc.dims), indices=indices)


def scattered(descriptor: Scatter, x: X, updates: X, **indices: X) -> X:
    """Runs a `scatter` op. Sums of integers wrap around, where the op alone would saturate."""
    dtype = DType.S64 if descriptor.combine == "add" and x.desc.dtype in INTEGERS else x.desc.dtype
    return wrapped(apply(descriptor, src=convert(x, dtype), updates=convert(updates, dtype), **indices), x.desc.dtype)


def embedding(indices: X, weight: X, *, padding_index: int | None = None) -> X:
    """The rows of `weight`. That of `padding_index` gets no gradient."""
    return apply(Embedding(padding_index=padding_index), weights=weight, indices=indices)


def one_hot(indices: X, classes: int) -> X:
    """As `bool`, along a new last axis. An index that is no class gives a row of zeros."""
    return equal(unsqueeze(indices, -1), _counting(indices, [classes], 0))


def tril(x: X, diagonal: int = 0) -> X:
    """With zeros above this diagonal of the last two axes."""
    return where(less_equal(*_columns_and_rows(x, diagonal)), x, False)


def triu(x: X, diagonal: int = 0) -> X:
    return where(greater_equal(*_columns_and_rows(x, diagonal)), x, False)


def _columns_and_rows(x: X, diagonal: int) -> tuple[X, X]:
    rows, columns = x.desc.dims[axis_of(x, -2) :]
    return _counting(x, [columns], 0), _counting(x, [rows, 1], diagonal)


def _counting(beside: X, dims: list[int], start: int) -> X:
    return beside._run(Iota(start=start, dst={"dims": dims}), {})["dst"]
