"""What the server has, allows and does."""

import asyncio
from typing import Any

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from ..api import openapi
from ..api.call import SCOPE_KEY, ThisCall
from ..api.schemas import CacheInfo, EngineList, Health
from ..threads import offload
from . import make_router

router = make_router("server")


@router.get("/v1/engines", response_model=EngineList)
async def list_engines(call: ThisCall) -> dict[str, Any]:
    """The devices that the server can use."""
    return {"engines": await offload(call.service.engines.describe)}


@router.get("/v1/limits")
async def get_limits(call: ThisCall) -> dict[str, int | float | None]:
    """Each limit, by the name of its setting, and the caller's quotas. A `memory_limit` of null is 90% of a device."""
    limits = {
        name: value
        for name, value in call.service.settings
        if name.startswith(("max_", "min_")) or name.endswith(("_limit", "_capacity", "_seconds"))
    }
    return limits | {f"token_{name}": quota for name, quota in call.tenant.grant if name != "token"}


@router.get("/v1/cache", response_model=CacheInfo)
async def get_cache(call: ThisCall, engine: str | None = None) -> dict[str, int]:
    """The primitive cache's statistics: one engine's, or the sum over those in use."""
    service = call.service
    engines = service.engines_in_use() if engine is None else [await service.engine(engine)]
    caches = [engine.cache.statistics() for engine in engines]
    totals = {name: sum(cache[name] for cache in caches) for name in CacheInfo.__annotations__}
    return totals if engines else totals | {"capacity": service.settings.cache_capacity}


@router.get("/healthz")
async def health(request: Request) -> Health:
    """Fails once a device has died, which only a restart mends."""
    request.scope[SCOPE_KEY].service.check_alive()
    return {"status": "ok"}


@router.get("/readyz")
async def readiness(request: Request) -> Health:
    """Fails then too, and while the server is stopping."""
    service = request.scope[SCOPE_KEY].service
    service.check_alive()
    service.check_serving()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(call: ThisCall) -> Response:
    """In Prometheus' text format."""
    return Response(call.service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
async def openapi_document(request: Request) -> Response:
    state = request.app.state
    if not hasattr(state, "document"):
        state.document = asyncio.ensure_future(offload(lambda: openapi.document(request.app)))
    return JSONResponse(await state.document)


@router.get("/docs", include_in_schema=False)
async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="tensorwire")
