"""Requests: upload, execute and download in one round trip."""

from fastapi import Request, Response

from ..api import execution
from ..api.call import ThisCall, call_of
from ..api.openapi import AFTER, BYTES, DEADLINE, JSON_LENGTH, REQUEST, SEQUENCE, UNANSWERED, takes
from ..api.schemas import Outputs
from ..http import media
from . import EngineName, Handler, Route, make_router


class DirectRoute(Route):
    """Passes the path and the query on as they are. FastAPI's own injection is a sixth of a small execution's time."""

    def handler(self) -> Handler:
        async def handle(request: Request) -> Response:
            query = request.query_params if request.scope["query_string"] else {}
            response: Response = await self.endpoint(await call_of(request), **request.path_params, **query)
            return response

        return handle


router = make_router("requests", route_class=DirectRoute)

_BINARY_TOO = {"content": {media.BINARY: BYTES}}


@router.post(
    "/v1/sessions/{session_id}/streams/{stream}/execute",
    response_model=Outputs,
    responses={200: _BINARY_TOO, 202: {"model": Outputs, "description": 'Queued, for `"wait": false`', **_BINARY_TOO}},
    openapi_extra=takes(REQUEST, headers=(JSON_LENGTH, SEQUENCE, AFTER, UNANSWERED, DEADLINE)),
)
async def execute(call: ThisCall, session_id: str, stream: str) -> Response:
    """Uploads `inputs`, runs `ops`, answers with the tensors in `fetch`, and drops those in `free`."""
    return await execution.execute(call, call.session(session_id), stream)


@router.post(
    "/v1/compute",
    response_model=Outputs,
    responses={200: _BINARY_TOO},
    openapi_extra=takes(REQUEST, headers=(JSON_LENGTH, DEADLINE)),
)
async def compute(call: ThisCall, engine: EngineName = "auto") -> Response:
    """One request with no session: nothing is kept."""
    return await execution.execute(call, call.own_session(await call.service.engine(engine)), None)
