"""The methods of the gRPC service. Each takes one message, and gives the fields of its answer, or its bytes."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import TensorwireError

from ..auth.access import Tenant
from ..kserve import descriptions
from ..kserve.descriptions import Fields
from ..service import Service
from ..threads import QUICK_BYTES, in_turn, offload
from . import tensors

_QUICK_COPY_BYTES = 2**20


class Call(NamedTuple):
    service: Service
    tenant: Tenant
    received_bytes: int
    until_answered: ExitStack


async def infer(call: Call, request: Any) -> bytes:
    served = call.until_answered.enter_context(call.service.models.find(request.model_name, request.model_version))
    is_short = call.received_bytes <= QUICK_BYTES
    inference = await in_turn(call.tenant, lambda: tensors.inference_of(request, served), unless=is_short)
    deadline, descs = time.monotonic() + inference.timeout_seconds, inference.binary_inputs
    size = max(call.received_bytes, sum(desc.size_bytes for desc in descs.values()))
    call.until_answered.enter_context(call.tenant.holding(served.engine, size))
    arrays = await in_turn(call.tenant, lambda: tensors.inputs_of(request, descs), unless=is_short)
    outputs = await served.infer(arrays, inference.is_binary, deadline)
    size = sum(array.nbytes for array in outputs.values())
    check_limit("the size in bytes of the outputs", size, call.service.settings.max_grpc_bytes, "max_grpc_bytes")
    call.until_answered.enter_context(call.tenant.holding(served.engine, size))
    return await offload(lambda: tensors.response_of(request, served, outputs), unless=size <= _QUICK_COPY_BYTES)


async def server_liveness(call: Call, request: Any) -> Fields:
    return {"live": succeeds(call.service.check_alive)}


async def server_readiness(call: Call, request: Any) -> Fields:
    return {"ready": succeeds(call.service.check_ready)}


async def server_metadata(call: Call, request: Any) -> Fields:
    return descriptions.server_metadata()


async def model_readiness(call: Call, request: Any) -> Fields:
    return {"ready": succeeds(lambda: call.service.models.find(request.name, request.version).engine.check_running())}


async def model_metadata(call: Call, request: Any) -> Fields:
    return descriptions.model_metadata(call.service.models, request.name, request.version)


async def model_config(call: Call, request: Any) -> Fields:
    return {"config": descriptions.model_config(call.service.models.find(request.name, request.version))}


async def model_statistics(call: Call, request: Any) -> Fields:
    return descriptions.model_statistics(call.service.models, request.name, request.version)


async def model_index(call: Call, request: Any) -> Fields:
    return {"models": descriptions.repository_index(call.service.models, request.ready)}


async def load_model(call: Call, request: Any) -> Fields:
    call.tenant.check_manages_models()
    await call.service.models.load(request.model_name, tensors.parameters_of(request))
    return {}


async def unload_model(call: Call, request: Any) -> Fields:
    call.tenant.check_manages_models()
    await call.service.models.unload(request.model_name, tensors.parameters_of(request))
    return {}


def succeeds(check: Callable[[], None]) -> bool:
    try:
        check()
    except TensorwireError:
        return False
    return True


class Method(NamedTuple):
    answer: Callable[[Call, Any], Awaitable[Any]]
    request: str
    response: str


METHODS = {
    "ModelInfer": Method(infer, "InferRequest", "InferResponse"),
    "ServerLive": Method(server_liveness, "Empty", "LiveResponse"),
    "ServerReady": Method(server_readiness, "Empty", "ReadyResponse"),
    "ServerMetadata": Method(server_metadata, "Empty", "ServerMetadata"),
    "ModelReady": Method(model_readiness, "ModelRequest", "ReadyResponse"),
    "ModelMetadata": Method(model_metadata, "ModelRequest", "ModelMetadata"),
    "ModelConfig": Method(model_config, "ModelRequest", "ConfigResponse"),
    "ModelStatistics": Method(model_statistics, "ModelRequest", "StatisticsResponse"),
    "RepositoryIndex": Method(model_index, "IndexRequest", "IndexResponse"),
    "RepositoryModelLoad": Method(load_model, "RepositoryRequest", "Empty"),
    "RepositoryModelUnload": Method(unload_model, "RepositoryRequest", "Empty"),
}
