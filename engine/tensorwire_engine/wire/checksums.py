"""The metadata that makes a safetensors file a checkpoint: a version, and CRC-32s of its header and of each tensor.

The checksums cover the file's contents, not their order. So they still hold after another safetensors writer has saved
the same tensors and metadata in another order.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping

from ..core.errors import InvalidArguments, MalformedRequest, brief
from ..core.layout import Dims

OWN_METADATA = "tensorwire."
"""The prefix of the metadata keys that tensorwire reserves."""

Forms = Mapping[str, tuple[str, Dims]]
"""The safetensors dtype and the dims of each tensor, by name."""

_VERSION_KEY, _HEADER_KEY, _TENSORS_KEY = (
    f"{OWN_METADATA}{key}" for key in ("version", "header_crc32", "tensor_crc32s")
)
_VERSION, _VERSION_WITHOUT_CHECKSUMS = "2", "1"
_DIGITS = 8


def crc32(pieces: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def with_checksums(metadata: Mapping[str, str], forms: Forms, checksums: Mapping[str, int]) -> dict[str, str]:
    """The metadata of a checkpoint whose tensors' bytes have these `checksums`."""
    listed = "".join(f"{checksums[name]:0{_DIGITS}x}" for name in sorted(forms))
    complete = {**metadata, _VERSION_KEY: _VERSION, _TENSORS_KEY: listed}
    return complete | {_HEADER_KEY: _header_checksum(complete, forms)}


def checksums_in(metadata: Mapping[str, str], forms: Forms) -> dict[str, int] | None:
    """Verifies a header, and returns each tensor's checksum. None for version 1, and for other programs' files."""
    version = metadata.get(_VERSION_KEY, _VERSION_WITHOUT_CHECKSUMS)
    if version not in (_VERSION, _VERSION_WITHOUT_CHECKSUMS):
        fault = f"this checkpoint has version {brief(version)}"
        raise InvalidArguments(f"{fault}: it needs a newer tensorwire, or it is damaged")
    if version == _VERSION_WITHOUT_CHECKSUMS and _HEADER_KEY not in metadata:
        return None
    listed = metadata.get(_TENSORS_KEY, "")
    is_well_formed = len(listed) == _DIGITS * len(forms) and set(listed) <= set("0123456789abcdef")
    if not is_well_formed or metadata.get(_HEADER_KEY) != _header_checksum(metadata, forms):
        raise checksum_mismatch("its header")
    return {name: int(listed[_DIGITS * index : _DIGITS * (index + 1)], 16) for index, name in enumerate(sorted(forms))}


def checksum_mismatch(what: str) -> MalformedRequest:
    remedy = f"If you edited the file on purpose, save it without the metadata keys that start with {OWN_METADATA!r}"
    return MalformedRequest(f"the checkpoint is damaged: {what} does not match its checksum. {remedy}")


def _header_checksum(metadata: Mapping[str, str], forms: Forms) -> str:
    covered = {key: value for key, value in metadata.items() if key != _HEADER_KEY}
    text = json.dumps([covered, forms], sort_keys=True, separators=(",", ":"))
    return f"{zlib.crc32(text.encode()):0{_DIGITS}x}"
