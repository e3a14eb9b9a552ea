"""A `torch.optim` optimizer, whose settings stay with it, and whose state and arithmetic are on the server."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.core.memory import MemoryDesc, retyped
from tensorwire_engine.primitives import SGD, AdamW, Descriptor, Fill
from tensorwire_engine.primitives.contract.tensor_lists import MAX_TENSORS, suffixes
from tensorwire_engine.programs import functions

from .._core.scope import ONE_FLOAT, AnyTensor, Feed
from ._resident import Resident

_MOST_SETTINGS = 2
"""Beyond that many, a scheduler is at work on more than the learning rate."""


class _Group(NamedTuple):
    names: tuple[str, ...]
    state: tuple[str, ...]
    flags: frozenset[str]
    numbers: tuple[tuple[str, float], ...] | None
    """Those that the primitive is built with. None, if the update is spelled out and takes them at each step."""


class Update(NamedTuple):
    """All that decides the ops of one."""

    groups: tuple[_Group, ...]
    subsets: int


class Optimizer:
    def __init__(self, resident: Resident, local: torch.optim.Optimizer) -> None:
        if type(local) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise Unimplemented(f"the optimizer must be torch.optim's SGD, Adam or AdamW; got {type(local).__name__}")
        self.local = local
        self.state: dict[tuple[str, str], AnyTensor] = {}
        """By parameter and field."""
        self.steps: AnyTensor
        """How many each parameter has taken. They are counted on the server, where a failed step counts for none."""
        self._resident = resident
        self._names = {id(parameter): name for name, parameter in resident.parameters.items()}
        self._places = {name: place for place, name in enumerate(resident.parameters)}
        self._first_steps: list[int] = []
        self._subsets: list[Collection[str]] = []
        self._settings: set[object] = set()

    def names(self) -> list[list[str]]:
        """Of each group's parameters."""
        try:
            return [[self._names[id(own)] for own in group["params"]] for group in self.local.param_groups]
        except KeyError:
            raise InvalidArguments("the optimizer has a parameter that is neither the model's nor the loss's") from None

    def upload(self) -> None:
        """Goes on from whatever steps the optimizer took here."""
        steps = [0] * len(self._places)
        for name, parameter in self._resident.parameters.items():
            state = {field: own for field, own in self.local.state.get(parameter, {}).items() if own is not None}
            steps[self._places[name]] = int(state.pop("step", bool(state)))
            for field, values in state.items():
                self.state[name, field] = self._resident.session.upload(
                    values, dtype="f32", format=self._like(name).format
                )
        self.count_from(steps)

    def count_from(self, steps: list[int]) -> None:
        self.steps = self._resident.session.upload(np.array(steps, np.int64))
        self._first_steps = steps
        self._subsets.append(())  # which no program was written for
        self._resident.session.wait()

    def zeros(self, name: str) -> AnyTensor:
        """Like this parameter, in f32."""
        return self._resident.session._scope.run(Fill(dst=self._like(name)), {})["dst"]

    def plan(self, reached: Collection[str]) -> Update:
        """For gradients of these parameters. It makes the state that they lack."""
        numbers = [tuple(_numbers(group).items()) for group in self.local.param_groups]
        if len(self._settings) <= _MOST_SETTINGS:
            self._settings.add(frozenset(numbers))
        groups = []
        for group, names, own in zip(self.local.param_groups, self.names(), numbers, strict=True):
            flags = {flag for flag in ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay") if group.get(flag)}
            is_built = len(self._settings) <= _MOST_SETTINGS and not group.get("dampening")
            stepped = tuple(name for name in dict.fromkeys(names) if name in reached)
            groups.append(_Group(stepped, _state_of(group), frozenset(flags), own if is_built else None))
        if (subset := {name for group in groups for name in group.names}) not in self._subsets:
            self._subsets.append(subset)
        wanted = ((name, field) for group in groups for name in group.names for field in group.state)
        if fresh := {key: self.zeros(key[0]) for key in wanted if key not in self.state}:
            self._resident.session.wait()
            self.state |= fresh
        return Update(tuple(groups), len(self._subsets))

    def write(self, update: Update, gradients: Mapping[str, AnyTensor]) -> None:
        """Adds the update's ops to the program that is being traced."""
        self.steps.assign(self.steps + np.array([name in gradients for name in self._places]))
        for index, group in enumerate(update.groups):
            cohorts = defaultdict(list)  # those that began alike, and always stepped together, have one count
            for name in group.names:
                cohorts[self._first_steps[self._places[name]], *(name in own for own in self._subsets)].append(name)
            for names in cohorts.values():
                own = {name: -gradients[name] if "maximize" in group.flags else gradients[name] for name in names}
                write = self._write_formulas if group.numbers is None else self._write_primitive
                write(index, group, own, self.steps[self._places[names[0]]])

    def _write_primitive(self, index: int, group: _Group, gradients: dict[str, AnyTensor], step: AnyTensor) -> None:
        numbers: dict[str, Any] = dict(group.numbers or ())
        shared = {"learning_rate": self._fed(index, lambda own: own["lr"], ONE_FLOAT)}
        primitive: Descriptor
        if "beta1" in numbers:
            is_coupled = "decoupled_weight_decay" not in group.flags
            primitive = AdamW(**numbers, coupled_weight_decay=is_coupled, amsgrad="amsgrad" in group.flags)
            shared["step"] = step.reshape(1)
        else:
            primitive = SGD(**numbers, nesterov="nesterov" in group.flags)
        for start in range(0, len(gradients), MAX_TENSORS):
            names, args = list(gradients)[start : start + MAX_TENSORS], dict(shared)
            for suffix, name in zip(suffixes(len(names)), names, strict=True):
                args |= {f"weights{suffix}": self._resident.weights[name], f"diff_weights{suffix}": gradients[name]}
                args |= {field + suffix: self.state[name, field] for field in group.state}
            self._resident.session._scope.run(primitive, args)

    def _write_formulas(self, index: int, group: _Group, gradients: dict[str, AnyTensor], step: AnyTensor) -> None:
        rate, decay = (self._fed(index, lambda own, key=key: own[key]) for key in ("lr", "weight_decay"))  # type: ignore[misc]
        direction = (self._adam if "exp_avg" in group.state else self._sgd)(index, group, step)
        for name, gradient in gradients.items():
            weights = self._resident.weights[name]
            if "decoupled_weight_decay" in group.flags:
                weights.assign(weights - (direction(name, gradient) + weights * decay) * rate)
            else:
                weights.assign(weights - direction(name, weights * decay + gradient) * rate)

    def _sgd(self, index: int, group: _Group, step: AnyTensor) -> Callable[[str, AnyTensor], AnyTensor]:
        momentum = self._fed(index, lambda own: own["momentum"])
        share = functions.where(step > 1, self._fed(index, lambda own: 1 - own["dampening"]), 1.0)

        def direction(name: str, gradient: AnyTensor) -> AnyTensor:
            if not group.state:
                return gradient
            running = self.state[name, "momentum_buffer"]
            running.assign(running * momentum + gradient * share)
            return running * momentum + gradient if "nesterov" in group.flags else running

        return direction

    def _adam(self, index: int, group: _Group, step: AnyTensor) -> Callable[[str, AnyTensor], AnyTensor]:
        def fed(place: int, function: Callable[[float], float]) -> AnyTensor:
            return self._fed(index, lambda own: function(float(own["betas"][place])))

        shares = [fed(place, lambda beta: 1 - beta) for place in (0, 1)]
        logarithms = [fed(place, lambda beta: math.log(beta) if beta else -math.inf) for place in (0, 1)]
        corrections = [-functions.expm1(logarithm * step) for logarithm in logarithms]
        epsilon = self._fed(index, lambda own: own["eps"])

        def direction(name: str, gradient: AnyTensor) -> AnyTensor:
            mean, square, *largest = (self.state[name, field] for field in group.state)
            mean.assign((gradient - mean) * shares[0] + mean)
            square.assign((gradient * gradient - square) * shares[1] + square)
            square = largest[0].assign(functions.maximum(largest[0], square)) if largest else square
            return mean / ((functions.sqrt(square / corrections[1]) + epsilon) * corrections[0])

        return direction

    def _fed(self, index: int, read: Callable[[Any], Any], desc: MemoryDesc | None = None) -> AnyTensor:
        """A number that is read from the group at each step."""
        feed = Feed(desc or MemoryDesc([]), lambda: float(read(self.local.param_groups[index])))
        return self._resident.session._scope.fed(feed)

    def _like(self, name: str) -> MemoryDesc:
        return retyped(self._resident.weights[name].desc, DType.F32)


def _numbers(group: Mapping[str, Any]) -> dict[str, float]:
    """Under the names that the primitive has for them."""
    if "betas" in group:
        numbers = {"beta1": group["betas"][0], "beta2": group["betas"][1], "epsilon": group["eps"]}
    else:
        numbers = {"momentum": group["momentum"]}
    return {name: float(value) for name, value in (numbers | {"weight_decay": group["weight_decay"]}).items()}


def _state_of(group: Mapping[str, Any]) -> tuple[str, ...]:
    if "betas" in group:
        return "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])
    return ("momentum_buffer",) if group["momentum"] else ()
