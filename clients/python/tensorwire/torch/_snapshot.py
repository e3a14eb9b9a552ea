"""A quick check that Python state has not been touched. It runs at every call, so its long loops are all in C."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import is_, ne
from typing import Any

from torch._C._dynamo.guards import dict_version

REGISTRIES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_Entry = tuple[dict[str, Any], str]

_OF_MODULES = {*REGISTRIES, *HOOKS, "_compiled_call_impl", "forward"}
_SEPARATOR = [object()]
_VERSIONED = (dict, defaultdict) if sys.version_info < (3, 12) else ()
"""The types whose version changes with every write.

An `OrderedDict` keeps its version when it is reordered. Up to Python 3.11 the interpreter keeps the versions (PEP 509).
Later, PyTorch derives them from dict watchers, which we do not rely on to see every write.
"""


class Snapshot:
    """Remembers which objects some dict entries and containers hold, and compares them by identity.

    A model has thousands of such entries in hundreds of dicts, so a dict is read only if its version has changed.
    """

    def __init__(self, entries: Iterable[_Entry], containers: Iterable[object]) -> None:
        """`entries` has a dict and a key, which may be absent. `containers` has dicts, lists, sets and cells."""
        entries = list(entries)
        unused = {id(holder.get(key)) for holder, key in entries if _is_unused(holder, key)}
        dicts: dict[int, object] = {}
        groups: dict[int | None, tuple[list[_Entry], list[object]]] = defaultdict(lambda: ([], []))

        def group_of(holder: object) -> tuple[list[_Entry], list[object]]:
            if type(holder) not in _VERSIONED:
                return groups[None]
            dicts[id(holder)] = holder
            return groups[id(holder)]

        for entry in entries:
            group_of(entry[0])[0].append(entry)
        for container in containers:
            if id(container) not in unused:
                group_of(container)[1].append(container)
        self._dicts: list[Any] = list(dicts.values())
        self._versions = list(map(dict_version, self._dicts))
        self._parts = [_Contents(*groups[key]) for key in dicts]
        self._rest = _Contents(*groups[None])
        self._empty = self._find_empty()

    def holds(self) -> bool:
        if (versions := list(map(dict_version, self._dicts))) != self._versions:
            written = list(compress(self._parts, map(ne, versions, self._versions)))
            if not all(part.holds() for part in written):
                return False
            if any(part.unused_keys for part in written):
                self._empty = self._find_empty()
            self._versions = versions
        return not any(self._empty) and self._rest.holds()

    def _find_empty(self) -> list[object]:
        """The unused registries and hooks. Adding to one is no write to the dict that holds it."""
        return [own for part in self._parts for own in part.unused() if own is not None]


class _Contents:
    """Reads all its entries and containers at each check."""

    def __init__(self, entries: Sequence[_Entry], containers: Sequence[object]) -> None:
        unused = [entry for entry in entries if _is_unused(*entry)]
        used = [entry for entry in entries if not _is_unused(*entry)]
        self._unused_dicts, self.unused_keys = [own for own, _ in unused], [key for _, key in unused]
        self._dicts, self._keys = [own for own, _ in used], [key for _, key in used]
        # Each container is followed by a separator, so that an item's move to the next one shows.
        self._containers = [part for own in containers for part in (own, _SEPARATOR)]
        self._objects = self._read()
        # The garbage collector does not list the keys of a dict that has only strings for keys.
        self._keyed = [own for own in containers if isinstance(own, dict) and set(map(type, own)) == {str}]
        self._names = self._read_names()

    def holds(self) -> bool:
        if any(self.unused()):
            return False
        objects = self._read()
        is_same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        return is_same and self._read_names() == self._names

    def unused(self) -> Iterable[object]:
        return map(dict.get, self._unused_dicts, self.unused_keys)

    def _read_names(self) -> list[str]:
        return list(chain.from_iterable(self._keyed))

    def _read(self) -> list[Any]:
        return [*map(dict.get, self._dicts, self._keys), *gc.get_referents(*self._containers)]


def _is_unused(holder: dict[str, Any], key: str) -> bool:
    """Most entries are a module's empty registries and hooks. Those need only stay empty."""
    return key in _OF_MODULES and not holder.get(key)
