"""Runs the update of a `torch.optim` optimizer on the server. Its settings and its `state` remain the truth."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorwire_engine.core.dtypes import DType, accumulator
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.core.memory import MemoryDesc, retyped
from tensorwire_engine.primitives import SGD, AdamW, Descriptor, Fill
from tensorwire_engine.primitives.contract.tensor_lists import MAX_TENSORS, suffixes
from tensorwire_engine.programs import functions

from .._core.scope import AnyTensor, Feed
from . import _mirrors
from ._mirrors import Clock, Replica
from ._snapshot import Snapshot
from ._step_counts import StepCounts
from ._uploaded import CAPTURED, UploadedModel

StateKey = tuple[str, str]
"""A parameter's name, and a field of its state such as `exp_avg`."""

EXPORTED_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_MAX_SETTINGS = 2
"""More distinct settings than this mean that a scheduler changes more than the learning rate."""
_FLAGS = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")
_FIELDS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _Group(NamedTuple):
    """The settings of a parameter group that decide its ops."""

    fields: tuple[str, ...]
    flags: frozenset[str]
    numbers: tuple[tuple[str, float], ...] | None
    """The hyperparameters that the primitive is built with. None if the update is elementwise ops, fed at each step."""


@dataclass(frozen=True)
class Update:
    """All that decides the ops of one optimizer step."""

    groups: tuple[_Group, ...]
    cohorts: tuple[tuple[int, tuple[str, ...]], ...]
    """The index of a group, and names of its parameters that have one step count and one dtype of state."""

    def __hash__(self) -> int:
        """Each step looks its program up by this, and the names are many."""
        return hash(tuple([(index, names[0], len(names)) for index, names in self.cohorts]))

    def names(self) -> list[str]:
        return [name for _, names in self.cohorts for name in names]

    def state_keys(self) -> list[StateKey]:
        return [(name, field) for index, names in self.cohorts for name in names for field in self.groups[index].fields]


class Optimizer:
    def __init__(self, model: UploadedModel, local: torch.optim.Optimizer) -> None:
        if type(local) not in EXPORTED_OPTIMIZERS:
            raise Unimplemented(f"the optimizer must be torch.optim's SGD, Adam or AdamW; got {type(local).__name__}")
        self.local = local
        self.state: dict[StateKey, Replica] = {}
        self.blanks: dict[StateKey, torch.Tensor] = {}
        """The local tensors of state that no step has used yet. The members of a group share them."""
        self._model = model
        self._unpublished: dict[StateKey, torch.Tensor] = {}
        """State that exists on the server, but that `local.state` gets only once a step has used it."""
        self._published: set[Update] = set()
        """Updates that are known to use none of that state."""
        self._steps: Replica | None = None
        self._settings: set[object] = set()
        self._snapshot = Snapshot((), ())
        self._refreshed_at = -1
        self._updates: dict[object, Update] = {}

    def names(self) -> list[list[str]]:
        """The names of each group's parameters."""
        names = {id(own): name for name, own in self._model.parameters.items() if not name.startswith(CAPTURED)}
        try:
            return [[names[id(own)] for own in group["params"]] for group in self.local.param_groups]
        except KeyError:
            fault = "the optimizer has a parameter that is neither the model's nor the loss's"
            raise InvalidArguments(f"{fault}: if it has been replaced, make a new optimizer and trainer") from None

    def is_current(self) -> bool:
        return self._refreshed_at == Clock.now and self._snapshot.holds()

    def refresh(self) -> None:
        """Sends what has changed locally in the optimizer's state. The model must have been uploaded."""
        if self.is_current():
            return
        local, session = self.local, self._model.session
        self._names = self.names()
        self._counts = StepCounts.of(local)
        tensors = dict(self._unpublished)
        for name in (name for names in self._names for name in names):
            for field, values in local.state.get(self._model.parameters[name], {}).items():
                if field in _FIELDS and values is not None:
                    tensors[name, field] = values
                    self._unpublished.pop((name, field), None)
                    self.blanks.pop((name, field), None)
        before = {key: own.remote for key, own in self.state.items()}
        state = {key: self._replica(key[0], own) for key, own in tensors.items() if key[0] in self._model.parameters}
        steps = Replica.of(self._counts.vector, session, DType.S64)
        _mirrors.check_in()
        _mirrors.upload(session, [*state.values(), steps])
        if steps is not self._steps or any(key not in state or state[key].remote is not before[key] for key in before):
            self._model.forget_programs()
        self.state, self._steps = state, steps
        self._updates.clear()
        lists = [group["params"] for group in local.param_groups]
        entries = [
            (vars(local), "state"),
            (vars(local), "param_groups"),
            *((own, "params") for own in local.param_groups),
        ]
        self._snapshot = Snapshot(entries, [local.param_groups, *lists, local.state, *local.state.values()])
        self._refreshed_at = Clock.now

    def plan(self, reached: frozenset[str]) -> Update:
        """The update for gradients of these parameters. It creates the state that they lack."""
        numbers = [tuple(_numbers(group).items()) for group in self.local.param_groups]
        if len(self._settings) <= _MAX_SETTINGS:
            self._settings.add(frozenset(numbers))
        groups = tuple(
            _Group(
                _state_fields(group),
                frozenset(filter(group.get, _FLAGS)),
                own if len(self._settings) <= _MAX_SETTINGS and not group.get("dampening") else None,
            )
            for group, own in zip(self.local.param_groups, numbers, strict=True)
        )
        if (update := self._updates.get((groups, reached, self._counts.cohorts))) is None:
            self._counts.split({self._position(name) for names in self._names for name in names if name in reached})
            cohorts = defaultdict(list)
            for index, names in enumerate(self._names):
                for name in filter(reached.__contains__, dict.fromkeys(names)):
                    cohorts[index, self._counts.cohorts[self._position(name)], self._state_desc(name).dtype].append(
                        name
                    )
            # The largest goes last, because the server can run only a program's last update in place.
            by_size = sorted(cohorts.items(), key=lambda cohort: sum(map(self._state_bytes, cohort[1])))
            update = Update(groups, tuple((index, tuple(names)) for (index, *_), names in by_size))
            self.create_state(update.state_keys())
            self._updates[groups, reached, self._counts.cohorts] = update
        return update

    def create_state(self, keys: Collection[StateKey]) -> None:
        """Makes zeros on the server for those that are missing. Their local memory is untouched until it is read."""
        if not (zeros := {key: self.zeros(key[0]) for key in keys if key not in self.state}):
            return
        _mirrors.wait_for(self._model.session)
        with torch.inference_mode(False):
            tensors = {
                key: self.blanks.setdefault(key, torch.empty_like(self._model.parameters[key[0]])) for key in zeros
            }
        replicas = {key: self._replica(key[0], tensor) for key, tensor in tensors.items()}
        _mirrors.check_in()
        for key, replica in replicas.items():
            replica.assume(zeros[key])
        self.state |= replicas
        self._unpublished |= tensors
        self._published.clear()

    def is_first_step(self, update: Update) -> bool:
        """Whether the update uses state that `local.state` does not have yet."""
        if not self._unpublished or update in self._published:
            return False
        if self._unpublished.keys().isdisjoint(update.state_keys()):
            self._published.add(update)
        return update not in self._published

    def publish(self, keys: Collection[StateKey]) -> None:
        """Puts new state in `local.state`, as PyTorch does at a parameter's first step."""
        for name, field in keys:
            if (tensor := self._unpublished.pop((name, field), None)) is not None:
                state = self.local.state[parameter := self._model.parameters[name]]
                self._counts.publish(parameter, state, has_step=field != "momentum_buffer")
                state[field] = tensor
                self.blanks.pop((name, field), None)

    def replicas(self) -> list[Replica]:
        return [*self.state.values(), *filter(None, [self._steps])]

    def written_by(self, update: Update) -> list[list[Replica]]:
        assert self._steps
        weights = [self._model.replicas[name] for name in update.names()]
        return [weights, [self._steps, *(self.state[key] for key in update.state_keys())]]

    def step_counts(self, names: Sequence[str]) -> list[int]:
        """0 for a parameter that is not the optimizer's."""
        counts, known = self._counts.vector.tolist(), set().union(*self._names)
        return [int(counts[self._position(name)]) if name in known else 0 for name in names]

    def set_step_counts(self, counts: Mapping[str, int]) -> None:
        for name in set().union(*self._names):
            self._counts.vector[self._position(name)] = counts[name]

    def zeros(self, name: str) -> AnyTensor:
        """A new tensor for state or gradients of this parameter."""
        return self._model.session._scope.run(Fill(dst=self._state_desc(name)), {})["dst"]

    def write(self, update: Update, gradients: Mapping[str, AnyTensor]) -> None:
        """Adds the update's ops to the program that is being traced."""
        assert self._steps
        steps, is_stepping = self._steps.remote, np.zeros(len(self._counts.positions), bool)
        self._widest = accumulator(*(gradient.dtype for gradient in gradients.values()))
        is_stepping[list(map(self._position, update.names()))] = True
        steps.assign(steps + is_stepping)
        for index, names in update.cohorts:
            group = update.groups[index]
            own = {name: -gradients[name] if "maximize" in group.flags else gradients[name] for name in names}
            write = self._write_formulas if group.numbers is None else self._write_primitive
            write(index, group, own, steps[self._position(names[0])])

    def _position(self, name: str) -> int:
        return self._counts.positions[id(self._model.parameters[name])]

    def _replica(self, name: str, state: torch.Tensor) -> Replica:
        desc = self._state_desc(name)
        if state.shape != desc.dims:
            raise InvalidArguments(f"{name} is {list(desc.dims)}, but its optimizer state is {list(state.shape)}")
        return Replica.of(state, self._model.session, desc.dtype, desc.format)

    def _write_primitive(self, index: int, group: _Group, gradients: dict[str, AnyTensor], step: AnyTensor) -> None:
        numbers: dict[str, Any] = dict(group.numbers or ())
        shared = {
            "learning_rate": self._fed(
                index, lambda own: own["lr"], MemoryDesc([1], self._state_desc(next(iter(gradients))).dtype)
            )
        }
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
                args |= {
                    f"weights{suffix}": self._model.replicas[name].remote,
                    f"diff_weights{suffix}": gradients[name],
                }
                args |= {field + suffix: self.state[name, field].remote for field in group.fields}
            self._model.session._scope.run(primitive, args)

    def _write_formulas(self, index: int, group: _Group, gradients: dict[str, AnyTensor], step: AnyTensor) -> None:
        rate, decay = (self._fed(index, lambda own, key=key: own[key]) for key in ("lr", "weight_decay"))  # type: ignore[misc]
        direction = (self._adam if "exp_avg" in group.fields else self._sgd)(index, group, step)
        for name, gradient in gradients.items():
            weights = self._model.replicas[name].remote
            if "decoupled_weight_decay" in group.flags:
                weights.assign(weights - (direction(name, gradient) + weights * decay) * rate)
            else:
                weights.assign(weights - direction(name, weights * decay + gradient) * rate)

    def _sgd(self, index: int, group: _Group, step: AnyTensor) -> Callable[[str, AnyTensor], AnyTensor]:
        momentum = self._fed(index, lambda own: own["momentum"])
        share = functions.where(step > 1, self._fed(index, lambda own: 1 - own["dampening"]), 1.0)

        def direction(name: str, gradient: AnyTensor) -> AnyTensor:
            if not group.fields:
                return gradient
            running = self.state[name, "momentum_buffer"].remote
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
            mean, square, *largest = (self.state[name, field].remote for field in group.fields)
            mean.assign((gradient - mean) * shares[0] + mean)
            square.assign((gradient * gradient - square) * shares[1] + square)
            square = largest[0].assign(functions.maximum(largest[0], square)) if largest else square
            return mean / ((functions.sqrt(square / corrections[1]) + epsilon) * corrections[0])

        return direction

    def _fed(self, index: int, read: Callable[[Any], Any], desc: MemoryDesc | None = None) -> AnyTensor:
        """An input of the program, whose value is read from the parameter group at each step."""
        feed = Feed(desc or MemoryDesc([], self._widest), lambda: float(read(self.local.param_groups[index])))
        return self._model.session._scope.fed(feed)

    def _state_bytes(self, name: str) -> int:
        return self._state_desc(name).size_bytes

    def _state_desc(self, name: str) -> MemoryDesc:
        """The parameter's dims and layout, in f32, or in f64 for an f64 parameter."""
        desc = self._model.replicas[name].remote.desc
        return retyped(desc, accumulator(desc.dtype))


def _numbers(group: Mapping[str, Any]) -> dict[str, float]:
    """The group's hyperparameters other than the learning rate, under the primitive's names for them."""
    if "betas" in group:
        numbers = {"beta1": group["betas"][0], "beta2": group["betas"][1], "epsilon": group["eps"]}
    else:
        numbers = {"momentum": group["momentum"]}
    return {name: float(value) for name, value in (numbers | {"weight_decay": group["weight_decay"]}).items()}


def _state_fields(group: Mapping[str, Any]) -> tuple[str, ...]:
    if "betas" in group:
        return "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])
    return ("momentum_buffer",) if group["momentum"] else ()
