"""What the protocol says about the server and its models. REST sends these as JSON, and gRPC as messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorwire_engine import __version__
from tensorwire_engine.onnx import Port

from .loading import Unready
from .repository import Repository
from .served import Served
from .signature import DATATYPES, shape_of

Fields = dict[str, Any]

_EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "statistics",
]


def server_metadata() -> Fields:
    return {"name": "tensorwire", "version": __version__, "extensions": _EXTENSIONS}


def model_metadata(models: Repository, name: str, version: str | None) -> Fields:
    def listed(ports: Mapping[str, Port]) -> list[Fields]:
        return [
            {"name": own, "datatype": DATATYPES[port.dtype], "shape": shape_of(port)} for own, port in ports.items()
        ]

    served = models.find(name, version)
    return {
        "name": name,
        "versions": [version] if version else [own.version for own in models.ready_versions(name)],
        "platform": served.platform,
        "inputs": listed(served.signature.inputs),
        "outputs": listed(served.signature.outputs),
    }


def model_config(served: Served) -> Fields:
    """In Triton's terms, in which dims leave out the batch axis if `max_batch_size` is set."""
    signature = served.signature
    fields = {"name": served.name, "platform": served.platform, "max_batch_size": signature.max_batch_size}
    fields |= served.scheduling()

    def listed(ports: Mapping[str, Port]) -> list[Fields]:
        start = bool(fields["max_batch_size"])
        return [
            {"name": name, "data_type": f"TYPE_{DATATYPES[port.dtype]}", "dims": shape_of(port)[start:]}
            for name, port in ports.items()
        ]

    return fields | {"input": listed(signature.inputs), "output": listed(signature.outputs)}


def model_statistics(models: Repository, name: str | None, version: str | None) -> Fields:
    """Without a version, those of every version. Without a name, those of every model."""
    if name:
        found = models.find(name, version)
        chosen = [found] if version else models.ready_versions(name)
    else:
        chosen = [model for model in models if isinstance(model, Served)]
    return {"model_stats": [{"name": own.name, "version": own.version} | own.statistics.to_json() for own in chosen]}


def repository_index(models: Repository, only_ready: bool) -> list[Fields]:
    return [
        {"name": model.name, "version": model.version}
        | ({"state": "UNAVAILABLE", "reason": model.reason} if isinstance(model, Unready) else {"state": "READY"})
        for model in models
        if not (only_ready and isinstance(model, Unready))
    ]
