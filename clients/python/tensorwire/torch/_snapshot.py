"""A quick check that Python state has not been touched. It runs before every call, so all its loops are in C."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from operator import is_
from typing import Any


class Snapshot:
    """Remembers which objects some dict entries and containers hold, and compares them by identity."""

    def __init__(self, entries: Iterable[tuple[dict[str, Any], str]], containers: Iterable[object]) -> None:
        """`entries` has a dict and a key, which may be absent. `containers` has dicts, lists, sets and cells."""
        pairs = list(entries)
        self._dicts, self._keys = [own for own, _ in pairs], [key for _, key in pairs]
        # Each container is followed by a separator, so that an item's move to the next one shows.
        self._containers = [own for container in containers for own in (container, _SEPARATOR)]
        self._objects = self._read()

    def holds(self) -> bool:
        objects = self._read()
        return len(objects) == len(self._objects) and all(map(is_, objects, self._objects))

    def _read(self) -> list[Any]:
        return [*map(dict.get, self._dicts, self._keys), *gc.get_referents(*self._containers)]


_SEPARATOR = [object()]
