"""Every way in which a call can fail. The service sends these by `code`, and the SDK raises them again."""

from __future__ import annotations

import re
import reprlib
import traceback
from typing import Any, ClassVar, Self

from pydantic import ValidationError


class TensorwireError(Exception):
    """The base of every error.

    `detail` names the rule and the values; `op`, `argument` and `limit` are set where they apply. `accepted` is true
    when the request failed while it ran, and false when it was refused and so changed nothing.
    """

    code: ClassVar[str] = "internal_error"

    def __init__(
        self,
        detail: str,
        *,
        op: int | None = None,
        argument: str | None = None,
        limit: int | None = None,
        accepted: bool = False,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.op = op
        self.argument = argument
        self.limit = limit
        self.accepted = accepted

    def _copy(self, **changes: Any) -> Self:
        """A copy has no traceback, whose frames would keep tensors alive."""
        return type(self)(**self._fields() | changes)

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("detail", "op", "argument", "limit", "accepted")}

    def _in_op(self, index: int) -> Self:
        place = f"ops[{index}].args." if self.argument else f"ops[{index}].primitive: "
        return self._copy(detail=place + self.detail, op=index)


class MalformedRequest(TensorwireError, ValueError):
    """The body or a header cannot be read."""

    code = "malformed_request"


class UnsupportedMediaType(TensorwireError):
    """The route does not take this Content-Type."""

    code = "unsupported_media_type"


class Unauthorized(TensorwireError):
    """The server's token is missing or wrong."""

    code = "unauthorized"


class Forbidden(TensorwireError):
    """The caller may not do this."""

    code = "forbidden"


class NotFound(TensorwireError):
    """Nothing goes by this name."""

    code = "not_found"


class SessionNotFound(NotFound):
    """The session was closed, ran out of its lease, or belongs to another server."""

    code = "session_not_found"


class TensorNotFound(NotFound):
    """The session has no tensor of this name."""

    code = "tensor_not_found"


class StreamNotFound(NotFound):
    """The session has no stream of this name."""

    code = "stream_not_found"


class EngineNotFound(NotFound):
    """The server has no such device."""

    code = "engine_not_found"


class PrimitiveNotFound(NotFound):
    """The id is unknown or was evicted: send the descriptor again."""

    code = "primitive_not_found"


class CallNotFound(NotFound):
    """The session does not know this bound call: send the op again with `bind`."""

    code = "call_not_found"


class TensorInvalid(TensorwireError):
    """The request that should have written the tensor failed."""

    code = "tensor_invalid"


class AlreadyExecuted(TensorwireError):
    """The stream has moved past this sequence number."""

    code = "already_executed"


class OutOfOrder(TensorwireError):
    """The request that this one must follow is not the last that its stream accepted."""

    code = "out_of_order"


class Cancelled(TensorwireError):
    """The request was cancelled before it started, or the server stopped before it ended."""

    code = "cancelled"


class DeadlineExceeded(TensorwireError):
    """The request had not started by its deadline, and never will."""

    code = "deadline_exceeded"


class DeviceLost(TensorwireError):
    """The device died, and its sessions with it."""

    code = "device_lost"


class GroupFailed(TensorwireError):
    """The session has no working group: a member failed, left, died or was silent for too long. Form a new one."""

    code = "group_failed"


class LimitExceeded(TensorwireError):
    """The request passes `limit`; the detail names the setting that raises it."""

    code = "limit_exceeded"


class InvalidArguments(TensorwireError, ValueError):
    """A descriptor or a request breaks a rule."""

    code = "invalid_arguments"


class CheckFailed(TensorwireError):
    """A tensor's values break a rule that only the device can check, such as a divisor that must not be 0."""

    code = "check_failed"


class IndexOutOfRange(CheckFailed):
    """A tensor of indices, such as labels, holds one that points outside its axis."""

    code = "index_out_of_range"


class Unimplemented(TensorwireError):
    """The descriptor is valid, but every implementation declined it."""

    code = "unimplemented"


class Busy(TensorwireError):
    """The server is full for now: try again."""

    code = "busy"


class Unavailable(TensorwireError):
    """The server cannot be reached, or is stopping."""

    code = "unavailable"


class RequestTimeout(Unavailable):
    """The request arrived too slowly."""

    code = "request_timeout"


class OutOfMemory(TensorwireError):
    """The engine's memory is spent."""

    code = "out_of_memory"


def error_class(code: str, base: type[TensorwireError] = TensorwireError) -> type[TensorwireError] | None:
    if base.code == code:
        return base
    return next(filter(None, (error_class(code, subclass) for subclass in base.__subclasses__())), None)


def invalid(argument: str, rule: str) -> InvalidArguments:
    return InvalidArguments(f"{argument}: {rule}", argument=argument)


def brief(value: object) -> str:
    """A client's value, short and escaped enough to be echoed in a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    shortener.maxlist = shortener.maxtuple = 12
    shortener.maxlevel = 2
    return shortener.repr(value)


def for_the_log(error: BaseException) -> str:
    """A traceback in which a message cannot forge a line, nor show a session's id.

    It is text, since a log handler may keep its records, and the traceback's frames hold tensors.
    """
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = re.sub(r"[0-9a-f]{32,}", "...", str(error))
    return f"{frames}{type(error).__name__}: {message!a}"


def from_validation(error: ValidationError) -> InvalidArguments:
    """Rewrites pydantic's report as one line: `src.dims[1]: input should be ..., got -3`."""
    lines = []
    for problem in error.errors(include_url=False)[:3]:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in problem["loc"])
        if problem["type"] == "value_error":
            rule = str(problem["ctx"]["error"])
        elif problem["type"] == "extra_forbidden":
            rule = "unknown field"
        elif problem["type"] == "missing":
            rule = "this field is required"
        else:
            rule = f"{problem['msg'][0].lower()}{problem['msg'][1:600]}, got {brief(problem['input'])}"
        lines.append(f"{path[1:]}: {rule}" if path else rule)
    return InvalidArguments("; ".join(lines).encode(errors="backslashreplace").decode())
