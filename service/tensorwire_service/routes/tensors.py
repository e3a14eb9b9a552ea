"""One tensor at a time, as JSON, as a `.npy` file or as its bytes in memory."""

from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import Query, Response
from pydantic import ValidationError

from tensorwire_engine.core.errors import InvalidArguments, UnsupportedMediaType, brief, from_validation
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.runtime.admission import Adapter
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.runtime.transfers import Upload
from tensorwire_engine.wire.request import Input, Op, Request, parse_request

from ..api.answers import check_json_size, tensor_answer
from ..api.call import Call, ThisCall
from ..api.execution import run
from ..api.openapi import BYTES, takes
from ..api.schemas import TensorData, TensorInfo, TensorList
from ..http import inputs, media, npy
from ..threads import result_of
from . import make_router

router = make_router("tensors", "/v1/sessions/{session_id}/tensors")

_FORMS = (media.JSON, media.NPY, media.RAW)
_BINARY_FORMS = {media.NPY: BYTES, media.RAW: BYTES}
_JSON_FORM = {
    "schema": {"description": "The values, or an object with `data` and any of `dims`, `dtype`, `format`, `strides`."},
    "example": [[1, 2], [3, 4]],
}


_Dims = Annotated[str | None, Query(description="With commas between, as in `2,3`; empty for rank 0.")]
_Strides = Annotated[str | None, Query(description="In elements, with commas between, in place of `format`.")]


class _Received(NamedTuple):
    upload: Upload
    stored: MemoryDesc


@router.get("", response_model=TensorList)
async def list_tensors(call: ThisCall, session_id: str) -> dict[str, Any]:
    """Names and memory descriptors."""
    return {"tensors": [_describe(name, desc) for name, desc in call.session(session_id).tensors().items()]}


@router.put(
    "/{name}",
    response_model=TensorInfo,
    responses={201: {"model": TensorInfo, "description": "Created"}},
    openapi_extra=takes({media.JSON: _JSON_FORM, **_BINARY_FORMS}),
)
async def put_tensor(
    call: ThisCall,
    session_id: str,
    name: str,
    response: Response,
    dims: _Dims = None,
    dtype: str | None = None,
    format: str | None = None,
    strides: _Strides = None,
) -> dict[str, Any]:
    """Creates or replaces a tensor. The query says how it is stored."""
    session = call.session(session_id)
    asked = _input({"name": name, "dims": _sizes(dims), "dtype": dtype, "format": format, "strides": _sizes(strides)})
    receive = {media.JSON: _from_json, media.NPY: _from_npy, media.RAW: _from_raw}[await _form_sent(call, asked)]
    upload, stored = await receive(call, session, asked)
    reorder = Op(primitive={"kind": "reorder", "dst": stored.to_json()}, args={"src": name, "dst": name})
    request = Request(inputs=(asked,), ops=() if upload.tensor.desc == stored else (reorder,))
    response.status_code = 200 if name in session else 201
    await run(session, Submission(request, [upload], stream=None))
    return _describe(name, stored)


@router.get("/{name}", response_model=TensorData, responses={200: {"content": _BINARY_FORMS}})
async def get_tensor(
    call: ThisCall,
    session_id: str,
    name: str,
    dtype: str | None = None,
    format: str | None = None,
    strides: _Strides = None,
) -> Response:
    """The tensor's value at this moment, in the form that `Accept` names. The query converts it on its way out."""
    session = call.session(session_id)
    form = media.accepted(call.headers, *_FORMS)
    session.desc(name)
    adapters: dict[str, Adapter] = {
        media.JSON: partial(check_json_size, call),
        media.NPY: npy.in_logical_order,
    }
    request = parse_request({"fetch": [{"name": name, "dtype": dtype, "format": format, "strides": _sizes(strides)}]})
    answer = await run(session, Submission(request, stream=None, adapt=adapters.get(form)))
    return await tensor_answer(call, answer.outputs[0], form)


@router.delete("/{name}", status_code=204)
async def delete_tensor(call: ThisCall, session_id: str, name: str) -> None:
    """Drops the name. Requests that were accepted still read the value."""
    session = call.session(session_id)
    while blocker := session.try_free(name):
        await result_of(blocker)


async def _form_sent(call: Call, asked: Input) -> str:
    if stated := media.sent(call.headers, *_FORMS):
        return stated
    if await call.body.starts_with(npy.MAGIC):
        return media.NPY
    if asked.dims is not None:
        raise UnsupportedMediaType(
            f"beside dims the body may be {media.JSON} or {media.RAW}: say which in Content-Type"
        )
    return media.JSON


async def _from_json(call: Call, session: Session, asked: Input) -> _Received:
    def interpret(value: object) -> inputs.Source:
        given = _input({**(value if isinstance(value, dict) else {"data": value}), "name": asked.name})
        for field, in_query in asked:
            if in_query is not None and getattr(given, field) not in (None, in_query):
                raise InvalidArguments(f"the query and the body give different values for {field}")
        entry = given.model_copy(update=asked.model_dump(exclude_none=True))
        return inputs.source_of(entry, _label(asked), bytes_follow=False)

    source = await call.json(interpret)
    (upload,) = await inputs.receive(call.body, session, [source])
    return _Received(upload, source.desc)


async def _from_raw(call: Call, session: Session, asked: Input) -> _Received:
    if asked.dims is None:
        raise InvalidArguments(f"{media.RAW} needs dims in the query, as in ?dims=2,3; a .npy file is {media.NPY}")
    source = inputs.source_of(asked, _label(asked), bytes_follow=True)
    (upload,) = await inputs.receive(call.body, session, [source])
    return _Received(upload, source.desc)


async def _from_npy(call: Call, session: Session, asked: Input) -> _Received:
    header = await npy.read_header(call.body)
    if asked.dims not in (None, header.dims):
        raise InvalidArguments(f"the query has dims {brief(asked.dims)}, but the .npy file has {brief(header.dims)}")
    in_file = header.desc(asked.dtype)
    stored = MemoryDesc(in_file.dims, in_file.dtype, asked.format, asked.strides)
    session.engine.check_size(stored)
    return _Received(await npy.receive(call.body, session, header, stored if stored == in_file else in_file), stored)


def _input(fields: dict[str, Any]) -> Input:
    try:
        return Input.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None


def _sizes(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return text.split(",") if text else []


def _label(entry: Input) -> str:
    return f"tensor {brief(entry.name)}"


def _describe(name: str, desc: MemoryDesc) -> dict[str, Any]:
    return {"name": name, **desc.to_json(), "size_bytes": desc.size_bytes}
