"""Errors as `application/problem+json`, or in the form that KServe's protocol has for them."""

from __future__ import annotations

import json

from fastapi import Response

from tensorwire_engine.core import errors
from tensorwire_engine.core.errors import TensorwireError

from . import media

KSERVE = "/v2"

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


def status_of(error: TensorwireError, is_kserve: bool) -> int:
    status = next(_STATUS[base] for base in type(error).__mro__ if base in _STATUS)
    return 400 if is_kserve and status == 422 else status  # KServe's clients know no 422


def problem(error: TensorwireError, status: int | None = None, path: str = "") -> Response:
    status = status or status_of(error, path.startswith(KSERVE))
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
