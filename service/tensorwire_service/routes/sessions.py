"""Opens, shows and closes sessions."""

from typing import Annotated

from pydantic import Field, ValidationError

from tensorwire_engine.core.errors import from_validation
from tensorwire_engine.core.memory import Model, NotBoolean

from ..api.call import BareCall, ThisCall
from ..api.openapi import takes
from ..api.schemas import SessionInfo, SessionList
from ..http import media
from ..sessions.leases import Lease
from ..sessions.state import Summary
from . import make_router

router = make_router("sessions", "/v1/sessions")

_AN_HOUR = 3600
_A_YEAR = 365 * 24 * _AN_HOUR


class SessionOptions(Model):
    engine: str | None = None
    """`auto` unless given."""
    ttl_seconds: Annotated[float, Field(gt=0, le=_A_YEAR), NotBoolean] | None = None
    """How long the session may be idle before it is parked on disk: an hour unless given."""


@router.post(
    "",
    status_code=201,
    openapi_extra=takes(
        {media.JSON: {"schema": SessionOptions.model_json_schema(), "example": {"engine": "auto"}}}, required=False
    ),
)
async def open_session(call: ThisCall) -> SessionInfo:
    """Opens a session on one engine."""
    options = SessionOptions() if await call.body.is_empty() else await call.only_json(_options)
    engine = await call.service.engine(options.engine or "auto")
    return _describe(call.service.leases.open(engine, call.tenant, options.ttl_seconds or _AN_HOUR))


@router.get("")
async def list_sessions(call: ThisCall) -> SessionList:
    """The caller's sessions. This renews none of their leases."""
    leases, parking = call.service.leases, call.service.parking
    parked = parking.of(call.tenant) if parking else []
    return {"sessions": [*map(_describe, leases.of(call.tenant)), *map(_describe_parked, parked)]}


@router.get("/{session_id}")
async def get_session(call: ThisCall, session_id: str) -> SessionInfo:
    """What the session holds. Like every request on a session, this renews its lease."""
    return _describe(call.lease(session_id))


@router.delete("/{session_id}", status_code=204)
async def close_session(call: BareCall, session_id: str) -> None:
    """Frees the session's memory and deletes its saved copy. Requests that were accepted still finish."""
    parking = call.service.parking
    if not (parking and await parking.discard(session_id, call.tenant)):
        call.service.leases.end(call.lease(session_id))


def _options(fields: object) -> SessionOptions:
    try:
        return SessionOptions.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None


def _describe(lease: Lease) -> SessionInfo:
    session = lease.session
    return {
        "id": lease.id,
        "engine": session.engine.id,
        "ttl_seconds": _plain(lease.ttl_seconds),
        "used_bytes": session.used_bytes,
        "tensors": len(session.tensors()),
        "streams": list(session.streams()),
        "pending": session.pending,
    }


def _describe_parked(summary: Summary) -> SessionInfo:
    return {
        "id": summary.id,
        "engine": summary.engine,
        "ttl_seconds": _plain(summary.ttl_seconds),
        "used_bytes": 0,
        "tensors": summary.tensors,
        "streams": summary.streams,
        "pending": 0,
        "parked": True,
    }


def _plain(seconds: float) -> int | float:
    """So that JSON shows 3600, not 3600.0."""
    return int(seconds) if seconds == int(seconds) else seconds
