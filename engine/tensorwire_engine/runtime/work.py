"""What an accepted request is to do: its uploads, steps and fetches, with their tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..compiler.primitive import Primitive
from ..core.memory import MemoryDesc
from .checked_call import BoundArguments
from .group import Group
from .pool import Block, Use
from .state import State
from .tensor import Tensor


class Step(NamedTuple):
    primitive: Primitive
    reads: dict[str, Tensor]
    """By buffer: the inputs, and what the `inout` arguments were before."""
    writes: dict[str, Tensor]
    names: Mapping[str, str]
    """The client's name for each argument."""
    op: int | None
    """Its place among the request's ops; None where the step only converts a fetch."""
    prepares: bool = False
    """It computes a constant for that op."""
    bound: BoundArguments | None = None
    """The arguments of a bound call, which `reads` and `writes` leave out."""

    @property
    def is_an_op(self) -> bool:
        return self.op is not None and not self.prepares

    @property
    def updates(self) -> bool:
        return self.primitive.operation.updates


class Fetched(NamedTuple):
    name: str
    desc: MemoryDesc
    source: Tensor
    converted: Tensor


@dataclass
class Work:
    uploads: list[Tensor]
    steps: list[Step] = field(default_factory=list)
    fetches: list[Fetched] = field(default_factory=list)
    profile: bool = False
    states: list[State] = field(default_factory=list)
    """Those that its steps update."""
    scratchpad: dict[str, Block] = field(default_factory=dict)
    """The block of each segment."""
    group: Group | None = None
    """The session's group at the time of acceptance, if any step has collectives."""
    use: Use = field(default_factory=Use)

    def __post_init__(self) -> None:
        self.use.renew(self)

    def launches_for_fetches(self) -> int | None:
        """Where the last step has computed all that is fetched, if that is before it begins to update a state."""
        last = self.steps[-1] if self.steps else None
        if not (last and last.bound and last.bound.state and self.fetches) or self.group or self.profile:
            return None
        buffers = {tensor: buffer for buffer, tensor in last.writes.items()}
        if not all(fetch.converted in buffers for fetch in self.fetches):
            return None
        count = last.primitive.launches_for(buffers[fetch.converted] for fetch in self.fetches)
        return count if count <= last.primitive.in_place.commit else None
