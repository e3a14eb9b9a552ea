"""The routes of the OpenAI API."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from typing import Any, TypeVar

import numpy as np
from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import Cancelled, InvalidArguments, TensorwireError, Unimplemented, brief

from ..api.call import Call, ThisCall
from ..api.openapi import named, takes
from ..generation.models import Embedder, Generator, Served
from ..http import media
from ..http.problems import openai_error
from ..openai import prompts
from ..openai.answers import Answer, ChatCompletion, Completion, Json
from ..openai.choices import Choices, prompt_bytes
from ..openai.requests import ChatRequest, CompletionRequest, EmbeddingRequest
from ..threads import QUICK_BYTES, in_turn
from . import make_router

T = TypeVar("T")
ServedT = TypeVar("ServedT", bound=Served)

router = make_router("openai", "/v1")

_EVENTS = "text/event-stream"
_STREAMS_TOO: dict[int | str, Json] = {200: {"content": {_EVENTS: {}}}}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
_compact = json.JSONEncoder(separators=(",", ":")).encode


def _takes(schema: str, **example: object) -> Json:
    return takes({media.JSON: named(schema) | {"example": {"model": "NAME", **example}}})


@router.post(
    "/chat/completions",
    responses=_STREAMS_TOO,
    openapi_extra=_takes("ChatRequest", messages=[{"role": "user", "content": "Hello"}]),
)
async def create_chat_completion(call: ThisCall, http: Request) -> Response:
    """Generates the assistant's next turn, from the messages as the model's chat template renders them."""
    request = await call.only_json(ChatRequest.parse)
    model = _model(call, request.model, Generator)
    tokens = await in_turn(call.tenant, partial(prompts.tokens_of_chat, model, request))
    answer = ChatCompletion(request.model, model.tokenizer, request.logprobs)
    return await _respond(call, http, model, request, tokens, answer)


@router.post("/completions", responses=_STREAMS_TOO, openapi_extra=_takes("CompletionRequest", prompt="Once upon"))
async def create_completion(call: ThisCall, http: Request) -> Response:
    """Continues each prompt, which is a text or a list of tokens."""
    request = await call.only_json(CompletionRequest.parse)
    model = _model(call, request.model, Generator)
    tokens = await in_turn(call.tenant, partial(prompts.tokens_of, model, request.prompt, "prompt"))
    answer = Completion(request.model, model.tokenizer, request.logprobs is not None)
    return await _respond(call, http, model, request, tokens, answer)


@router.post("/embeddings", openapi_extra=_takes("EmbeddingRequest", input="Hello"))
async def create_embeddings(call: ThisCall, http: Request) -> Response:
    """A vector for each input, as sentence-transformers computes it."""
    request = await call.only_json(EmbeddingRequest.parse)
    model = _model(call, request.model, Embedder)
    encoder = model.encoder
    if request.dimensions not in (None, encoder.size):
        raise Unimplemented(f"this model's vectors have {encoder.size} dimensions, and no other", argument="dimensions")
    inputs = [encoder.pooling.prepared(own) if isinstance(own, str) else own for own in request.input]
    texts = await in_turn(call.tenant, partial(prompts.tokens_of, model, inputs, "input"))
    vectors = await _while_connected(http, model.queue.embed(texts))
    render = partial(_embeddings, request, vectors, sum(map(len, texts)))
    return await in_turn(call.tenant, render, unless=vectors.nbytes <= QUICK_BYTES // 4)


@router.get("/models")
async def list_models(call: ThisCall) -> Response:
    """The Hugging Face models and the adapters that are served."""
    return JSONResponse({"object": "list", "data": [_described(*own) for own in call.service.catalog]})


@router.get("/models/{name}")
async def get_model(call: ThisCall, name: str) -> Response:
    """One model, or the reason why it did not load."""
    return JSONResponse(_described(name, call.service.catalog.find(name)))


def _described(name: str, model: Served) -> Json:
    fields = {"id": name, "object": "model", "created": model.created, "owned_by": "tensorwire"}
    return fields | {"task": model.task, "max_model_len": model.context_length}


def _model(call: Call, name: str, kind: type[ServedT]) -> ServedT:
    if not isinstance(model := call.service.catalog.find(name), kind):
        raise InvalidArguments(f"the model {brief(name)} is for {model.task}", argument="model")
    call.until_answered.enter_context(model)
    return model


async def _respond(
    call: Call,
    http: Request,
    model: Generator,
    request: CompletionRequest | ChatRequest,
    tokens: list[list[int]],
    answer: Answer,
) -> Response:
    size, limit = prompt_bytes(request, tokens), call.service.settings.max_json_bytes
    check_limit("the size in bytes of the prompts of all the choices", size, limit, "max_json_bytes")
    call.hold_json("answer", size)
    choices = await in_turn(
        call.tenant, partial(Choices, model, request, tokens, call.tenant.name), unless=size <= QUICK_BYTES
    )
    call.until_answered.enter_context(choices)
    if request.stream:
        has_usage = bool(request.stream_options and request.stream_options.include_usage)
        return StreamingResponse(_events(choices, answer, has_usage), headers=_UNBUFFERED, media_type=_EVENTS)

    async def collect() -> Response:
        pieces = [piece async for arrived in choices.pieces() for piece in arrived]
        return await in_turn(call.tenant, lambda: JSONResponse(answer.whole(pieces, choices.usage())))

    return await _while_connected(http, collect())


async def _events(choices: Choices, answer: Answer, has_usage: bool) -> AsyncIterator[str]:
    try:
        async for pieces in choices.pieces():
            yield "".join(_event(answer.chunk(piece)) for piece in pieces)
    except TensorwireError as error:
        yield _event(openai_error(error))
        return
    yield (_event(answer.usage_chunk(choices.usage())) if has_usage else "") + "data: [DONE]\n\n"


def _event(fields: Json) -> str:
    """In ASCII, since some clients also split lines at Unicode's separators."""
    return f"data: {_compact(fields)}\n\n"


async def _while_connected(http: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client leaves. The body has been read, so the next message can only say that."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Cancelled("the client left")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _embeddings(request: EmbeddingRequest, vectors: Array, tokens: int) -> Response:
    if not np.isfinite(vectors).all():
        raise TensorwireError("the vectors are not finite: the weights are damaged, or overflow the model's dtype")
    is_text = request.encoding_format == "base64"
    encoded = (base64.b64encode(own.astype("<f4").tobytes()).decode() if is_text else own.tolist() for own in vectors)
    data = [{"object": "embedding", "index": index, "embedding": own} for index, own in enumerate(encoded)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "data": data, "model": request.model, "usage": usage})
