"""Routes by which a session joins and leaves a group."""

from typing import Annotated

from fastapi import Path, Query
from pydantic import ValidationError

from tensorwire_engine.core.errors import from_validation

from ..api.call import ThisCall
from ..api.openapi import takes
from ..api.schemas import GroupInfo
from ..groups.memberships import Membership
from ..groups.schemas import GROUP_NAME, GroupOptions, Roster
from ..http import media
from ..threads import result_of
from . import make_router

router = make_router("groups", "/v1")

_GROUP = "/sessions/{session_id}/group"
_EXAMPLE = {"name": "run-1", "rank": 0, "size": 1}

Complete = Annotated[bool, Query(description="Every member has joined: fail at once if one cannot be found.")]


@router.put(
    _GROUP, openapi_extra=takes({media.JSON: {"schema": GroupOptions.model_json_schema(), "example": _EXAMPLE}})
)
async def join_group(call: ThisCall, session_id: str) -> GroupInfo:
    """Leaves any other group, and answers while the members find each other. Collectives wait until they have."""
    lease, options = call.lease(session_id), await call.only_json(_options)
    return _describe(await call.service.memberships.join(lease, options, call.headers.get("authorization")))


@router.get(_GROUP)
async def get_group(call: ThisCall, session_id: str) -> GroupInfo:
    """The session's place in its group, and why that has failed, if it has."""
    return _describe(call.service.memberships.of(call.lease(session_id)))


@router.post(f"{_GROUP}/wait")
async def wait_for_group(call: ThisCall, session_id: str, complete: Complete = False) -> GroupInfo:
    """Returns when the members are connected, or fails with `group_failed`."""
    member = call.service.memberships.of(call.lease(session_id))
    member.rendezvous.is_complete |= complete
    await result_of(member.group.connected)
    member.group.check()
    return _describe(member)


@router.delete(_GROUP, status_code=204)
async def leave_group(call: ThisCall, session_id: str) -> None:
    """Breaks the session's group, if it has one. Its unfinished collectives fail, on every member."""
    call.session(session_id).leave()


@router.get("/groups/{name}")
async def list_members(call: ThisCall, name: Annotated[str, Path(pattern=GROUP_NAME)]) -> Roster:
    """The caller's members of the group on this server. Servers ask this of their peers."""
    return Roster(members=call.service.memberships.cards(call.tenant, name))


def _options(fields: object) -> GroupOptions:
    try:
        return GroupOptions.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None


def _describe(member: Membership) -> GroupInfo:
    options, failure = member.options, member.group.failure
    return {
        "name": options.name,
        "rank": options.rank,
        "size": options.size,
        "timeout_seconds": options.timeout_seconds,
        "vote": options.vote,
        "state": "failed" if failure else "connected" if member.group.connected.done() else "joining",
        "failure": failure.detail if failure else None,
    }
