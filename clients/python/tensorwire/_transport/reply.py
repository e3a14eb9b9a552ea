"""Decodes a response while its bytes arrive."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import TensorwireError, Unavailable, brief, error_class
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.wire.framing import JSON_LENGTH_HEADER

from .._io.chunks import windows_into

_JSON_LENGTH = JSON_LENGTH_HEADER.lower()
_LONGEST_REMEMBERED = 1024
_cached_desc = lru_cache(1024)(MemoryDesc)


class Reply:
    """A response. A transport calls `feed` with the body; `finish` then makes `fields` and `arrays` ready.

    The tensors of a binary response are written straight into `arrays`, with no copy of the whole body.
    """

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self.headers = headers
        self.fields: Any = None
        self.arrays: list[Array] = []
        self._text = bytearray()
        self._is_binary = status < 300 and _JSON_LENGTH in headers
        self._windows = filter(None, self._binary_windows() if self._is_binary else ())
        self.window = next(self._windows, None)
        """The destination of the next bytes. A transport may fill it in place of `feed`, and then calls `advance`."""

    def feed(self, chunk: bytes | memoryview) -> None:
        rest = memoryview(chunk)
        while rest and self.window:
            count = min(len(rest), len(self.window))
            self.window[:count] = rest[:count]
            self.advance(count)
            rest = rest[count:]
        self._text += rest

    def advance(self, count: int) -> None:
        assert self.window
        self.window = self.window[count:] or next(self._windows, None)

    def finish(self) -> None:
        if self.window:
            raise Unavailable("the answer was cut short")
        if self._text and "json" in self.headers.get("content-type", ""):
            try:
                self.fields = json.loads(self._text)
            except ValueError:
                raise Unavailable("the answer was cut short") from None

    @property
    def text(self) -> str:
        return self._text.decode(errors="replace")

    def error(self) -> TensorwireError | None:
        """The error that the response stands for, whether the server sent it or a proxy did."""
        if self.status < 300 and (self.fields is not None or not self._text):
            return None
        if isinstance(self.fields, dict) and {"code", "detail"} <= self.fields.keys():
            place = {name: self.fields[name] for name in ("op", "argument", "limit", "accepted") if name in self.fields}
            return (error_class(self.fields["code"]) or TensorwireError)(self.fields["detail"], **place)
        kind = Unavailable if self.status >= 500 or self.status in (408, 429) else TensorwireError
        return kind(f"HTTP {self.status}, and not from tensorwire: {brief(self.text)}")

    def _binary_windows(self) -> Iterator[memoryview]:
        """The buffers to fill, in order: the JSON head, then each output that it describes."""
        head = bytearray(int(self.headers[_JSON_LENGTH]))
        yield memoryview(head)
        self.fields, descs = (_recent_head if len(head) <= _LONGEST_REMEMBERED else _parsed_head)(bytes(head))
        for desc in descs:
            self.arrays.append(np.empty(desc.dims, desc.dtype.numpy))
            yield from windows_into(self.arrays[-1], desc)


def _parsed_head(text: bytes) -> tuple[Any, list[MemoryDesc]]:
    fields = json.loads(text.decode())
    return fields, list(map(described, fields.get("outputs", ())))


_recent_head = lru_cache(64)(_parsed_head)
"""A loop gets the same head again and again. Replies then share their `fields`, which must not be changed."""


def described(fields: Mapping[str, Any]) -> MemoryDesc:
    strides = fields.get("strides")
    return _cached_desc(
        tuple(fields["dims"]), fields["dtype"], fields.get("format"), strides if strides is None else tuple(strides)
    )
