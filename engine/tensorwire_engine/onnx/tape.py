"""A record of the host's share of a decoder's step: the arithmetic that gives its masks, positions and dims."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..core.dtypes import Array

Step = Callable[..., Any]
"""A function of arrays. It returns None for arrays that the recorded program does not serve."""


class Tape:
    """Straight-line code over registers, which hold arrays. The first holds the padding, and the next the inputs."""

    PADDING = 0

    def __init__(self) -> None:
        self._steps: list[tuple[Step, tuple[int, ...]]] = []
        self._registers: dict[Hashable, int] = {}
        self._inputs: list[str] = []
        self.feeds: dict[str, int] = {}
        """The register for each of the program's inputs that the host computes."""
        self.padded_outputs: dict[str, tuple[int, bool]] = {}
        """The padded axis of each of the model's outputs that has one, and whether the padding is zeros."""

    def input(self, name: str) -> int:
        """All inputs come before the first step."""
        self._inputs.append(name)
        return len(self._inputs)

    def step(self, key: Hashable, function: Step, *operands: int) -> int:
        """Steps with equal keys and operands share a register, so the work does not grow with the number of layers."""
        if (key, operands) not in self._registers:
            self._steps.append((function, operands))
            self._registers[key, operands] = len(self._inputs) + len(self._steps)
        return self._registers[key, operands]

    def run(self, inputs: Mapping[str, Array], padding: int) -> dict[str, Array] | None:
        """The feeds, or None if the program does not serve these inputs."""
        registers: list[Any] = [padding, *(inputs[name] for name in self._inputs)]
        for function, operands in self._steps:
            if (result := function(*map(registers.__getitem__, operands))) is None:
                return None
            registers.append(result)
        return {name: np.asarray(registers[register], order="C") for name, register in self.feeds.items()}
