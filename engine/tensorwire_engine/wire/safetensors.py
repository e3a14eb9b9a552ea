"""Encodes and parses the safetensors format, without doing any I/O.

A file is the header's length, the header's JSON, and then each tensor's row-major values, end to end. The format's
own library is not used because it cannot stream, and because its NumPy reader has no bf16 and no f8.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.conversion import convert_input
from ..core.dtypes import Array, DType, nearest_dtype
from ..core.errors import InvalidArguments, MalformedRequest, brief
from ..core.layout import MAX_RANK, Dims
from ..core.memory import MemoryDesc
from .checksums import Forms, checksums_in, with_checksums

LENGTH_BYTES = 8

_METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": DType.BOOL.numpy,
    "BF16": DType.BF16.numpy,
    "F8_E4M3": DType.F8_E4M3.numpy,
    "F8_E5M2": DType.F8_E5M2.numpy,
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LOOKALIKES = {
    b"PK\3\4": "; it is a zip archive, as from torch.save or numpy.savez",
    b"version ": "; it is a Git LFS pointer to one",
}


class Entry(NamedTuple):
    """One tensor of a file. Its bytes are those from `start` to `end`, counted from the end of the header."""

    name: str
    dtype_name: str
    dims: Dims
    start: int
    end: int

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.dtype_name not in _DTYPES:
            raise InvalidArguments(f"{brief(self.name)} is {brief(self.dtype_name)}, for which tensorwire has no dtype")
        return _DTYPES[self.dtype_name]

    def desc(self, keeps_f64: bool = False) -> MemoryDesc:
        """The row-major memory descriptor for this entry, in the dtype that `upload` would choose unless
        `keeps_f64`.
        """
        if len(self.dims) > MAX_RANK:
            raise InvalidArguments(f"{brief(self.name)} has rank {len(self.dims)}, but a tensor has at most {MAX_RANK}")
        return MemoryDesc(self.dims, DType.F64 if keeps_f64 and self.dtype_name == "F64" else nearest_dtype(self.dtype))

    def converted(self, piece: bytes, dtype: DType) -> Array:
        """Converts a chunk of the entry's bytes to the bytes of the same values as `dtype`."""
        try:
            return convert_input(np.frombuffer(piece, self.dtype), dtype).view(np.uint8)
        except InvalidArguments as error:
            raise InvalidArguments(f"tensor {brief(self.name)}: {error.detail}") from None


class Header(NamedTuple):
    entries: list[Entry]
    """In the order of their bytes."""
    metadata: dict[str, str]
    checksums: Mapping[str, int] | None = None
    """The CRC-32 of each tensor's bytes, by name, if the metadata has them."""

    @classmethod
    def of(cls, tensors: Mapping[str, MemoryDesc | Array], metadata: Mapping[str, str] | None = None) -> Header:
        """The header for these tensors. The widest dtypes come first, which keeps every tensor aligned."""
        forms = {
            name: (tensor.dtype.numpy, tensor.dims) if isinstance(tensor, MemoryDesc) else (tensor.dtype, tensor.shape)
            for name, tensor in tensors.items()
        }
        entries, end = [], 0
        for name, (dtype, dims) in sorted(forms.items(), key=lambda item: -item[1][0].itemsize):
            start, end = end, end + math.prod(dims) * dtype.itemsize
            entries.append(Entry(name, _DTYPE_NAMES[dtype], dims, start, end))
        return cls(entries, dict(metadata or {}))

    @classmethod
    def parse(cls, text: bytes) -> Header:
        """Parses the `header_length` bytes after the file's first `LENGTH_BYTES`, and verifies their checksum."""
        try:
            fields = json.loads(text.decode(), object_pairs_hook=_checked_object)
        except (ValueError, RecursionError) as error:
            raise _damaged(f"cannot be read: {error}") from None
        if not isinstance(fields, dict):
            raise _damaged(f"is {brief(fields)}, and no object")
        metadata = fields.pop(_METADATA, None) or {}
        if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
            raise _damaged(f"needs strings in {_METADATA}, got {brief(metadata)}")
        entries = sorted((_entry(*item) for item in fields.items()), key=lambda entry: (entry.start, entry.end))
        end = 0
        for entry in entries:
            if entry.start != end:
                raise _damaged(f"starts {brief(entry.name)} at {entry.start:,}, but what is before it ends at {end:,}")
            end = entry.end
        return cls(entries, metadata, checksums_in(metadata, _forms(entries)))

    def with_checksums(self, checksums: Mapping[str, int]) -> Header:
        """The header of a checkpoint of the current version. Its size does not depend on the checksums' values."""
        return Header(self.entries, with_checksums(self.metadata, _forms(self.entries), checksums), checksums)

    @property
    def data_bytes(self) -> int:
        return self.entries[-1].end if self.entries else 0

    def encode(self) -> bytes:
        """The bytes of the file that come before the values."""
        fields: dict[str, Any] = {_METADATA: self.metadata} if self.metadata else {}
        for name, dtype_name, dims, start, end in self.entries:
            if name == _METADATA:
                raise InvalidArguments(f"no tensor of a safetensors file can be called {_METADATA}")
            fields[name] = {"dtype": dtype_name, "shape": dims, "data_offsets": [start, end]}
        try:
            text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
        except UnicodeEncodeError as error:
            raise InvalidArguments(f"names and metadata must be valid Unicode: {error}") from None
        text += b" " * (-len(text) % LENGTH_BYTES)
        if len(text) > _LONGEST_HEADER:
            raise InvalidArguments(f"the header takes {len(text):,} bytes, but safetensors allows {_LONGEST_HEADER:,}")
        return len(text).to_bytes(LENGTH_BYTES, "little") + text


def is_safetensors(start: bytes) -> bool:
    """Whether a file that starts with these bytes looks like a safetensors file."""
    return start[LENGTH_BYTES:].lstrip().startswith(b"{") and _stated_length(start) <= _LONGEST_HEADER


def header_length(start: bytes) -> int:
    """The size of the header's JSON, from the file's first `LENGTH_BYTES`."""
    hint = next((hint for magic, hint in _LOOKALIKES.items() if start.startswith(magic)), "")
    if hint or len(start) < LENGTH_BYTES or _stated_length(start) > _LONGEST_HEADER:
        raise MalformedRequest(f"this is no safetensors file{hint}")
    return _stated_length(start)


def _forms(entries: list[Entry]) -> Forms:
    return {entry.name: (entry.dtype_name, entry.dims) for entry in entries}


def _stated_length(start: bytes) -> int:
    return int.from_bytes(start[:LENGTH_BYTES], "little")


def _entry(name: str, fields: object) -> Entry:
    match fields:
        case {"dtype": str(dtype_name), "shape": [*dims], "data_offsets": [start, end]} if len(dims) <= 64:
            if all(type(number) is int and 0 <= number < 2**64 for number in (*dims, start, end)) and start <= end:
                dtype = _DTYPES.get(dtype_name)  # an unknown dtype is an error only if that tensor is read
                if dtype is None or end - start == math.prod(dims) * dtype.itemsize:
                    return Entry(name, dtype_name, tuple(dims), start, end)
    raise _damaged(f"needs a dtype, a shape and data_offsets that agree for {brief(name)}, got {brief(fields)}")


def _checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, and half a surrogate pair, which JSON can spell but UTF-8 cannot."""
    "".join([text for pair in pairs for text in pair if isinstance(text, str)]).encode()
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has {brief(key)} more than once")
    return fields


def _damaged(fault: str) -> MalformedRequest:
    return MalformedRequest(f"the safetensors file is damaged: its header {fault}")
