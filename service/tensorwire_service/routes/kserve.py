"""The routes of the KServe v2 REST protocol, with Triton's extensions for configuration and statistics."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fastapi import Response
from fastapi.responses import JSONResponse

from tensorwire_engine import __version__
from tensorwire_engine.onnx import Port

from ..api.call import ThisCall
from ..api.openapi import BYTES, DEADLINE, JSON_LENGTH, named, takes
from ..http import media
from ..kserve.repository import Broken
from ..kserve.signature import DATATYPES, shape_of
from . import kserve_messages as messages
from . import make_router
from .execute import DirectRoute

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

router = make_router("kserve", "/v2", DirectRoute)

_PLATFORM = "onnx_onnxv1"


_EXAMPLE = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}
_INFERENCE = {media.JSON: named("InferenceRequest") | {"example": _EXAMPLE}, media.RAW: BYTES}


def _model_route(method: str, suffix: str, **options: Any) -> Callable[[Endpoint], Endpoint]:
    """Registers an endpoint under a model's name, both with and without a version."""

    def register(endpoint: Endpoint) -> Endpoint:
        for path, ending in (("/models/{name}", ""), ("/models/{name}/versions/{version}", "_of_version")):
            name = endpoint.__name__ + ending
            router.add_api_route(path + suffix, endpoint, methods=[method], name=name, **options)
        return endpoint

    return register


@_model_route(
    "POST",
    "/infer",
    responses={200: {"content": {media.RAW: BYTES}}},
    openapi_extra=takes(_INFERENCE, headers=(JSON_LENGTH, DEADLINE)),
)
async def infer(call: ThisCall, name: str, version: str | None = None) -> Response:
    """Runs the model. Without a version, the highest one that is served answers."""
    served, deadline = call.service.models.find(name, version), call.deadline()
    inference, arrays = await messages.receive(call, served)
    deadline = min(deadline, time.monotonic() + inference.timeout_seconds)
    outputs = await served.batcher.infer(served.signature.to_model(arrays), inference.is_binary.keys(), deadline)
    return await messages.answer(call, served, inference, served.signature.from_model(outputs))


@_model_route("GET", "")
async def model_metadata(call: ThisCall, name: str, version: str | None = None) -> Response:
    """The model's versions, inputs and outputs. A size that varies is -1."""
    served = call.service.models.find(name, version)
    versions = [version] if version else [own.version for own in call.service.models.ready_versions(name)]

    def listed(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
        return [
            {"name": own, "datatype": DATATYPES[port.dtype], "shape": shape_of(port)} for own, port in ports.items()
        ]

    ports = {"inputs": listed(served.signature.inputs), "outputs": listed(served.signature.outputs)}
    return JSONResponse({"name": name, "versions": versions, "platform": _PLATFORM, **ports})


@_model_route("GET", "/config")
async def model_config(call: ThisCall, name: str, version: str | None = None) -> Response:
    """The configuration in Triton's terms, in which dims leave out the batch axis if `max_batch_size` is set."""
    served = call.service.models.find(name, version)
    batching = served.config.batching
    max_batch_size = (batching or served.signature).max_batch_size

    def listed(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
        return [
            {"name": own, "data_type": f"TYPE_{DATATYPES[port.dtype]}", "dims": shape_of(port)[bool(max_batch_size) :]}
            for own, port in ports.items()
        ]

    fields: dict[str, Any] = {
        "name": name,
        "platform": _PLATFORM,
        "backend": "tensorwire",
        "max_batch_size": max_batch_size,
    }
    if batching:
        fields["dynamic_batching"] = {"max_queue_delay_microseconds": round(batching.max_delay_seconds * 1e6)}
    return JSONResponse(fields | {"input": listed(served.signature.inputs), "output": listed(served.signature.outputs)})


@_model_route("HEAD", "/ready", include_in_schema=False)
@_model_route("GET", "/ready")
async def model_readiness(call: ThisCall, name: str, version: str | None = None) -> Response:
    """Fails, with the reason, if the model did not load or its device has died."""
    call.service.models.find(name, version).engine.check_running()
    return JSONResponse({"name": name, "ready": True})


@_model_route("GET", "/stats")
async def model_statistics(call: ThisCall, name: str, version: str | None = None) -> Response:
    """For each version, the rows (`inference_count`) and the batches (`execution_count`) that have run."""
    chosen = call.service.models.find(name, version)
    statistics = [
        {"name": name, "version": served.version}
        | {"inference_count": served.batcher.inferences, "execution_count": served.batcher.executions}
        for served in ([chosen] if version else call.service.models.ready_versions(name))
    ]
    return JSONResponse({"model_stats": statistics})


@router.post("/repository/index")
async def model_index(call: ThisCall) -> Response:
    """The state of each version of each model. The body `{"ready": true}` leaves out those that did not load."""
    only_ready = not await call.body.is_empty() and await call.json(_asks_for_ready)
    return JSONResponse(
        [
            {"name": model.name, "version": model.version}
            | ({"state": "UNAVAILABLE", "reason": model.reason} if isinstance(model, Broken) else {"state": "READY"})
            for model in call.service.models
            if not (only_ready and isinstance(model, Broken))
        ]
    )


@router.get("")
async def server_metadata(call: ThisCall) -> Response:
    """The server's name, version and protocol extensions."""
    extensions = ["binary_tensor_data", "model_configuration"]
    return JSONResponse({"name": "tensorwire", "version": __version__, "extensions": extensions})


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def server_liveness(call: ThisCall) -> Response:
    """Fails once a device has died, and while the server is stopping."""
    call.service.check_alive()
    return JSONResponse({"live": True})


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready")
async def server_readiness(call: ThisCall) -> Response:
    """The same as liveness. A model that did not load does not count, so it cannot take the others out of service."""
    call.service.check_alive()
    return JSONResponse({"ready": True})


def _asks_for_ready(fields: object) -> bool:
    return isinstance(fields, dict) and fields.get("ready") is True
