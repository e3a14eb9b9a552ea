"""One HTTP request, as the routes see it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.types import Receive, Scope

from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, brief
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.session import Session

from ..auth.access import Tenant
from ..http import media
from ..http.body import READ_INTO, Body, parse_json
from ..service import Service
from ..sessions.leases import Lease
from ..threads import QUICK_BYTES, in_turn

T = TypeVar("T")

SCOPE_KEY = "tensorwire.call"
DEADLINE_HEADER = "Tensorwire-Deadline"


class Call:
    tenant: Tenant
    """Set by the gate, on the routes that it guards."""

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service = service
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        read_into = partial(scope[READ_INTO], scope) if READ_INTO in scope else None
        self.body = Body(self.headers, receive, service.settings, read_into)
        self.until_answered = ExitStack()

    def lease(self, session_id: str) -> Lease:
        """Stops the session's lease until this call has been answered."""
        return self.until_answered.enter_context(self.service.leases.find(session_id, self.tenant))

    def session(self, session_id: str) -> Session:
        return self.lease(session_id).session

    def own_session(self, engine: Engine) -> Session:
        """One that lasts until this call has been answered, within its token's quota."""
        return self.until_answered.enter_context(closing(Session(engine, self.tenant.budget(engine))))

    def hold_json(self, part: str, size: int) -> None:
        """Counts the JSON of the request or of the answer against the token, until this call has been answered."""
        if size > QUICK_BYTES:
            holder = id(self), part
            self.tenant.hold_json(holder, size)
            self.until_answered.callback(self.tenant.release_json, holder)

    def number(self, header: str) -> int | None:
        text = self.headers.get(header.lower())
        if text is None:
            return None
        if not (text.isascii() and text.isdigit() and len(text) < 20):
            raise MalformedRequest(f"{header} needs a whole number from 0 up, of at most 19 digits; got {brief(text)}")
        return int(text)

    def deadline(self) -> float:
        """By which the request must start, on the monotonic clock."""
        text = self.headers.get(DEADLINE_HEADER.lower())
        if text is None:
            return math.inf
        with suppress(ValueError):
            if 0 < (seconds := float(text)) < math.inf:
                return time.monotonic() + seconds
        raise MalformedRequest(f"{DEADLINE_HEADER} needs a positive number of seconds, such as 0.25; got {brief(text)}")

    async def json(self, interpret: Callable[[Any], T], length: int | None = None) -> T:
        """Reads and interprets the body's JSON, off the event loop if there is much of it."""
        return await self.interpreted(await self.json_text(length), interpret)

    async def json_text(self, length: int | None) -> bytes:
        self.hold_json("request", self.body.json_size(length))
        text = await self.body.read_json(length)
        self.hold_json("request", len(text))
        return text

    async def interpreted(self, text: bytes, interpret: Callable[[Any], T]) -> T:
        depth = self.service.settings.max_json_depth
        return await in_turn(self.tenant, lambda: interpret(parse_json(text, depth)), unless=len(text) <= QUICK_BYTES)

    async def only_json(self, interpret: Callable[[Any], T]) -> T:
        """For a route that takes nothing else."""
        media.sent(self.headers, media.JSON)
        return await self.json(interpret)


async def call_of(request: Request) -> Call:
    """Also restores the session that the path names if it is parked, and keeps it from being parked meanwhile."""
    call = await bare_call_of(request)
    if call.service.parking and (session_id := request.path_params.get("session_id")):
        await call.service.parking.restore(session_id, call.tenant)
        call.service.check_serving()
        call.lease(session_id)
    return call


async def bare_call_of(request: Request) -> Call:
    if request.scope["query_string"]:
        _check_query(request)
    call: Call = request.scope[SCOPE_KEY]
    return call


def _check_query(request: Request) -> None:
    """FastAPI would ignore a misspelled or repeated parameter, and so change the result."""
    known = [parameter.name for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name not in known:
            raise InvalidArguments(f"this route's query takes {', '.join(known) or 'nothing'}; got {brief(name)}")
        if len(request.query_params.getlist(name)) > 1:
            raise InvalidArguments(f"the query has {brief(name)} more than once")


ThisCall = Annotated[Call, Depends(call_of)]
BareCall = Annotated[Call, Depends(bare_call_of)]
