"""The device's random state: a seed, and a count of the operators that have drawn since it was set."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_STATE = struct.Struct("<QQ")


class Seed(int):
    """Marks a seed among a tape's numbers."""


class Generator:
    def __init__(self) -> None:
        self.seed = self._count = 0

    def reset(self, seed: int) -> None:
        self.seed, self._count = int(seed) % 2**64, 0

    def next_seeds(self, count: int) -> list[Seed]:
        """One for each operator that draws. They have 53 bits, since a tape's numbers pass through float64."""
        first, self._count = self._count, self._count + count
        digests = (hashlib.blake2s(_STATE.pack(self.seed, own), digest_size=8) for own in range(first, self._count))
        return [Seed(int.from_bytes(own.digest()) >> 11) for own in digests]

    def position(self) -> tuple[int, int]:
        return self.seed, self._count

    @contextmanager
    def rewound(self, position: tuple[int, int]) -> Iterator[None]:
        """Draws from this position within the block, and then continues from where it was."""
        before, (self.seed, self._count) = self.position(), position
        try:
            yield
        finally:
            self.seed, self._count = before

    @property
    def state(self) -> torch.Tensor:
        return torch.tensor(list(_STATE.pack(self.seed, self._count)), dtype=torch.uint8, device="cpu")

    @state.setter
    def state(self, state: torch.Tensor) -> None:
        if state.dtype is not torch.uint8 or state.shape != (_STATE.size,):
            raise ValueError(f"the device's random state is {_STATE.size} bytes, got {state.dtype} {list(state.shape)}")
        self.seed, self._count = _STATE.unpack(bytes(state.tolist()))


GENERATOR = Generator()
