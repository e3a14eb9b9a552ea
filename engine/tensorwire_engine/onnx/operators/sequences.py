"""Sequences, which are Python lists of values, and optionals, which are a value, a list or None."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import Array
from ...core.errors import InvalidArguments, LimitExceeded
from ...programs import functions as F
from ..values import Value, known
from .registry import operator

_MOST_PARTS = 4096  # each is an op, and a request's dims may choose their number


@operator("SequenceEmpty")
def _sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct")
def _sequence_construct(*xs: Value) -> list[Value]:
    return list(xs)


@operator("SplitToSequence")
def _split_to_sequence(x: Value, split: Array | None = None, *, axis: int, keepdims: int) -> list[Value]:
    if split is not None and split.ndim:
        return F.split(x, split.tolist(), axis)
    starts = range(0, x.dims[axis], 1 if split is None else int(split))
    if len(starts) > _MOST_PARTS:
        raise LimitExceeded(f"it makes at most {_MOST_PARTS:,} parts, got {len(starts):,}", limit=_MOST_PARTS)
    parts = [F.slice_axis(x, axis, start, start + starts.step) for start in starts]
    return parts if keepdims or split is not None else [F.squeeze(part, axis) for part in parts]


@operator("SequenceLength")
def _sequence_length(sequence: list[Value]) -> Value:
    return known(len(sequence))


@operator("SequenceAt")
def _sequence_at(sequence: list[Value], position: int) -> Value:
    return sequence[position]


@operator("SequenceInsert")
def _sequence_insert(sequence: list[Value], x: Value, position: int | None = None) -> list[Value]:
    place = len(sequence) if position is None else position
    if abs(place) > len(sequence):
        raise InvalidArguments(f"position {place} is outside a sequence of {len(sequence)}")
    if len(sequence) >= _MOST_PARTS:
        raise LimitExceeded(f"a sequence has at most {_MOST_PARTS:,} tensors", limit=_MOST_PARTS)
    return [*sequence[:place], x, *sequence[place:]]


@operator("SequenceErase")
def _sequence_erase(sequence: list[Value], position: int = -1) -> list[Value]:
    rest = list(sequence)
    del rest[position]
    return rest


@operator("ConcatFromSequence")
def _concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: int) -> Value:
    return F.stack(sequence, axis) if new_axis else F.concat(sequence, axis)


@operator("Optional")
def _optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@operator("OptionalHasElement")
def _optional_has_element(x: Any = None) -> Value:
    return known(x is not None)


@operator("OptionalGetElement")
def _optional_get_element(x: Any) -> Any:
    if x is None:
        raise InvalidArguments("the optional is empty")
    return x
