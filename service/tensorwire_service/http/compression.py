"""Request bodies compressed with gzip or deflate, which KServe's clients may send."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from tensorwire_engine.core.errors import MalformedRequest

from ..settings import Settings
from .body import Body

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 2**18


def body_of(headers: Mapping[str, str], receive: Receive, settings: Settings) -> Body:
    is_compressed = headers.get("content-encoding", "").lower() in ("gzip", "deflate")
    return (_CompressedBody if is_compressed else Body)(headers, receive, settings)


class _CompressedBody(Body):
    """Inflates only as much as is read, and applies every size limit to the inflated bytes."""

    def __init__(self, headers: Mapping[str, str], receive: Receive, settings: Settings) -> None:
        super().__init__({**headers, "content-encoding": "identity"}, receive, settings)
        self._length = None
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._inflated_bytes = 0

    def expect(self, count: int, what: str) -> None:
        self._check_size(self._inflated_bytes - len(self._unread) + count)

    async def _has_more(self) -> bool:
        inflater, fresh = self._inflater, b""
        while not self._unread and not inflater.eof:
            try:
                self._unread = memoryview(inflater.decompress(inflater.unconsumed_tail + fresh, _PIECE_BYTES))
            except zlib.error as error:
                raise MalformedRequest(f"the body is not as its Content-Encoding says: {error}") from None
            self._inflated_bytes += len(self._unread)
            self._check_size(self._inflated_bytes)
            if self._unread or inflater.eof:
                await asyncio.sleep(0)  # lets other requests run: one chunk may inflate to a thousand pieces
            elif self.is_arriving:
                fresh = await self._next_chunk()
            else:
                raise MalformedRequest("the compressed body is cut short")
        if not self._unread and (inflater.unused_data or await super()._has_more()):
            raise MalformedRequest("the body goes on after the end of its compressed stream")
        return bool(self._unread)
