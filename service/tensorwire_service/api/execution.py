"""A request's way from its first byte to its answer."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from contextlib import nullcontext
from functools import partial

from fastapi import Response

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, brief
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.runtime.job import Answer, too_late
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.stream import Stream
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.wire.framing import AFTER_HEADER, JSON_LENGTH_HEADER, SEQUENCE_HEADER, UNANSWERED_HEADER
from tensorwire_engine.wire.request import Request, parse_request

from ..accepting import accept
from ..http import inputs, media
from ..settings import Settings
from ..threads import result_of, wait_until
from .answers import binary_answer, check_json_size, json_answer
from .call import Call

_PREDECESSOR_SECONDS = 2
_COUNTED = {"inputs": "max_inputs", "ops": "max_ops", "fetch": "max_fetches"}
_LONGEST_REMEMBERED = 4096

_Parsed = tuple[Request, list[inputs.Source]]
_recent: LRU[Hashable, _Parsed] = LRU(512)


async def execute(call: Call, session: Session, stream: str | None) -> Response:
    """Without a stream the request has no session to outlive it, and no sequence number."""
    wants_json = media.accepted(call.headers, media.JSON, media.BINARY) == media.JSON
    check_size = partial(check_json_size, call) if wants_json else None
    sequence, after, unanswered = _place_in_stream(call) if stream else (None, None, None)
    deadline = call.deadline()
    json_length = _json_length(call)

    with session.stream(stream).arrival(sequence) if stream and sequence is not None else nullcontext():
        request, sources = await _read_request(call, json_length)
        if stream and (earlier := session.replay(stream, sequence, unanswered)):
            await call.body.discard()
            answer = (await result_of(earlier)).checked()
        elif stream or request.wait:
            uploads = await inputs.receive(call.body, session, sources)
            submission = Submission(request, uploads, stream, sequence, check_size, deadline, after, unanswered)
            submission.is_only_request = call.service.open_requests == 1
            answer = await run(session, submission)
        else:
            raise InvalidArguments('"wait": false needs a session, since /v1/compute keeps nothing')

    status = 200 if request.wait else 202
    if check_size is None:
        return await binary_answer(call, answer, status)
    check_size([output.desc for output in answer.outputs])  # a retry may ask for another form than its original
    return await json_answer(call, answer, status)


async def run(session: Session, submission: Submission) -> Answer:
    """Has the request accepted, and waits for its answer."""
    if submission.stream and submission.after is not None:
        await _wait_for_predecessor(session.stream(submission.stream), submission.after, submission.deadline)
    await accept(session, submission)
    assert submission.answer
    if submission.job and submission.deadline < math.inf:
        await wait_until(submission.deadline, submission.answer)
        if not submission.answer.done():
            submission.job.withdraw(too_late())
    return (await result_of(submission.answer)).checked()


async def _wait_for_predecessor(stream: Stream, sequence: int, deadline: float) -> None:
    """Returns when that request has been accepted or refused, or if it has not begun to arrive after a short while."""
    patience = time.monotonic() + _PREDECESSOR_SECONDS
    while True:
        change = stream.next_change()
        if is_arriving := stream.is_arriving(sequence):
            patience = -math.inf
        until = deadline if is_arriving else min(patience, deadline)
        if (stream.sequence is not None and stream.sequence >= sequence) or time.monotonic() >= until:
            return
        await wait_until(until, change)


def _place_in_stream(call: Call) -> tuple[int | None, int | None, int | None]:
    sequence, after, unanswered = map(call.number, (SEQUENCE_HEADER, AFTER_HEADER, UNANSWERED_HEADER))
    if sequence is None and (after is not None or unanswered is not None):
        raise MalformedRequest(f"{AFTER_HEADER} and {UNANSWERED_HEADER} need a {SEQUENCE_HEADER}")
    if sequence is not None and after is not None and after >= sequence:
        raise MalformedRequest(f"{AFTER_HEADER} must be below {SEQUENCE_HEADER}; got {after} and {sequence}")
    return sequence, after, unanswered


def _json_length(call: Call) -> int | None:
    """None where the body is all JSON. KServe's clients send the binary form as `application/octet-stream`."""
    sent = media.sent(call.headers, media.JSON, media.BINARY, media.RAW)
    length = call.number(JSON_LENGTH_HEADER)
    if length is None and sent in (media.BINARY, media.RAW):
        raise MalformedRequest(f"the binary form needs the header {JSON_LENGTH_HEADER}: the length of its JSON")
    return length


async def _read_request(call: Call, json_length: int | None) -> _Parsed:
    """A loop sends the same short JSON again and again, with only the bytes after it changing. That is parsed once."""
    settings, text = call.service.settings, await call.json_text(json_length)
    interpret = partial(_interpret, settings, json_length is not None)
    if json_length is None or len(text) > _LONGEST_REMEMBERED:
        return await call.interpreted(text, interpret)
    key = text, settings.max_json_depth, settings.max_inputs, settings.max_ops, settings.max_fetches
    if not (parsed := _recent.get(key)):
        parsed = _recent[key] = await call.interpreted(text, interpret)
    return parsed


def _interpret(settings: Settings, bytes_follow: bool, fields: object) -> _Parsed:
    if not isinstance(fields, dict):
        raise InvalidArguments(f"a request is an object with inputs, ops, fetch and free; got {brief(fields)}")
    for field, setting in _COUNTED.items():  # first, since checking each entry is the cost to bound
        if isinstance(listed := fields.get(field), list):
            check_limit(f"the length of {field}", len(listed), getattr(settings, setting), setting)
    request = parse_request(fields)
    entries = enumerate(request.inputs)
    return request, [inputs.source_of(entry, f"inputs[{index}]", bytes_follow) for index, entry in entries]
