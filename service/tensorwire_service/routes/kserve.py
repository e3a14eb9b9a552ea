"""The routes of the KServe v2 REST protocol, with Triton's extensions."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from tensorwire_engine.core.errors import from_validation

from ..api.call import Call, ThisCall
from ..api.openapi import BYTES, DEADLINE, JSON_LENGTH, named, takes
from ..http import media
from ..kserve import descriptions
from . import kserve_messages as messages
from . import make_router
from .execute import DirectRoute

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

router = make_router("kserve", "/v2", DirectRoute)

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
    served, deadline = call.until_answered.enter_context(call.service.models.find(name, version)), call.deadline()
    inference, arrays = await messages.receive(call, served)
    deadline = min(deadline, time.monotonic() + inference.timeout_seconds)
    return await messages.answer(call, served, inference, await served.infer(arrays, inference.is_binary, deadline))


INFER_ROUTES = tuple(router.routes)


@router.get("/models/stats")
async def all_model_statistics(call: ThisCall) -> Response:
    """The statistics of every model that is ready."""
    return JSONResponse(descriptions.model_statistics(call.service.models, None, None))


@router.get("/models")
async def list_kserve_models(call: ThisCall) -> Response:
    """The names of the models that are ready."""
    ready = descriptions.repository_index(call.service.models, only_ready=True)
    return JSONResponse({"models": sorted({model["name"] for model in ready})})


@_model_route("GET", "")
async def model_metadata(call: ThisCall, name: str, version: str | None = None) -> Response:
    """The model's versions, inputs and outputs. A size that varies is -1."""
    return JSONResponse(descriptions.model_metadata(call.service.models, name, version))


@_model_route("GET", "/config")
async def model_config(call: ThisCall, name: str, version: str | None = None) -> Response:
    """The configuration in Triton's terms, in which dims leave out the batch axis if `max_batch_size` is set."""
    return JSONResponse(descriptions.model_config(call.service.models.find(name, version)))


@_model_route("HEAD", "/ready", include_in_schema=False)
@_model_route("GET", "/ready")
async def model_readiness(call: ThisCall, name: str, version: str | None = None) -> Response:
    """Fails, with the reason, if the model did not load or its device has died."""
    call.service.models.find(name, version).engine.check_running()
    return JSONResponse({"name": name, "ready": True})


@_model_route("GET", "/stats")
async def model_statistics(call: ThisCall, name: str, version: str | None = None) -> Response:
    """For each version, the counts and times of its requests and batches, as Triton gives them."""
    return JSONResponse(descriptions.model_statistics(call.service.models, name, version))


@router.post("/repository/index")
async def model_index(call: ThisCall) -> Response:
    """The state of each version of each model. The body `{"ready": true}` leaves out those that did not load."""
    only_ready = (await _options(call)).ready
    return JSONResponse(descriptions.repository_index(call.service.models, only_ready))


@router.post("/repository/models/{name}/load")
async def load_model(call: ThisCall, name: str) -> Response:
    """Loads the model from the folder. The old version serves until the new one is ready, and if that fails."""
    call.tenant.check_manages_models()
    await call.service.models.load(name, (await _options(call)).parameters)
    return JSONResponse({"name": name, "load": True})


@router.post("/repository/models/{name}/unload")
async def unload_model(call: ThisCall, name: str) -> Response:
    """Frees the model once its requests in flight are answered. It stays unloaded until it is loaded by request."""
    call.tenant.check_manages_models()
    await call.service.models.unload(name, (await _options(call)).parameters)
    return JSONResponse({"name": name, "unload": True})


@router.get("")
async def server_metadata(call: ThisCall) -> Response:
    """The server's name, version and protocol extensions."""
    return JSONResponse(descriptions.server_metadata())


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def server_liveness(call: ThisCall) -> Response:
    """Fails once a device has died, and while the server is stopping."""
    call.service.check_alive()
    return JSONResponse({"live": True})


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready")
async def server_readiness(call: ThisCall) -> Response:
    """Like liveness, but also fails if the server has models and all of them failed to load."""
    call.service.check_ready()
    return JSONResponse({"ready": True})


class _Options(BaseModel):
    """The body of a request about the repository."""

    ready: bool = False
    parameters: dict[str, Any] = {}


async def _options(call: Call) -> _Options:
    try:
        return _Options() if await call.body.is_empty() else await call.json(_Options.model_validate)
    except ValidationError as error:
        raise from_validation(error) from None
