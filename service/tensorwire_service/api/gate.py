"""The middleware around every route. It checks the token, turns errors into responses, and logs and counts them."""

from __future__ import annotations

import asyncio
import contextlib
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..auth.browsers import BrowserGuard
from ..http.compression import body_of
from ..http.problems import KSERVE, problem
from ..http.protocol import CONNECTION
from ..logs import REQUEST_ID_HEADER, begin_request
from ..service import Service
from .call import SCOPE_KEY, Call
from .outcomes import Outcome, client_error, record

DRAIN_SECONDS = 30
_TOKEN_PATHS = ("/v1", KSERVE)
_USER_CHECKED = "user checked"
_PROBES = ("/healthz", "/readyz")
_REQUEST_ID = REQUEST_ID_HEADER.lower()


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._browsers = BrowserGuard(service.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.perf_counter()
        call = scope[SCOPE_KEY] = Call(self._service, scope, receive)
        if scope["path"].startswith(KSERVE):
            call.body = body_of(call.headers, receive, self._service.settings)
        response = _ResponseSender(call, send)
        self._service.open_requests += 1
        try:
            with call.until_answered:
                self._admit(call, scope)
                await self._app(scope, receive, response.send)
        except Exception as exception:
            error = client_error(exception)
            response.code = error.code
            if not response.status:  # once a response has begun, uvicorn can only cut the connection
                await problem(error, path=scope["path"])(scope, receive, response.send)
        finally:
            self._service.open_requests -= 1
            del scope[SCOPE_KEY]
        route = getattr(scope.get("endpoint"), "__name__", "none")
        user = call.tenant.name if hasattr(call, "tenant") else None
        outcome = Outcome(route, response.status, response.code, call.body.received_bytes, response.sent_bytes, user)
        record(self._service, outcome, time.perf_counter() - start, is_logged=scope["path"].startswith(_TOKEN_PATHS))

    def _admit(self, call: Call, scope: Scope) -> None:
        access, path = self._service.access, scope["path"]
        if not access.needs_token and path not in _PROBES:
            self._browsers.check(call.headers)
        if path.startswith(_TOKEN_PATHS):
            if _USER_CHECKED not in (notes := scope.get(CONNECTION, set())):  # the check takes four system calls
                access.check_local_user(scope.get("client"), scope.get("server"))
                notes.add(_USER_CHECKED)
            tenant = access.tenant(call.headers)
            self._service.check_serving()
            call.tenant = call.until_answered.enter_context(tenant)
        call.body.check_headers()


class _ResponseSender:
    """Wraps ASGI's `send`, to add the request id and to record the response's status and size.

    If the request body is still arriving, it is drained for up to `DRAIN_SECONDS` before the connection is closed. Most
    clients read nothing until they have sent everything, so closing at once would lose them the response.
    """

    def __init__(self, call: Call, send: Send) -> None:
        self._body = call.body
        self._send = send
        self._request_id = begin_request(call.headers.get(_REQUEST_ID, ""))
        self.status = self.sent_bytes = 0
        self.code: str | None = None

    async def send(self, message: Message) -> None:
        self.sent_bytes += len(message.get("body", b""))
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (_REQUEST_ID.encode(), self._request_id.encode())]
            if self._body.is_arriving:
                message["headers"].append((b"connection", b"close"))
        elif self._body.is_arriving and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    await self._body.discard()
            message = {"type": "http.response.body"}
        await self._send(message)
