"""A trainer's checkpoint: a safetensors file with `weights/NAME`, `optimizer/NAME/FIELD` and `optimizer/steps`.

No tensor of a session can have a name with a slash, so loading the file replaces none.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest
from tensorwire_engine.wire.safetensors import Header

from .._core.scope import AnyTensor
from .._io.files import read_header
from ._optimizer import Optimizer
from ._resident import Resident

_KEY, _VERSION = "tensorwire_torch", 1
_STEPS = "optimizer/steps"


def save(path: str | os.PathLike[str], resident: Resident, optimizer: Optimizer, metadata: Mapping[str, str]) -> None:
    tensors = _weights(resident) | {f"optimizer/{name}/{field}": own for (name, field), own in optimizer.state.items()}
    groups = [{key: own for key, own in group.items() if key != "params"} for group in optimizer.local.param_groups]
    record = {"version": _VERSION, **_identity(resident, optimizer), "settings": groups}
    own_metadata = {_KEY: json.dumps(record, default=float)}
    resident.session.save(path, tensors | {_STEPS: optimizer.steps}, metadata={**metadata, **own_metadata})


def resume(path: str | os.PathLike[str], resident: Resident, optimizer: Optimizer) -> dict[str, str]:
    session, weights = resident.session, _weights(resident)
    try:
        with open(path, "rb") as file:
            settings = _checked_settings(read_header(file), resident, optimizer)
    except (InvalidArguments, MalformedRequest) as error:
        raise InvalidArguments(f"{os.fspath(path)}: {error.detail}") from None
    loaded = session.load(path)
    steps = loaded.pop(_STEPS).numpy().tolist()
    saved = {_state_key(key): own for key, own in loaded.items() if key.startswith("optimizer/")}
    fresh = {key: optimizer.zeros(key[0]) for key in saved.keys() - optimizer.state.keys()}

    def assign() -> None:
        for key, tensor in weights.items():
            tensor.assign(loaded[key])
        for state_key, tensor in (optimizer.state | fresh).items():
            tensor.assign(saved.get(state_key, 0))

    session._scope.together(assign)
    session.wait()
    optimizer.state |= fresh
    optimizer.count_from(steps)
    for group, own in zip(optimizer.local.param_groups, settings, strict=True):
        group.update({key: tuple(value) if key == "betas" else value for key, value in own.items()})
    return {key: value for key, value in loaded.metadata.items() if key != _KEY}


def _weights(resident: Resident) -> dict[str, AnyTensor]:
    """A tied one is there once, under its first name."""
    names = {id(tensor): name for name, tensor in reversed(resident.weights.items())}
    return {f"weights/{name}": resident.weights[name] for name in reversed(names.values())}


def _state_key(key: str) -> tuple[str, str]:
    name, _, field = key.removeprefix("optimizer/").rpartition("/")
    return name, field


def _identity(resident: Resident, optimizer: Optimizer) -> dict[str, Any]:
    kind = type(optimizer.local).__name__
    return {"optimizer": kind, "parameters": list(resident.parameters), "parameter groups": optimizer.names()}


def _checked_settings(header: Header, resident: Resident, optimizer: Optimizer) -> Any:
    try:
        record = json.loads(header.metadata[_KEY])
        version, settings = record["version"], record["settings"]
    except (KeyError, TypeError, ValueError):
        raise InvalidArguments("the file is no checkpoint of a Trainer") from None
    if version != _VERSION:
        raise InvalidArguments(
            f"the checkpoint has version {version}, but this tensorwire reads {_VERSION}: upgrade it"
        )
    found = {entry.name: list(entry.dims) for entry in header.entries if entry.name.startswith("weights/")}
    wanted = {key: list(tensor.shape) for key, tensor in _weights(resident).items()}
    for key in wanted | found:
        if (there := found.get(key, "absent")) != (here := wanted.get(key, "absent")):
            raise InvalidArguments(f"{key.removeprefix('weights/')} is {there} in the checkpoint, but {here} here")
    for what, own in _identity(resident, optimizer).items():
        if record.get(what) != own:
            raise InvalidArguments(f"the checkpoint and this trainer differ in their {what}")
    return settings
