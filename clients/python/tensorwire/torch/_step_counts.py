"""Counts the steps that an optimizer has taken on each parameter."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ._mirrors import Mirror


class StepCounts:
    """The counts, as one vector, so that a step updates a single tensor. Adam's `state[p]["step"]` are views of it.

    All trainers over one optimizer share it. The server increments it, so a step that fails there is not counted.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> None:
        self.positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        is_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        with torch.inference_mode(False):
            self.vector = torch.zeros(
                len(parameters), dtype=torch.float32, device=parameters[0].device if is_on_device else "cpu"
            )
        self.cohorts: tuple[int, ...] = ()
        """A label for each parameter. Parameters with the same label have equal counts, and can share an update op."""
        self._parameters = parameters
        self._views = list(self.vector.unbind())
        self._has_state = [False] * len(parameters)

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> StepCounts:
        """The optimizer's counts, brought up to date with whatever local code has put in its `state`."""
        parameters = list({id(own): own for group in optimizer.param_groups for own in group["params"]}.values())
        counts = _COUNTS.get(optimizer)
        if counts is None or list(counts.positions) != list(map(id, parameters)):
            counts = _COUNTS[optimizer] = cls(optimizer, parameters)
        for position, parameter in enumerate(parameters):
            counts._adopt(position, optimizer.state.get(parameter, {}))
        if (mirror := Mirror.of(counts.vector)).newest is None:
            counts._relabel(mirror.values().tolist())
        return counts

    def publish(self, parameter: torch.Tensor, state: dict[str, Any], has_step: bool) -> None:
        """Records that the parameter now has optimizer state, and sets `state["step"]` if the optimizer has one."""
        self._has_state[position := self.positions[id(parameter)]] = True
        if has_step:
            state["step"] = self._views[position]

    def split(self, stepping: Collection[int]) -> None:
        """Separates the parameters at these positions from the rest of their cohorts."""
        self._relabel((label, position in stepping) for position, label in enumerate(self.cohorts))

    def _adopt(self, position: int, state: dict[str, Any]) -> None:
        """Reads a count from local state. SGD has none, so its count is 1 if it has state and otherwise 0."""
        has_state = any(value is not None for value in state.values())
        if "step" in state and state["step"] is not self._views[position]:
            self.vector[position] = float(state["step"])
            state["step"] = self._views[position]
        elif "step" not in state and has_state != self._has_state[position]:
            self.vector[position] = has_state
        self._has_state[position] = has_state

    def _relabel(self, keys: Iterable[Hashable]) -> None:
        labels: dict[Hashable, int] = {}
        if (cohorts := tuple(labels.setdefault(key, len(labels)) for key in keys)) != self.cohorts:
            self.cohorts = cohorts


_COUNTS: WeakKeyDictionary[torch.optim.Optimizer, StepCounts] = WeakKeyDictionary()
