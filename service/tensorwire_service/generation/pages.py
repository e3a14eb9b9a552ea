"""Hands out the pages of the key-value cache, and finds the pages of a prefix that was computed before."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Identifies a full page by its tokens and by the key of the page before it. Nobody can forge a collision."""
    return hashlib.sha256(before + array("i", tokens).tobytes()).digest()


class Pages:
    """A page that no sequence holds keeps its contents until it is needed. The least recently used goes first."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._empty = list(reversed(range(count)))
        self._unheld: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._unheld)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def take(self, count: int, prefix: Iterable[bytes] = (), spare: int = 0) -> list[int] | None:
        """`count` pages, starting with those that have these keys. None unless `spare` pages would be left."""
        pages = [self._by_key[key] for key in prefix]
        if count - sum(self._holders[page] > 0 for page in pages) > self.available - spare:
            return None
        for page in pages:
            self._unheld.pop(page, None)
        pages += [self._empty.pop() if self._empty else self._evict() for _ in range(count - len(pages))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and will not be written again."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """The last page is evicted first, since it is of no use without those before it."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._unheld[page] = None
            else:
                self._empty.append(page)

    def _evict(self) -> int:
        page, _ = self._unheld.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return page
