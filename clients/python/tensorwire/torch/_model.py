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
from ._export import Function
from ._resident import Resident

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
    `dtype` is that of the products, as under autocast.
    """
    remote = RemoteModel(Resident(session, {"model": model}, dtype, progress), choosing(model, outputs))
    remote._prepared(example_call(example_inputs))
    return remote


class RemoteModel:
    """What `load` gives. Call it as the model, whose train or eval mode it follows."""

    def __init__(self, resident: Resident, function: Function, evaluates: bool = False) -> None:
        self._resident, self._function, self._evaluates = resident, function, evaluates

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives PyTorch's tensors. With a tensor of the session among the inputs, it gives such tensors."""
        return self._prepared(Call(args, kwargs))()

    def state_dict(self) -> OrderedDict[str, Any]:
        """The model's, as the server has it. In train mode, calls change batch norm's running statistics."""
        return self._resident.state_dict(self._resident.root["model"])

    def __repr__(self) -> str:
        return f"<RemoteModel {type(self._resident.root['model']).__name__} in {self._resident.session}>"

    def _prepared(self, call: Call) -> Callable[[], Any]:
        resident = self._resident
        export = resident.export(self._function, call, evaluates=self._evaluates)
        run = resident.program(export, lambda *inputs: tuple(resident.write(export, inputs)), call)
        return lambda: export.shell.filled(iter(resident.delivered(run(), export.dtypes, call)))


def choosing(model: torch.nn.Module, outputs: Outputs) -> Function:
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
    """Of a mapping, a named tuple or a dataclass."""
    if isinstance(result, Mapping):
        return result
    return result._asdict() if hasattr(result, "_asdict") else vars(result) if is_dataclass(result) else {}
