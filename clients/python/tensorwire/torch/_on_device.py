"""`load` and `Trainer` for a model on the device, where they run the plain loop under `torch.compile`."""

from __future__ import annotations

import json
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .._session.session import Session
from . import _device
from ._device.memory import NAME
from ._device.operators import UPLOADS_OPERANDS
from ._device.randomness import GENERATOR
from ._dtypes import stored_as, to_torch
from ._export import Function
from ._uploaded import copied_state

_KEY = "tensorwire_device"
_NARROW = (torch.bfloat16, torch.float16)


def is_on_device(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and any(own.device.type == NAME for own in model.parameters())


class Compiled:
    """Calls a function of the model. Its results stay on the device if any input is there, and else come to the CPU."""

    def __init__(self, session: Session, function: Function, dtype: torch.dtype | None) -> None:
        if dtype not in (None, torch.float32, *_NARROW):
            raise InvalidArguments(f"dtype needs torch.float32, torch.bfloat16 or torch.float16; got {dtype}")
        self._session, self._narrow = session, dtype if dtype in _NARROW else None
        _device.device(session)
        self._function = torch.compile(function, backend=NAME)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return brought_back(self.on_device(args, kwargs), (args, kwargs))

    def on_device(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        device = _device.device(self._session)
        inputs = tree_map_only((torch.Tensor, np.ndarray), lambda own: torch.as_tensor(own).to(device), (args, kwargs))
        with _as_if_exported(), torch.autocast(NAME, self._narrow, enabled=self._narrow is not None):
            results = self._function(*inputs)
        return tree_map_only(torch.Tensor, lambda own: own.float() if own.dtype is self._narrow else own, results)


@contextmanager
def _as_if_exported() -> Iterator[None]:
    """An export notices a new hook, and takes CPU tensors from a closure. Dynamo and the device have to be told to."""
    token = UPLOADS_OPERANDS.set(True)
    try:
        with (
            torch._dynamo.config.patch(skip_nnmodule_hook_guards=False),
            torch._functorch.config.patch(fake_tensor_prefer_device_type=NAME),
        ):
            yield
    finally:
        UPLOADS_OPERANDS.reset(token)


def brought_back(results: Any, inputs: Any) -> Any:
    if any(isinstance(own, torch.Tensor) and own.device.type == NAME for own in tree_leaves(inputs)):
        return results
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


class Loop:
    """The methods of `Trainer`. A model that was on the CPU moves to the device, and back when the session closes."""

    def __init__(
        self,
        session: Session,
        modules: torch.nn.ModuleDict,
        functions: tuple[Function, Function],
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`functions` give the loss and the prediction."""
        self._session, self._modules, self._local_optimizer, self._max_grad_norm = (
            session,
            modules,
            optimizer,
            max_grad_norm,
        )
        self._compiled_loss, self._prediction = (Compiled(session, own, dtype) for own in functions)
        self._norm: torch.Tensor | None = None
        if not is_on_device(modules["model"]):
            references = [weakref.ref(own) for own in (optimizer, *modules.values())]
            session._before_close.append(lambda: _move([own() for own in references], "cpu"))
        _move([optimizer, *modules.values()], NAME)

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        losses = []

        def closure() -> Any:
            self._local_optimizer.zero_grad()
            with _as_if_exported(), torch.enable_grad():
                losses.append(self._compiled_loss.on_device(args, kwargs))
                losses[-1].backward()
            if self._max_grad_norm is not None:
                parameters = [own for group in self._local_optimizer.param_groups for own in group["params"]]
                self._norm = torch.nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)
            return losses[-1]

        self._local_optimizer.step(closure)
        self._modules.zero_grad()
        return brought_back(losses[0].detach(), (args, kwargs))

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        remedy = "call backward() on each micro-batch in a loop of your own"
        raise Unimplemented(f"accumulate needs a model on the CPU, and SGD, Adam or AdamW: on the device, {remedy}")

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return self._compiled_loss(args, kwargs)

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return self._prediction(args, kwargs)

    def grad_norm(self) -> float:
        if self._norm is None:
            raise InvalidArguments("there is a norm only after a step, and with a max_grad_norm")
        return float(self._norm)

    def state_dict(self, module: torch.nn.Module | None = None) -> OrderedDict[str, Any]:
        return copied_state(self._modules["model"] if module is None else module)

    def save(self, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None) -> None:
        tensors: dict[str, Any] = {}

        def stored(tensor: torch.Tensor) -> str:
            tensors[name := f"state/{len(tensors)}"] = self._session.upload(tensor.cpu(), dtype=stored_as(tensor.dtype))
            return name

        state = [self._modules.state_dict(), self._local_optimizer.state_dict(), torch.get_rng_state(), GENERATOR.state]
        record = json.dumps([type(self._local_optimizer).__name__, _encoded(state, stored)])
        self._session.save(path, tensors, metadata={**(metadata or {}), _KEY: record})

    def resume(self, path: str | os.PathLike[str]) -> dict[str, str]:
        loaded = self._session.load(path)
        try:
            kind, encoded = json.loads(loaded.metadata[_KEY])
            weights, optimizer, of_cpu, of_device = _decoded(encoded, loaded)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InvalidArguments(f"{os.fspath(path)}: the file is no checkpoint of a Trainer on the device") from None
        finally:
            for tensor in loaded.values():
                tensor.free()
        found, wanted = (tree_map(_shape, dict(own)) for own in (weights, self._modules.state_dict()))
        if kind != type(self._local_optimizer).__name__ or found != wanted:
            raise InvalidArguments(f"{os.fspath(path)}: the checkpoint has another optimizer or other weights")
        self._local_optimizer.load_state_dict(optimizer)
        self._modules.load_state_dict(weights)
        torch.set_rng_state(of_cpu)
        GENERATOR.state = of_device
        return {key: value for key, value in loaded.metadata.items() if key != _KEY}

    def __repr__(self) -> str:
        return f"<Trainer of {type(self._modules['model']).__name__} on the device of {self._session}>"

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self._modules.modules()}
        try:
            for module in modes:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _move(owners: Sequence[Any], device: str) -> None:
    """The first is the optimizer, whose state follows its parameters when it is loaded again. Any may be None."""
    optimizer, *modules = owners
    for module in modules:
        if module is not None:
            module.to(device)
    if optimizer is not None and optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


def _encoded(value: Any, stored: Callable[[torch.Tensor], str]) -> Any:
    """As JSON, in which each container and tensor is a list that starts with its kind."""
    if isinstance(value, torch.Tensor):
        return ["tensor", stored(value), str(value.dtype).removeprefix("torch.")]
    if isinstance(value, Mapping):
        return ["dict", *(_encoded(pair, stored) for pair in value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *(_encoded(own, stored) for own in value)]
    return value


def _decoded(value: Any, tensors: Mapping[str, Any]) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind == "tensor":
        return to_torch(tensors[parts[0]].numpy(), getattr(torch, parts[1]))
    return {"dict": dict, "list": list, "tuple": tuple}[kind](_decoded(own, tensors) for own in parts)
