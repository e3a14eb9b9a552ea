"""Lowers each distinct op of a program once, and relocates its launches for every stage that repeats it.

A model's layers repeat a few dozen operations, and many of those, such as the optimizer's, also recur at every input
shape. A *template* is one such operation lowered on placeholder buffers.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ..core.lru import LRU
from ..primitives.contract.operation import Operation
from ..primitives.contract.signature import IndexRule
from .device import Address, Cost, Launch
from .in_place import Aliases

_ALIGNMENT = 16
"""The widest vector access, in bytes. A kernel depends on an operand's offset only modulo this."""
_SHARED_TEMPLATES = 512
_MOST_SHARED_LAUNCHES = 512


class Number(NamedTuple):
    """Replaces an input whose elements all equal this number."""

    value: float


Location = Address | Number | None
"""Where one argument of a stage is. None marks an output that need not be written."""


class Identity:
    """A key that compares an object by identity, and keeps it alive."""

    __slots__ = ("_held",)

    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._held is self._held


class Template(NamedTuple):
    implementation: str
    launches: tuple[Launch, ...]
    scratchpad_bytes: int
    index_rules: tuple[IndexRule, ...]
    aliases: tuple[Aliases, ...]
    cost: Cost
    configuration: object
    """The device's configuration when the template was made."""


class Placeholders(NamedTuple):
    """A stage's locations, split into what its kernels depend on and what relocation fills in."""

    pattern: tuple[Hashable, ...]
    """For each argument: its placeholder buffer and misalignment, the text of its number, or None."""
    moves: dict[str, Address]

    @classmethod
    def of(cls, operation: Operation, locations: Mapping[str, Location]) -> Placeholders:
        """Arguments at one address share the placeholder of the first. A single element needs no alignment."""
        firsts: dict[Address, tuple[str, int]] = {}
        pattern: list[Hashable] = []
        moves = {}
        for name, location in locations.items():
            if type(location) is not Address:
                pattern.append(location and repr(location))  # as text, −0 differs from 0 and NaN equals itself
            elif location in firsts:
                pattern.append(firsts[location])
            else:
                buffer, offset = location
                if (rest := offset % _ALIGNMENT) and not _is_single_element(operation, name):
                    moves[name] = Address(buffer, offset - rest)
                else:
                    moves[name], rest = location, 0
                pattern.append(firsts.setdefault(location, (name, rest)))
        return cls((*locations, *pattern), moves)

    def locations(self, real: Mapping[str, Location], start: int) -> dict[str, Location]:
        """The locations to lower the template on. Each placeholder buffer is used from the offset `start`."""
        entries = zip(real.items(), self.pattern[len(real) :], strict=True)
        return {name: Address(own[0], start + own[1]) if type(own) is tuple else at for (name, at), own in entries}


def _is_single_element(operation: Operation, name: str) -> bool:
    argument = operation.arguments.get(name)
    return argument is not None and argument.desc.size_bytes == argument.desc.dtype.itemsize


class SharedTemplates(LRU[Hashable, Template]):
    """An engine's most recently used templates, shared by all its builds."""

    def __init__(self) -> None:
        super().__init__(_SHARED_TEMPLATES)


class Templates:
    """The templates of one build. They are shared with other builds only after their kernels have compiled."""

    def __init__(self, shared: SharedTemplates, configuration: object) -> None:
        self.configuration = configuration
        self._shared = shared
        self._own: dict[Hashable, Template] = {}

    def find(self, key: Hashable) -> Template | None:
        if found := self._own.get(key):
            return found
        found = self._shared.get(key)
        return self._own.setdefault(key, found) if found and found.configuration is self.configuration else None

    def add(self, key: Hashable, template: Template) -> None:
        self._own[key] = template

    def share(self) -> None:
        for key, template in self._own.items():
            if len(template.launches) <= _MOST_SHARED_LAUNCHES:
                self._shared[key] = template
