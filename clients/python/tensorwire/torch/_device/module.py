"""`torch.tensorwire`: what PyTorch and other libraries ask of a device, as they ask `torch.cuda`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .randomness import GENERATOR
from .tape import RECORDER

_initialized = True
"""Without this, `torch.utils.checkpoint` would not save the device's random state."""


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(device: Any = None) -> AbstractContextManager[None]:
    """Selects nothing, since a session has one device."""
    return nullcontext()


def set_device(device: Any) -> None:
    """Selects nothing either."""


def empty_cache() -> None:
    """The server frees a tensor's memory when the tensor dies, so there is nothing to do."""


def synchronize(device: Any = None) -> None:
    """Sends what has been recorded, waits until the server has run it, and raises any failure."""
    RECORDER.flush()
    RECORDER.server.session.wait()


def manual_seed_all(seed: int) -> None:
    GENERATOR.reset(seed)


manual_seed = manual_seed_all


def initial_seed() -> int:
    return GENERATOR.seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return GENERATOR.state


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    GENERATOR.state = new_state


def get_rng_state_all() -> list[torch.Tensor]:
    return [GENERATOR.state]


def set_rng_state_all(new_states: Sequence[torch.Tensor]) -> None:
    (GENERATOR.state,) = new_states


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def _is_in_bad_fork() -> bool:
    return False
