"""Routes about the server itself: engines, limits, health, metrics and documentation."""

import asyncio
from functools import cache
from importlib import resources
from typing import Any

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from tensorwire_engine.compiler.limits import Percentage
from tensorwire_engine.core.errors import NotFound

from ..api import openapi
from ..api.call import SCOPE_KEY, ThisCall
from ..api.schemas import CacheInfo, EngineList, Health
from ..threads import offload
from . import make_router

router = make_router("server")

_SWAGGER_ASSETS = {
    "swagger-ui-bundle.js": "text/javascript",
    "swagger-ui.css": "text/css",
    "favicon-32x32.png": "image/png",
}


@router.get("/v1/engines", response_model=EngineList)
async def list_engines(call: ThisCall) -> dict[str, Any]:
    """The devices that the server can use."""
    return {"engines": await offload(call.service.engines.describe)}


@router.get("/v1/limits")
async def get_limits(call: ThisCall) -> dict[str, int | float | str | None]:
    """Each limit, by the name of its setting, and the caller's quotas. `memory_limit` may be "80%"; null is 90%."""
    limits = {
        name: str(value) if isinstance(value, Percentage) else value
        for name, value in call.service.settings
        if name.startswith(("max_", "min_")) or name.endswith(("_limit", "_capacity", "_seconds"))
    }
    return limits | {
        f"token_{name}": quota for name, quota in call.tenant.grant if name not in ("token", "manage_models")
    }


@router.get("/v1/cache", response_model=CacheInfo)
async def get_cache(call: ThisCall, engine: str | None = None) -> dict[str, int]:
    """The primitive cache's statistics: one engine's, or the sum over those in use."""
    service = call.service
    engines = service.engines_in_use() if engine is None else [await service.engine(engine)]
    caches = [engine.cache.statistics() for engine in engines]
    totals = {name: sum(cache[name] for cache in caches) for name in CacheInfo.__annotations__}
    return totals if engines else totals | {"capacity": service.settings.cache_capacity}


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def health(request: Request) -> Health:
    """Fails once a device has died, which only a restart fixes."""
    request.scope[SCOPE_KEY].service.check_alive()
    return {"status": "ok"}


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz")
async def readiness(request: Request) -> Health:
    """Fails once a device has died, while the server is stopping, and if it has models but all failed to load."""
    request.scope[SCOPE_KEY].service.check_ready()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(call: ThisCall) -> Response:
    """The server's metrics, in Prometheus' text format."""
    return Response(call.service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", include_in_schema=False)
async def openapi_document(request: Request) -> Response:
    state = request.app.state
    if not hasattr(state, "document"):
        state.document = asyncio.ensure_future(offload(lambda: openapi.document(request.app)))
    return JSONResponse(await state.document)


@router.get("/docs", include_in_schema=False)
async def docs() -> Response:
    """Swagger UI. The server supplies all its files, by relative URLs, so it works offline and behind a path prefix."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="tensorwire",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/{name}", include_in_schema=False)
async def docs_asset(name: str) -> Response:
    if name not in _SWAGGER_ASSETS:
        raise NotFound("there is no such route; /docs lists them")
    return Response(await offload(lambda: _swagger_asset(name)), media_type=_SWAGGER_ASSETS[name])


@cache
def _swagger_asset(name: str) -> bytes:
    return (resources.files("fastapi_swagger.resources") / name).read_bytes()
