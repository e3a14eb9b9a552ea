"""A trainer's checkpoint: a safetensors file with `weights/NAME`, `optimizer/NAME/FIELD` and `optimizer/steps`.

No tensor of a session can have a name with a slash, so loading the file replaces none.
"""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest
from tensorwire_engine.wire.safetensors import Header

from .._io.files import read_header
from ._mirrors import Replica, WriteSet
from ._optimizer import Optimizer
from ._uploaded import CAPTURED, UploadedModel

_KEY, _VERSION = "tensorwire_torch", 1
_STEPS = "optimizer/steps"
_GENERATOR = "generator"


def save(path: str | os.PathLike[str], model: UploadedModel, optimizer: Optimizer, metadata: Mapping[str, str]) -> None:
    session = model.session
    replicas = _weights(model) | {f"optimizer/{name}/{field}": own for (name, field), own in optimizer.state.items()}
    steps = session.upload(np.array(optimizer.step_counts(_parameters(model)), np.int64))
    groups = [{key: own for key, own in group.items() if key != "params"} for group in optimizer.local.param_groups]
    record = {"version": _VERSION, **_identity(model, optimizer), "settings": groups}
    if not session._randomness.is_seeded:
        record[_GENERATOR] = base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode()
    tensors = {key: replica.remote for key, replica in replicas.items()} | {_STEPS: steps}
    session.save(path, tensors, metadata={**metadata, _KEY: json.dumps(record, default=float)})


def resume(path: str | os.PathLike[str], model: UploadedModel, optimizer: Optimizer) -> dict[str, str]:
    session, weights = model.session, _weights(model)
    try:
        with open(path, "rb") as file:
            record = _checked_record(read_header(file), model, optimizer)
        generator = _generator_in(record)
    except (InvalidArguments, MalformedRequest) as error:
        raise InvalidArguments(f"{os.fspath(path)}: {error.detail}") from None
    loaded = session.load(path)
    steps = dict(zip(_parameters(model), loaded.pop(_STEPS).numpy().tolist(), strict=True))
    saved = {_state_key(key): own for key, own in loaded.items() if key.startswith("optimizer/")}
    optimizer.create_state(saved.keys())

    def assign() -> None:
        for key, replica in weights.items():
            replica.remote.assign(loaded[key])
        for state_key, replica in optimizer.state.items():
            replica.remote.assign(saved.get(state_key, 0))

    session._scope.run_as_program(assign)
    WriteSet([*weights.values(), *optimizer.state.values()]).mark()
    session.wait()
    optimizer.publish([key for key in saved if steps[key[0]]])
    optimizer.set_step_counts(steps)
    for group, own in zip(optimizer.local.param_groups, record["settings"], strict=True):
        group.update({key: tuple(value) if key == "betas" else value for key, value in own.items()})
    if generator:
        torch.set_rng_state(generator.get_state())
        session._randomness.is_seeded = False
    return {key: value for key, value in loaded.metadata.items() if key != _KEY}


def _weights(model: UploadedModel) -> dict[str, Replica]:
    """A tied weight is there once, under its first name."""
    names = {replica: name for name, replica in reversed(model.replicas.items()) if not name.startswith(CAPTURED)}
    return {f"weights/{name}": model.replicas[name] for name in reversed(names.values())}


def _parameters(model: UploadedModel) -> list[str]:
    return [name for name in model.parameters if not name.startswith(CAPTURED)]


def _generator_in(record: Mapping[str, Any]) -> torch.Generator | None:
    """PyTorch's default generator as it was saved, if the run's dropout followed it."""
    if _GENERATOR not in record:
        return None
    try:
        return torch.Generator().set_state(torch.tensor(list(base64.b64decode(record[_GENERATOR])), dtype=torch.uint8))
    except (RuntimeError, TypeError, ValueError):
        raise InvalidArguments("the file is damaged: it has no valid state of PyTorch's random generator") from None


def _state_key(key: str) -> tuple[str, str]:
    name, _, field = key.removeprefix("optimizer/").rpartition("/")
    return name, field


def _identity(model: UploadedModel, optimizer: Optimizer) -> dict[str, Any]:
    kind = type(optimizer.local).__name__
    return {"optimizer": kind, "parameters": _parameters(model), "parameter groups": optimizer.names()}


def _checked_record(header: Header, model: UploadedModel, optimizer: Optimizer) -> Any:
    try:
        record = json.loads(header.metadata[_KEY])
        version, _ = record["version"], record["settings"]
    except (KeyError, TypeError, ValueError):
        raise InvalidArguments("the file is no checkpoint of a Trainer") from None
    if version != _VERSION:
        raise InvalidArguments(
            f"the checkpoint has version {version}, but this tensorwire reads {_VERSION}: upgrade it"
        )
    found = {entry.name: list(entry.dims) for entry in header.entries if entry.name.startswith("weights/")}
    wanted = {key: list(replica.remote.shape) for key, replica in _weights(model).items()}
    for key in wanted | found:
        if (there := found.get(key, "absent")) != (here := wanted.get(key, "absent")):
            raise InvalidArguments(f"{key.removeprefix('weights/')} is {there} in the checkpoint, but {here} here")
    for what, own in _identity(model, optimizer).items():
        if record.get(what) != own:
            raise InvalidArguments(f"the checkpoint and this trainer differ in their {what}")
    return record
