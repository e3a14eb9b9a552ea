"""Kinds that treat many tensors alike: a field is a list, whose entry i describes the argument `<field>_<i>`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter

from ...core.errors import invalid
from .descriptor import Descriptor
from .fields import Memory, to_json
from .signature import Signature

MAX_TENSORS = 1024

_List = Annotated[list[Memory], Field(min_length=1, max_length=MAX_TENSORS)]


@cache
def _adapter(is_list: bool) -> TypeAdapter[Any]:
    return TypeAdapter(_List) if is_list else TypeAdapter(Memory)


def _one_or_many(value: object) -> object:
    """A plain union would report the faults of both its members."""
    if isinstance(value, list | tuple):
        return tuple(_adapter(True).validate_python(value))
    return _adapter(False).validate_python(value)


Memories = Annotated[
    Memory | Sequence[Memory],
    PlainValidator(_one_or_many, json_schema_input_type=Memory | _List),
    PlainSerializer(to_json),
]
"""A memory descriptor for each tensor, or one that holds for all of them."""


def suffixes(count: int) -> list[str]:
    return [f"_{index}" if index else "" for index in range(count)]


class OverTensorLists(Descriptor):
    _lists: ClassVar[tuple[str, ...]]
    """The fields of type `Memories`. Where none is a list, the tensors bound for the first give their number."""

    def _declare_tensor(self, signature: Signature, suffix: str) -> None:
        """States the arguments that belong to one entry of the lists."""
        raise NotImplementedError

    @property
    def _suffixes(self) -> list[str]:
        """Of a resolved descriptor's arguments."""
        leading = getattr(self, self._lists[0])
        return suffixes(len(leading) if isinstance(leading, tuple) else 1)

    def _declare_lists(self, signature: Signature) -> None:
        endings = suffixes(self._count(signature))
        entries: dict[str, object] = {}
        for field in self._lists:
            given = getattr(self, field)
            for index, suffix in enumerate(endings):
                entries[field + suffix] = given[index] if isinstance(given, tuple) else given
        # As if each tensor had a field of its own, so that the usual rules complete it and name it in errors.
        spread = Signature(self.model_copy(update=entries), signature.bindings)
        for suffix in endings:
            self._declare_tensor(spread, suffix)
        signature.arguments |= spread.arguments
        signature.allowed |= spread.allowed
        signature.real = spread.real
        for field in filter(spread.tensors.__contains__, self._lists):
            descs = tuple(spread.tensors[field + suffix] for suffix in endings)
            signature.fields[field] = descs if len(descs) > 1 else descs[0]

    def _count(self, signature: Signature) -> int:
        lengths = {field: len(given) for field in self._lists if isinstance(given := getattr(self, field), tuple)}
        if lengths:
            (first, count), *others = lengths.items()
            for field, length in others:
                if length != count:
                    raise invalid(field, f"{self.kind} needs {count} entries, as {first} has; got {length}")
            return count
        for count in range(1, MAX_TENSORS + 1):
            if not signature.has(name := f"{self._lists[0]}_{count}"):
                return count
        raise invalid(name, f"{self.kind} takes at most {MAX_TENSORS:,} tensors")
