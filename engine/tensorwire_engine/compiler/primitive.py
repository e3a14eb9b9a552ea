"""A built primitive: its launches, and the buffers that they need besides its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.cached import cached_property
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives.contract.operation import Operation
from ..primitives.contract.signature import IndexRule
from .concurrency import Footprints
from .device import NEVER, Addresses, Buffers, Halt, Launch, Queue, Replay
from .in_place import Aliases, InPlace, find_in_place

STATUS = "(status)"
"""The buffer for checks that run on the device: a `FLAG` for each index rule or `check` op, 0 if it held."""
FLAG = MemoryDesc([1], DType.S32)
GROUP = "(group)"
"""Not memory, but the `Exchange` through which collectives reach the other members of the session's group."""
MESSAGES = "(messages)"
"""Where a program on the host keeps the values that travel. The group lends it, since after a failure the library of
collectives may write to it for longer than the request lasts."""


def previous(argument: str) -> str:
    """The buffer that holds what an `inout` argument was before. The new value goes to a buffer of its own."""
    return f"{argument} before"


class Stage(NamedTuple):
    """One op of a program, as it was planned."""

    operation: Operation
    implementation: str
    origins: tuple[str, ...]
    launches: range


@dataclass(frozen=True)
class Preparation:
    """A primitive whose `dst` depends on constant arguments alone, and is read by the main one as `buffer`."""

    buffer: str
    primitive: Primitive
    sources: dict[str, str]
    """For each of its inputs, the main primitive's."""

    @cached_property
    def key(self) -> str:
        return " ".join([self.primitive.operation.key, *self.sources.values()])


@dataclass
class Outline:
    """The planned ops, prepared constants and live memory of a built program."""

    stages: list[Stage] = field(default_factory=list)
    preparations: list[Preparation] = field(default_factory=list)
    footprints: Footprints = field(default_factory=Footprints)
    checking_launches: int = 0
    """The launches after these only repeat a check, as a gradient does, or check an optimizer's count of steps."""
    live_bytes: int = 0
    message_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Primitive:
    """Immutable, and free of tensor data: any number of streams may run it at once."""

    operation: Operation
    implementation: str
    launches: tuple[Launch, ...]
    scratchpad_bytes: int
    index_rules: tuple[IndexRule, ...]
    outline: Outline
    segments: Mapping[str, int]
    """The size of each of the scratchpad's buffers."""
    aliases: tuple[Aliases, ...]
    make_replay: Callable[[Sequence[Launch], Footprints], Replay]
    work: int = 0
    """Of one execution, its preparations included, as `cost.py` counts it."""

    @cached_property
    def replay(self) -> Replay:
        """Made at the first run, so that a program which is built and never run does not pay for it."""
        return self.make_replay(self.launches, self.outline.footprints)

    @cached_property
    def has_collectives(self) -> bool:
        return any(GROUP in launch.buffers for launch in self.launches)

    @cached_property
    def in_place(self) -> InPlace:
        updates = {name: previous(name) for name in self.operation.written if name in self.operation.inputs}
        return find_in_place(self.launches, self.aliases, updates, STATUS)

    @cached_property
    def _last_uses(self) -> dict[str, int]:
        return {buffer: index for index, launch in enumerate(self.launches) for buffer in launch.buffers}

    def launches_for(self, outputs: Iterable[str]) -> int:
        """How many of its first launches compute these outputs, and make every check of its inputs."""
        return max([self.outline.checking_launches, *(self._last_uses.get(own, -1) + 1 for own in outputs)])

    def execute(
        self, queue: Queue, buffers: Buffers, halt: Halt = NEVER, known: Addresses = (), launches: range | None = None
    ) -> None:
        """Queues its launches, or some of them. `known` is as for `Replay.run`."""
        self.replay.run(queue, buffers, range(len(self.launches)) if launches is None else launches, halt, known)
