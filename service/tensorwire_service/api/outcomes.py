"""How a request ended, over HTTP or gRPC: the error that its client sees, its line in the log, and its metrics."""

from __future__ import annotations

import logging
import traceback
from dataclasses import dataclass

from tensorwire_engine.core.errors import MalformedRequest, OutOfMemory, TensorwireError, for_the_log

from ..service import Service

_log = logging.getLogger("tensorwire")


@dataclass
class Outcome:
    """Leaves out the path, which contains a session id, and an error's detail, which quotes the client's text."""

    route: str
    status: int
    code: str | None = None
    received_bytes: int = 0
    sent_bytes: int = 0
    user: str | None = None


def record(service: Service, outcome: Outcome, seconds: float, is_logged: bool) -> None:
    """`is_logged` is false for the requests that the access log leaves out."""
    service.metrics.record(outcome.route, outcome.status, seconds, outcome.received_bytes, outcome.sent_bytes)
    if is_logged and service.settings.logs_requests:
        fields = vars(outcome) | {"seconds": round(seconds, 6)}
        order = ("route", "status", "code", "seconds", "received_bytes", "sent_bytes", "user")
        stated = {name: fields[name] for name in order if fields[name] not in (None, "")}
        _log.info(" ".join(f"{name}=%a" for name in stated), *stated.values(), extra={"fields": stated})


def client_error(exception: Exception) -> TensorwireError:
    """Also frees the tensors that the exception's frames hold, without waiting for the garbage collector."""
    error = _translated(exception)
    cause: BaseException | None = exception
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error


def _translated(exception: Exception) -> TensorwireError:
    match exception:
        case TensorwireError():
            return exception._copy()
        case RecursionError():
            return MalformedRequest("the JSON is nested too deeply")
        case MemoryError():
            return OutOfMemory("the server's host ran out of memory")
    _log.error("a request failed\n%s", for_the_log(exception))
    return TensorwireError(f"the server failed with {type(exception).__name__}; its log has more")
