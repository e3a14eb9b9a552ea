"""What a client knows about the names under which optimizers keep their state, such as `w.exp_avg`."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from tensorwire_engine.core.memory import MemoryDesc


@dataclass
class Holder:
    """One optimizer's tensor for a state name."""

    tensor: weakref.ref[Any]
    is_as_found: bool
    """The optimizer resumed from the session's value, and has not stepped since."""


@dataclass
class StateNames:
    listed: dict[str, MemoryDesc] = field(default_factory=dict)
    """The session's tensors when the server last listed them."""
    loaded: set[str] = field(default_factory=set)
    """The names that checkpoints have written."""
    written: set[str] = field(default_factory=set)
    """The names that this client's optimizers have written."""
    holders: dict[str, list[Holder]] = field(default_factory=dict)
    """For each name, the optimizers that were made with it, newest first."""
