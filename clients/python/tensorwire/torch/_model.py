"""`load`: a PyTorch model that runs on a server."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments, brief

from .._session.session import Session
from ._calls import Call, example_call
from ._export import Export, Function
from ._mirrors import LOCK
from ._on_device import Compiled, is_on_device
from ._queued import Queued
from ._results import refusing_gradients
from ._uploaded import UploadedModel, copied_state

Outputs = str | Sequence[str] | Callable[[Any], Any] | None


def load(
    session: Session,
    model: torch.nn.Module,
    example_inputs: Any,
    *,
    outputs: Outputs = None,
    dtype: torch.dtype | None = None,
    progress: bool = True,
) -> RemoteModel:
    """Uploads the model's weights, and builds its program for inputs like these: a tensor, a tuple, or keywords.

    `outputs` keeps one of the model's outputs by name, several as a dict, or what a function makes of them all.
    `dtype` turns on mixed precision, as autocast does. Later changes to the model reach the server by themselves.
    """
    if is_on_device(model):
        return _DeviceModel(model, Compiled(session, choosing(model, outputs), dtype))
    remote = RemoteModel(UploadedModel(session, {"model": model}, dtype, progress), choosing(model, outputs))
    with LOCK:
        remote._prepare(example_call(example_inputs))
    return remote


class RemoteModel:
    """What `load` gives. Call it as the model, whose weights, attributes and train or eval mode it follows."""

    def __init__(self, model: UploadedModel, function: Function, evaluates: bool = False) -> None:
        """With `evaluates`, calls run in eval mode, and the weights count as needing no gradient."""
        self._model, self._function, self._evaluates = model, function, evaluates

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives PyTorch's tensors. With a tensor of the session among the inputs, it gives such tensors."""
        model, call = self._model, Call(args, kwargs)
        with LOCK:
            if repeated := model.repeat(self._function, call, self._evaluates):
                export, queued = repeated
            else:
                export, queue = self._prepare(call)
                queued = queue()
        results = queued.results(call)
        if torch.is_grad_enabled():
            results = refusing_gradients(results, call.originals, model.is_trainable and not self._evaluates)
        return export.structure.filled(iter(results))

    def state_dict(self) -> OrderedDict[str, Any]:
        """A copy of the model's `state_dict()`, which later calls leave alone."""
        return copied_state(self._model.root["model"])

    def __repr__(self) -> str:
        return f"<RemoteModel {type(self._model.root['model']).__name__} in {self._model.session}>"

    def _prepare(self, call: Call) -> tuple[Export, Callable[[], Queued]]:
        model = self._model
        export = model.export(self._function, call, evaluates=self._evaluates)
        return export, model.program(export, lambda *inputs: model.write(export, inputs)[:2], export, call)


class _DeviceModel(RemoteModel):
    def __init__(self, model: torch.nn.Module, compiled: Compiled) -> None:
        self._module, self._compiled = model, compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(args, kwargs)

    def state_dict(self) -> OrderedDict[str, Any]:
        return copied_state(self._module)

    def __repr__(self) -> str:
        return f"<RemoteModel {type(self._module).__name__} on the device>"


def choosing(model: torch.nn.Module, outputs: Outputs) -> Function:
    """The function that calls the model, and keeps the chosen outputs."""
    choose = outputs if callable(outputs) else partial(_chosen, outputs)
    return lambda args, kwargs: choose(model(*args, **kwargs))


def _chosen(names: str | Sequence[str] | None, result: Any) -> Any:
    if names is None:
        return result
    if not isinstance(names, str):
        return {name: _chosen(name, result) for name in names}
    fields = fields_of(result)
    if names not in fields:
        remedy = (
            f"it has {', '.join(map(str, fields))}"
            if fields
            else "its outputs have no names, so choose with a function"
        )
        raise InvalidArguments(f"outputs: the model gives no {brief(names)}; {remedy}")
    return fields[names]


def fields_of(result: Any) -> Mapping[str, Any]:
    """The named parts of a mapping, a named tuple or a dataclass. Anything else has none."""
    if isinstance(result, Mapping):
        return result
    return result._asdict() if hasattr(result, "_asdict") else vars(result) if is_dataclass(result) else {}
