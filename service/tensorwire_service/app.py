"""Assembles the FastAPI application from the routes and the middleware."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tensorwire_engine import __version__
from tensorwire_engine.core.errors import MalformedRequest, NotFound

from .api.gate import Gate
from .http.problems import problem
from .routes import checkpoint, execute, groups, kserve, openai, primitives, server, sessions, streams, tensors
from .service import Service


def create_app(service: Service) -> FastAPI:
    # Routes are tried in order, so the busiest come first.
    modules = (execute, kserve, openai, tensors, primitives, sessions, streams, groups, checkpoint, server)
    app = FastAPI(
        title="tensorwire",
        summary="Deep-learning primitives as a network service",
        version=__version__,
        routes=[route for module in modules for route in module.router.routes],
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route, RequestValidationError: _bad_parameter},
    )
    app.add_middleware(execute.Shortcut, routes=[*execute.router.routes, *kserve.INFER_ROUTES])
    app.add_middleware(Gate, service=service)
    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    if error.status_code != 405:
        return problem(NotFound("there is no such route; /docs lists them"), path=request.scope["path"])
    path = request.scope["route"].path
    allowed = ", ".join(method for route in request.app.routes if route.path == path for method in route.methods)
    response = problem(MalformedRequest(f"{path} takes {allowed}; got {request.method}"), 405, path)
    response.headers["Allow"] = allowed
    return response


async def _bad_parameter(request: Request, error: RequestValidationError) -> Response:
    causes = "; ".join(f"{' '.join(map(str, cause['loc']))}: {cause['msg']}" for cause in error.errors())
    return problem(MalformedRequest(causes), path=request.scope["path"])
