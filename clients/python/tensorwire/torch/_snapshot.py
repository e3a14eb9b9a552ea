"""A quick check that Python state has not been touched. It runs before every call, so all its loops are in C."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

REGISTRIES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OF_MODULES = {*REGISTRIES, *HOOKS, "_compiled_call_impl", "forward"}
_SEPARATOR = [object()]


class Snapshot:
    """Remembers which objects some dict entries and containers hold, and compares them by identity."""

    def __init__(self, entries: Iterable[tuple[dict[str, Any], str]], containers: Iterable[object]) -> None:
        """`entries` has a dict and a key, which may be absent. `containers` has dicts, lists, sets and cells."""
        # Most entries are a module's unused registries and hooks. It is quicker to see that they stay empty.
        unused: list[tuple[dict[str, Any], str]] = []
        used: list[tuple[dict[str, Any], str]] = []
        for holder, key in entries:
            (unused if key in _OF_MODULES and not holder.get(key) else used).append((holder, key))
        self._unused_dicts, self._unused_keys = [own for own, _ in unused], [key for _, key in unused]
        self._dicts, self._keys = [own for own, _ in used], [key for _, key in used]
        covered = {id(holder.get(key)) for holder, key in unused}
        # Each container is followed by a separator, so that an item's move to the next one shows.
        self._containers = [part for own in containers if id(own) not in covered for part in (own, _SEPARATOR)]
        self._objects = self._read()
        # The garbage collector does not list the keys of a dict that has only strings for keys.
        self._keyed = [own for own in self._containers if isinstance(own, dict) and set(map(type, own)) == {str}]
        self._names = self._read_names()

    def holds(self) -> bool:
        if any(map(dict.get, self._unused_dicts, self._unused_keys)):
            return False
        objects = self._read()
        is_same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return is_same and self._read_names() == self._names

    def _read_names(self) -> list[str]:
        return list(chain.from_iterable(self._keyed))

    def _read(self) -> list[Any]:
        return [*map(dict.get, self._dicts, self._keys), *gc.get_referents(*self._containers)]
