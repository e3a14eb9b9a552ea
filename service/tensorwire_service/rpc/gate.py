"""What surrounds every gRPC method: the token, the limits, the status of an error, the log and the metrics.

Every method is registered as a stream, which is the same on the wire. gRPC then receives a message only when it is
asked to, so a caller without a token cannot make the server hold one.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import grpc
from google.protobuf.message import DecodeError

from tensorwire_engine.compiler.limits import check_limit, option
from tensorwire_engine.core import errors
from tensorwire_engine.core.errors import Cancelled, MalformedRequest, RequestTimeout, TensorwireError

from ..api.outcomes import Outcome, client_error, record
from ..auth.access import Tenant
from ..auth.local_users import Address
from ..http.problems import status_of
from ..logs import REQUEST_ID_HEADER, begin_request
from ..service import Service
from .methods import METHODS, Call, Method, infer, succeeds
from .schema import CLASSES
from .tensors import field_head, raw_bytes

T = TypeVar("T")

_CODES: dict[type, Any] = {
    errors.MalformedRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidArguments: grpc.StatusCode.INVALID_ARGUMENT,
    errors.CheckFailed: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Cancelled: grpc.StatusCode.CANCELLED,
    errors.DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.Unimplemented: grpc.StatusCode.UNIMPLEMENTED,
    errors.LimitExceeded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.OutOfMemory: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Busy: grpc.StatusCode.UNAVAILABLE,  # the status that gRPC's clients retry, and Triton's for a full queue
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.TensorwireError: grpc.StatusCode.INTERNAL,
}
_REQUEST_ID = REQUEST_ID_HEADER.lower()
_RESPONSE_FIELD = 2  # `infer_response`, in a `StreamResponse`
_MOST_UNANSWERED = 64  # of one stream's requests. Its client then waits.


class Gate:
    """Only the event loop uses it."""

    def __init__(self, service: Service) -> None:
        self.address: Address | None = None
        """Where the server listens."""
        self._service = service
        self._readers: set[asyncio.Task[None]] = set()
        self._transfers: dict[asyncio.Timeout, float] = {}
        """When each message that is on its way began."""

    async def unary(self, method: Method, _: object, context: Any) -> None:
        headers = dict(context.invocation_metadata())
        with self._ending(context, headers), self._recorded(method.answer.__name__) as outcome, ExitStack() as held:
            tenant = held.enter_context(self._admit(context, headers, outcome))
            if (data := await self._in_time(context.read())) is grpc.aio.EOF:
                raise MalformedRequest("the call ended without a message")
            outcome.received_bytes = len(data)
            answer = await method.answer(
                Call(self._service, tenant, len(data), held), self._parsed(method.request, data)
            )
            encoded = answer if isinstance(answer, bytes) else _encoded(method.response, **answer)
            await self._send(context, encoded, outcome)

    async def stream(self, _: object, context: Any) -> None:
        """Triton's `ModelStreamInfer`. Its requests run together, and are answered in their order."""
        headers = dict(context.invocation_metadata())
        with (
            self._ending(context, headers),
            self._recorded("stream") as outcome,
            self._admit(context, headers, outcome),
        ):
            try:
                async with asyncio.TaskGroup() as tasks:
                    self._readers.add(reader := tasks.create_task(self._read_stream(context, headers, tasks)))
                    reader.add_done_callback(self._readers.discard)
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            if reader.cancelled():
                self._service.check_serving()

    async def health(self, _: object, context: Any) -> None:
        """gRPC's standard health check. Like `/readyz`, it needs no token."""
        status = "SERVING" if succeeds(self._service.check_ready) else "NOT_SERVING"
        await context.write(_encoded("HealthResponse", status=status))

    def end_streams(self) -> None:
        """Each stream takes no more requests, answers those that it has, and ends with `UNAVAILABLE`."""
        for reader in self._readers:
            reader.cancel()

    def check_paces(self) -> None:
        """Ends the calls whose messages have stalled. The server calls this often, so that calls need no timers.

        gRPC does not tell how much of a message has moved, so the whole of it gets `stall_seconds`.
        """
        for timeout, start in self._transfers.items():
            if time.monotonic() > start + self._service.settings.stall_seconds and timeout.when() is None:
                timeout.reschedule(0)

    async def _read_stream(self, context: Any, headers: dict[str, str], tasks: asyncio.TaskGroup) -> None:
        room, earlier = asyncio.Semaphore(_MOST_UNANSWERED), None
        while await room.acquire() and (data := await context.read()) is not grpc.aio.EOF:
            earlier = tasks.create_task(self._answer_in_stream(context, headers, data, earlier))
            earlier.add_done_callback(lambda _: room.release())

    async def _answer_in_stream(
        self, context: Any, headers: dict[str, str], data: bytes, earlier: asyncio.Task[None] | None
    ) -> None:
        """An error is a message, and the stream goes on, unless its client sent the header `triton_grpc_error`."""
        request, failure = self._parsed(METHODS["ModelInfer"].request, data), None
        with self._recorded(infer.__name__) as outcome, ExitStack() as held:
            outcome.received_bytes = len(data)
            try:
                tenant = held.enter_context(self._admit(context, headers, outcome))
                response = await infer(Call(self._service, tenant, len(data), held), request)
            except Exception as exception:
                _note(failure := client_error(exception), outcome)
                response = _encoded("InferResponse", model_name=request.model_name, id=request.id)
            if earlier:
                await earlier
            if failure and headers.get("triton_grpc_error") == "true":
                raise failure
            await self._send(context, _in_stream(response, failure), outcome)

    def _admit(self, context: Any, headers: dict[str, str], outcome: Outcome) -> Tenant:
        access = self._service.access
        if not access.needs_token:
            peer = urlsplit("//" + unquote(context.peer()).partition(":")[2])  # as in ipv6:%5B::1%5D:40000
            access.check_local_user((peer.hostname or "", peer.port or 0), self.address)
        tenant = access.tenant(headers)
        outcome.user = tenant.name
        self._service.check_serving()
        return tenant

    def _parsed(self, name: str, data: bytes) -> Any:
        settings = self._service.settings
        if len(data) > settings.max_json_bytes:
            size = len(data) - raw_bytes(data, settings.max_inputs)
            check_limit(
                "the size in bytes of the message without raw_input_contents",
                size,
                settings.max_json_bytes,
                "max_json_bytes",
            )
        try:
            return CLASSES[name].FromString(data)
        except DecodeError:
            raise MalformedRequest("the message is not of the type that this method takes") from None

    async def _send(self, context: Any, data: bytes, outcome: Outcome) -> None:
        await self._in_time(context.write(data))
        outcome.sent_bytes = len(data)

    async def _in_time(self, transfer: Awaitable[T]) -> T:
        self._transfers[timeout := asyncio.timeout(None)] = time.monotonic()
        try:
            async with timeout:
                return await transfer
        except TimeoutError:
            raise RequestTimeout(f"a message came or went too slowly; {option('stall_seconds')} allows more") from None
        except grpc.aio.BaseError:
            raise Cancelled("the client has left") from None
        finally:
            del self._transfers[timeout]

    @contextmanager
    def _recorded(self, route: str) -> Iterator[Outcome]:
        """Logs and counts a request, under the status that it would have over HTTP."""
        start, outcome = time.perf_counter(), Outcome(f"grpc_{route}", 200)
        try:
            yield outcome
        except asyncio.CancelledError:
            _note(Cancelled("the client has left"), outcome)
            raise
        except Exception as exception:
            _note(error := client_error(exception), outcome)
            raise error from None
        finally:
            record(self._service, outcome, time.perf_counter() - start, is_logged=True)

    @contextmanager
    def _ending(self, context: Any, headers: dict[str, str]) -> Iterator[None]:
        """Turns an error into the call's status."""
        trailers = [(_REQUEST_ID, begin_request(headers.get(_REQUEST_ID, "")))]
        try:
            yield
        except TensorwireError as error:
            context.set_code(next(_CODES[base] for base in type(error).__mro__ if base in _CODES))
            context.set_details(error.detail)
            trailers.append(("tensorwire-code", error.code))
        context.set_trailing_metadata(trailers)


def _encoded(message: str, /, **fields: object) -> bytes:
    data: bytes = CLASSES[message](**fields).SerializeToString()
    return data


def _in_stream(response: bytes, failure: TensorwireError | None) -> bytes:
    """A `StreamResponse` around an encoded `InferResponse`. Encoded messages merge when they are concatenated."""
    final = _encoded("InferResponse", parameters={"triton_final_response": {"bool_param": True}})
    error = _encoded("StreamResponse", error_message=failure and failure.detail)
    return b"".join([error, field_head(_RESPONSE_FIELD, len(response) + len(final)), response, final])


def _note(error: TensorwireError, outcome: Outcome) -> None:
    outcome.status, outcome.code = status_of(error), error.code
