"""Assembles the FastAPI application from the routes and the middleware."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorwire_engine import __version__
from tensorwire_engine.core.errors import MalformedRequest, NotFound

from .api.gate import Gate
from .http.problems import problem
from .routes import Route, checkpoint, execute, groups, kserve, openai, primitives, server, sessions, streams, tensors
from .service import Service

_FOUND = "tensorwire.found"
"""The ASGI scope's key for what the router would add to it."""


class _App(FastAPI):
    """Calls the busiest routes itself, which saves each call the layers of FastAPI's middleware and router."""

    _shortcuts: Sequence[tuple[Route, Gate]] = ()

    def add_shortcuts(self, routes: Iterable[BaseRoute], service: Service) -> None:
        self._shortcuts = [(route, Gate(_as_app(route), service)) for route in routes if isinstance(route, Route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route, gate in self._shortcuts:
            match, scope[_FOUND] = route.matches(scope)
            if match is Match.FULL:
                return await gate(scope, receive, send)
        return await super().__call__(scope, receive, send)


def _as_app(route: Route) -> ASGIApp:
    handle = route.get_route_handler()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope.update(scope[_FOUND], route=route)
        response = await handle(Request(scope, receive))
        await response(scope, receive, send)

    return app


def create_app(service: Service) -> FastAPI:
    # Routes are tried in order, so the busiest come first.
    modules = (execute, kserve, openai, tensors, primitives, sessions, streams, groups, checkpoint, server)
    app = _App(
        title="tensorwire",
        summary="Deep-learning primitives as a network service",
        version=__version__,
        routes=[route for module in modules for route in module.router.routes],
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route, RequestValidationError: _bad_parameter},
    )
    app.add_shortcuts([*execute.router.routes, *kserve.INFER_ROUTES], service)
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
