"""The JSON by which a session joins a group, and by which servers tell each other of their members."""

from __future__ import annotations

from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from tensorwire_engine.core.memory import Model, NotBoolean
from tensorwire_engine.primitives.contract.collective import MAX_MEMBERS

_A_DAY = 24 * 3600

GROUP_NAME = r"^[A-Za-z0-9_-]{1,128}$"


class Place(Model):
    rank: Annotated[int, Field(ge=0), NotBoolean]
    """The member's number, from 0."""
    size: Annotated[int, Field(ge=1, le=MAX_MEMBERS), NotBoolean]
    """The number of members."""

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank >= self.size:
            raise ValueError(f"rank needs a number below size, {self.size}; got {self.rank}")
        return self


class GroupOptions(Place):
    name: Annotated[str, Field(pattern=GROUP_NAME)]
    """The same for all members. Use a new name for each group."""
    timeout_seconds: Annotated[float, Field(ge=0.1, le=_A_DAY), NotBoolean] = 60
    """How long a member waits for the others in a collective."""
    vote: StrictBool = True
    """Whether a program with collectives updates its tensors only if it can on every member."""


class Card(Place):
    """What the other members need to know of one member."""

    published: dict[str, str]
    """Gloo's addresses, in base64."""


class Roster(Model):
    members: list[Card]
