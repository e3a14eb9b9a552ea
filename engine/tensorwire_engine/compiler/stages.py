"""Lowers each distinct op of a program once, and relocates its launches for every stage that repeats it.

A model's layers repeat a few dozen operations, and many of those, such as the optimizer's, also recur at every input
shape. A *template* is one such operation lowered on placeholder buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from ..core.lru import LRU
from ..primitives.contract.operation import Operation
from ..primitives.contract.signature import IndexRule
from .device import Address, Cost, Device, Launch, Moves
from .in_place import Aliases
from .primitive import FLAG, STATUS
from .schedule import Schedule
from .scratch import SCRATCHPAD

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


class Placed(NamedTuple):
    """Where a stage's launches are in the list, and where it keeps its own intermediates."""

    launches: range
    scratch: Address
    scratch_bytes: int


class Template(NamedTuple):
    implementation: str
    launches: tuple[Launch, ...]
    scratchpad_bytes: int
    index_rules: tuple[IndexRule, ...]
    aliases: tuple[Aliases, ...]
    cost: Cost
    configuration: object
    """The device's configuration when the template was made."""

    def add_to(self, schedule: Schedule, moves: Moves) -> Placed:
        """Adds its launches, with each placeholder moved to the stage's memory."""
        first = len(schedule.launches)
        status = Address(STATUS, len(schedule.index_rules) * FLAG.size_bytes)
        moves = {**moves, STATUS: status, SCRATCHPAD: schedule.scratch.reserve(self.scratchpad_bytes)}
        schedule.device.charge(self.cost)
        schedule.launches += [launch.relocated(moves) for launch in self.launches]
        schedule.aliases += [own.relocated(moves, first) for own in self.aliases]
        return Placed(range(first, len(schedule.launches)), moves[SCRATCHPAD], self.scratchpad_bytes)


class Placeholders(NamedTuple):
    """A stage's locations, split into what its kernels depend on and what relocation fills in."""

    pattern: tuple[Hashable, ...]
    """For each argument: its placeholder buffer and misalignment, the text of its number, or None."""
    moves: dict[str, Address]

    @classmethod
    def of(cls, operation: Operation, locations: Mapping[str, Location]) -> Placeholders:
        """Arguments at one address share the placeholder of the first. A single element needs no alignment."""
        firsts: dict[tuple[Address, int], str] = {}
        pattern: list[Hashable] = []
        moves = {}
        for name, location in locations.items():
            if type(location) is not Address:
                pattern.append(location and repr(location))  # as text, −0 differs from 0 and NaN equals itself
                continue
            if (rest := location.offset % _ALIGNMENT) and not _is_single_element(operation, name):
                start = Address(location.buffer, location.offset - rest)
            else:
                start, rest = location, 0
            first = firsts.setdefault((start, rest), name)
            moves[first] = start
            pattern.append(Address(first, rest))
        return cls((*locations, *pattern), moves)

    def locations(self, real: Mapping[str, Location]) -> dict[str, Location]:
        """The locations to lower the template on."""
        entries = zip(real.items(), self.pattern[len(real) :], strict=True)
        return {name: own if type(own) is Address else at for (name, at), own in entries}


def _is_single_element(operation: Operation, name: str) -> bool:
    argument = operation.arguments.get(name)
    return argument is not None and argument.desc.size_bytes == argument.desc.dtype.itemsize


class SharedTemplates(LRU[Hashable, Template]):
    """An engine's most recently used templates, shared by all its builds."""

    def __init__(self) -> None:
        super().__init__(_SHARED_TEMPLATES)


class Templates:
    """The templates of one build. They are shared with other builds only after their kernels have compiled."""

    def __init__(self, shared: SharedTemplates, device: Device) -> None:
        self._shared, self._device, self._configuration = shared, device, device.configuration
        self._own: dict[Hashable, Template] = {}

    def get(self, key: Hashable, lower: Callable[[Schedule], str]) -> Template:
        """If there is none for `key` yet, `lower` writes one, and returns the name of its implementation."""
        if not (found := self._own.get(key)):
            found = self._shared.get(key)
            if not found or found.configuration is not self._configuration:
                found = self._lowered(lower)
            self._own[key] = found
        return found

    def share(self) -> None:
        for key, template in self._own.items():
            if len(template.launches) <= _MOST_SHARED_LAUNCHES:
                self._shared[key] = template

    def _lowered(self, lower: Callable[[Schedule], str]) -> Template:
        """Leaves the device's count of the build's cost as it was: each use of the template is charged."""
        device, schedule, before = self._device, Schedule(self._device), self._device.cost
        name = f"{device.kind}:{lower(schedule)}"
        cost = Cost(device.cost.work - before.work, device.cost.launches - before.launches)
        device.charge(Cost(-cost.work, -cost.launches))
        launches, rules, aliases = tuple(schedule.launches), tuple(schedule.index_rules), tuple(schedule.aliases)
        return Template(name, launches, schedule.scratch.peak, rules, aliases, cost, self._configuration)
