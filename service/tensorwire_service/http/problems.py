"""Errors as `application/problem+json`, or in the forms that KServe's protocol and the OpenAI API have for them."""

from __future__ import annotations

import json

from fastapi import Response

from tensorwire_engine.core import errors
from tensorwire_engine.core.errors import TensorwireError

from . import media

KSERVE = "/v2"
OPENAI = ("/v1/models", "/v1/completions", "/v1/chat/", "/v1/embeddings")

_STATUS: dict[type, int] = {
    errors.MalformedRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.RequestTimeout: 408,
    errors.TensorInvalid: 409,
    errors.Cancelled: 409,
    errors.DeadlineExceeded: 409,
    errors.AlreadyExecuted: 409,
    errors.OutOfOrder: 409,
    errors.GroupFailed: 409,
    errors.DeviceLost: 410,
    errors.LimitExceeded: 413,
    errors.UnsupportedMediaType: 415,
    errors.InvalidArguments: 422,
    errors.CheckFailed: 422,
    errors.Unimplemented: 422,
    errors.Busy: 429,
    errors.TensorwireError: 500,
    errors.Unavailable: 503,
    errors.OutOfMemory: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def status_of(error: TensorwireError, *, has_422: bool = False) -> int:
    """The clients of KServe and of OpenAI expect 400 for any invalid request."""
    status = next(_STATUS[base] for base in type(error).__mro__ if base in _STATUS)
    return 400 if status == 422 and not has_422 else status


def problem(error: TensorwireError, status: int | None = None, path: str = "") -> Response:
    status = status or status_of(error, has_422=not path.startswith((KSERVE, *OPENAI)))
    if path.startswith(OPENAI):
        return Response(json.dumps(openai_error(error)), status, _HEADERS.get(status), media.JSON)
    if path.startswith(KSERVE):
        body = json.dumps({"error": error.detail, "code": error.code})
        return Response(body, status, _HEADERS.get(status), media.JSON)
    fields = {
        "status": status,
        "code": error.code,
        "detail": error.detail,
        "op": error.op,
        "argument": error.argument,
        "limit": error.limit,
        "accepted": error.accepted or None,
    }
    text = json.dumps({name: value for name, value in fields.items() if value is not None}, ensure_ascii=False)
    return Response(text.encode(errors="replace"), status, _HEADERS.get(status), media.PROBLEM)


def openai_error(error: TensorwireError) -> dict[str, object]:
    type = "server_error" if status_of(error) >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": type, "param": error.argument, "code": error.code}}
