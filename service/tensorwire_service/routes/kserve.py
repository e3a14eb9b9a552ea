"""The routes under /v2. They follow KServe's document, and so are no part of ours."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from tensorwire_engine import __version__
from tensorwire_engine.onnx import Port

from ..api.call import ThisCall
from ..kserve.repository import Broken
from . import kserve_messages as messages
from .execute import DirectRoute

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

router = APIRouter(prefix="/v2", route_class=DirectRoute, include_in_schema=False)

_PLATFORM = "onnx_onnxv1"


def _of_a_model(method: str, suffix: str) -> Callable[[Endpoint], Endpoint]:
    """With its version and without."""

    def register(endpoint: Endpoint) -> Endpoint:
        for path in ("/models/{name}", "/models/{name}/versions/{version}"):
            router.add_api_route(path + suffix, endpoint, methods=[method])
        return endpoint

    return register


@_of_a_model("POST", "/infer")
async def infer(call: ThisCall, name: str, version: str | None = None) -> Response:
    served, deadline = call.service.models.find(name, version), call.deadline()
    inference, arrays = await messages.receive(call, served)
    deadline = min(deadline, time.monotonic() + inference.timeout_seconds)
    outputs = await served.batcher.infer(arrays, inference.is_binary.keys(), deadline)
    return await messages.answer(call, served, inference, outputs)


@_of_a_model("GET", "")
async def model_metadata(call: ThisCall, name: str, version: str | None = None) -> Response:
    served = call.service.models.find(name, version)

    def listed(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
        return [
            {"name": own, "datatype": messages.DATATYPES[port.dtype], "shape": _shape(port)}
            for own, port in ports.items()
        ]

    ports = {"inputs": listed(served.model.inputs), "outputs": listed(served.model.outputs)}
    return JSONResponse({"name": name, "versions": [served.version], "platform": _PLATFORM, **ports})


@_of_a_model("GET", "/config")
async def model_config(call: ThisCall, name: str, version: str | None = None) -> Response:
    """In Triton's terms, where the dims of a model that batches leave out the first."""
    served = call.service.models.find(name, version)
    batching = served.config.batching

    def listed(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
        return [
            {"name": own, "data_type": f"TYPE_{messages.DATATYPES[port.dtype]}", "dims": _shape(port)[bool(batching) :]}
            for own, port in ports.items()
        ]

    fields: dict[str, Any] = {"name": name, "platform": _PLATFORM, "backend": "tensorwire", "max_batch_size": 0}
    if batching:
        fields["max_batch_size"] = batching.max_batch_size
        fields["dynamic_batching"] = {"max_queue_delay_microseconds": round(batching.max_delay_seconds * 1e6)}
    return JSONResponse(fields | {"input": listed(served.model.inputs), "output": listed(served.model.outputs)})


@_of_a_model("GET", "/ready")
async def model_readiness(call: ThisCall, name: str, version: str | None = None) -> Response:
    call.service.models.find(name, version).engine.check_running()
    return JSONResponse({"name": name, "ready": True})


@_of_a_model("GET", "/stats")
async def model_statistics(call: ThisCall, name: str, version: str | None = None) -> Response:
    served = call.service.models.find(name, version)
    counts = {"inference_count": served.batcher.inferences, "execution_count": served.batcher.executions}
    return JSONResponse({"model_stats": [{"name": name, "version": served.version, **counts}]})


@router.post("/repository/index")
async def model_index(call: ThisCall) -> Response:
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
    extensions = ["binary_tensor_data", "model_configuration"]
    return JSONResponse({"name": "tensorwire", "version": __version__, "extensions": extensions})


@router.get("/health/live")
async def server_liveness(call: ThisCall) -> Response:
    call.service.check_alive()
    return JSONResponse({"live": True})


@router.get("/health/ready")
async def server_readiness(call: ThisCall) -> Response:
    """A broken model does not count, so that it cannot take the others out of service."""
    call.service.check_alive()
    return JSONResponse({"ready": True})


def _shape(port: Port) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in (["?"] if port.dims is None else port.dims)]


def _asks_for_ready(fields: object) -> bool:
    return isinstance(fields, dict) and fields.get("ready") is True
