"""Routes for a session's streams: queues whose requests run in order."""

from fastapi import Response

from tensorwire_engine.runtime.stream import Stream
from tensorwire_engine.wire.framing import SEQUENCE_HEADER

from ..api.call import ThisCall
from ..api.openapi import SEQUENCE
from ..api.schemas import Cancellation, StreamInfo
from ..threads import result_of
from . import make_router

router = make_router("streams", "/v1/sessions/{session_id}/streams/{stream}")


@router.put("", responses={201: {"model": StreamInfo, "description": "Created"}})
async def create_stream(call: ThisCall, session_id: str, stream: str, response: Response) -> StreamInfo:
    """Creates the stream, unless it exists."""
    session = call.session(session_id)
    response.status_code = 200 if stream in session.streams() else 201
    return _describe(stream, session.create_stream(stream))


@router.get("")
async def get_stream(call: ThisCall, session_id: str, stream: str) -> StreamInfo:
    """The stream's scratchpad size, queue length and last sequence number."""
    return _describe(stream, call.session(session_id).stream(stream))


@router.delete("", status_code=204)
async def delete_stream(call: ThisCall, session_id: str, stream: str) -> None:
    """Deletes the stream and frees its scratchpad. Requests that were already accepted still run."""
    call.session(session_id).delete_stream(stream)


@router.post("/wait")
async def wait_for_stream(call: ThisCall, session_id: str, stream: str) -> StreamInfo:
    """Returns when the stream is idle, or reports the first failure of a request that nobody waited for."""
    found = call.session(session_id).stream(stream)
    while last := found.last_pending():
        await result_of(last)
    if failure := found.take_failure():
        raise failure
    return _describe(stream, found)


@router.post("/cancel", openapi_extra={"parameters": [SEQUENCE | {"description": "Cancels only up to this number."}]})
async def cancel_stream(call: ThisCall, session_id: str, stream: str) -> Cancellation:
    """Fails the requests that have not started with `cancelled`. Does not wait for one that has."""
    return {"cancelled": call.session(session_id).cancel(stream, call.number(SEQUENCE_HEADER))}


def _describe(name: str, stream: Stream) -> StreamInfo:
    return {
        "name": name,
        "scratchpad_bytes": stream.scratchpad_bytes,
        "scratchpad_allocations": stream.scratchpad_allocations,
        "pending": stream.pending,
        "sequence": stream.sequence,
    }
