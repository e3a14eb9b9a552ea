"""The routes, a module for each noun."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute

from ..api.call import SCOPE_KEY, Call

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class Route(APIRoute):
    """Deletes a session's saved copy before answering a request that changed the session."""

    def handler(self) -> Handler:
        return super().get_route_handler()

    def get_route_handler(self) -> Handler:
        handler = self.handler()

        async def handle(request: Request) -> Response:
            call: Call = request.scope[SCOPE_KEY]
            try:
                return await handler(request)
            finally:
                if call.service.parking:
                    await call.service.parking.delete_stale_copy(request.path_params["session_id"])

        return handle if "{session_id}" in self.path else handler


def make_router(tag: str, prefix: str = "", route_class: type[Route] = Route) -> APIRouter:
    return APIRouter(
        prefix=prefix, tags=[tag], route_class=route_class, generate_unique_id_function=lambda route: route.name
    )


EngineName = Annotated[
    str, Query(description="`cpu`, `opencl:N`, `opencl`, `gpu`, or `auto`: the GPU if there is one.")
]
